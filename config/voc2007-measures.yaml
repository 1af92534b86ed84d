# Does visual similarity beat aspect ratio? Give it after config/voc2007.yaml, for the target `claims`.
grid:
  - classes: [bicycle, bus, horse, tvmonitor]
    measures: [ar, mmi, embedding]
    components: [5, 10]
    variants: [latent]
    seeds: [0, 1, 2]
