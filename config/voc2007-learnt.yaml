# Any VOC2007 run, with backbone features beside HOG. Give it last. The values of C were chosen on HOG.
name: voc2007-learnt
features:
  network: dinov2
  levels_per_octave: 4  # as in `mixdet train`
# These features leave so little loss that converging on all images takes about ten passes.
learning:
  checked_images: 300
