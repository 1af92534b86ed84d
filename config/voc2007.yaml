# The paper's configuration on PASCAL VOC2007. docs/reproduction.md has the commands and results.
name: voc2007
data:
  # A copy here is used as it is: a directory that holds VOCdevkit, or a link to one.
  path: resources/voc2007
  archives:
    https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar: 7d8cd951101b0957ddfd7a530bdc8a94f06121cfc1e511bb5937e973020c7508
    https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar: 6836888e2e01dca84577a849d339fa4f73e1e4f135d312430c4856b5609b4892
exemplars:
  method: svm
learning:
  negatives: free

# Chosen by the target `validation`, below.
overlap: 0.7
c: {ar: 0.004, hog: 0.0015, e: 0.0015, mi: 0.0015, mmi: 0.0015, embedding: 0.0015}

grid:
  - {measures: [mmi], components: [10], variants: [latent]}
  - {measures: [ar], components: [3], variants: [latent]}

figures:
  published: true
  classes: [bicycle, horse]
  spectrum_classes: [bicycle, bus, horse, tvmonitor]

# The structure kernel's experiments on VOC2007. Each name is a target: see docs/parts.md.
experiments:
  voc_kernels:
    - &mixture
      classes: [cat, bus, aeroplane, tvmonitor]
      measures: [mmi]
      components: [10]
      variants: [latent]
      parts: [0, 6]
      kernels: [none, linear, poly, rbf]
  voc_refinements:
    - <<: *mixture
      classes: [car, bicycle, sofa, bird]
      kernels: [rbf]
      multiscale: [false, true]
      weighted: [false, true]

validation:
  - &method
    classes: [bicycle, bus, horse, tvmonitor]
    measures: [mmi]
    components: [10]
    variants: [latent]
    c: [0.0015, 0.004]
    overlap: [0.7]
  - {<<: *method, measures: [ar], components: [3]}
