# The grid of docs/reproduction.md. Give it after config/voc2007.yaml, whose results it reuses.
store_fine_features: true
grid:
  # Table 1 and figure 7, on all classes.
  - {measures: [ar], components: [3, 5], variants: [latent]}
  - {measures: [mmi], components: [1, 3, 5, 10], variants: [latent]}
  - {measures: [mmi], components: [3, 5, 10], variants: [latent-fine]}
  # Figure 6.
  - classes: &four [bicycle, bus, horse, tvmonitor]
    measures: [ar, hog, e, mi, mmi]
    components: [3, 5, 10, 20]
    variants: [latent]
  - {classes: *four, measures: [ar, mmi], components: [3, 5, 10], variants: [fixed]}
  - {classes: *four, measures: [ar], components: [3, 5, 10], variants: [latent-fine]}
  - {classes: *four, measures: [mmi], components: [3, 5, 10], variants: [latent-fine-noflip]}
