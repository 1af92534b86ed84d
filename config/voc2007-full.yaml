# The paper's whole grid: 1,440 models. Give it after config/voc2007.yaml, whose results it reuses.
store_fine_features: true
grid:
  - measures: [ar, hog, e, mi, mmi]
    components: [1, 3, 5, 10, 15, 20]
    variants: [fixed, latent]
  - measures: [ar, mmi]
    components: [3, 5, 10]
    variants: [latent-fine, latent-fine-noflip]
