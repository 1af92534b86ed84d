# The smallest run that builds every figure and every kind of model. Its APs mean nothing.
name: tiny
data:
  synthetic: {seed: 0, train: 40, val: 10, test: 24}
features:
  levels_per_octave: 4
exemplars:
  mining_images: 10
  calibration_images: 10
c: {ar: 0.01, hog: 0.01, e: 0.01, mi: 0.01, mmi: 0.01}
learning:
  fixed_rounds: 1
  rounds: 1
grid:
  - measures: [ar, mmi]
    components: [3]
    variants: [latent]
  - measures: [mmi]
    components: [5]
    variants: [latent]
  - classes: [bird]
    measures: [mmi]
    components: [3]
    variants: [fixed, latent-fine, latent-fine-noflip]
  - classes: [bird]
    measures: [hog]
    components: [3]
    variants: [latent]
    seeds: [0, 1]
experiments:
  second_stages:
    - {classes: [bird], measures: [mmi], components: [3], variants: [latent], parts: [0, 3], kernels: [none, poly]}
