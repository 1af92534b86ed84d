# INRIA Person. docs/parts.md has the commands and results.
name: inria
data:
  # The directory that holds Train and Test, or a link to it.
  path: resources/INRIAPerson
# As in `mixdet train`: this suffices for three components of upright people.
exemplars: {method: lda, cap: 64, calibration_images: 50}
learning:
  # Many people in the positive images are not labelled.
  negatives: free
c: {mmi: 0.004}
# With a thousand training objects, the parts' score gets the same weight as the mixture's.
part_models: {gain: 1}

grid:
  - &mixture {measures: [mmi], components: [3], variants: [latent]}
  - {<<: *mixture, components: [1]}
  - {<<: *mixture, parts: [4], kernels: [rbf]}

experiments:
  inria_kernels:
    - {<<: *mixture, parts: [0, 4], kernels: [none, linear, poly, rbf]}
  inria_parts:
    - {<<: *mixture, parts: [0, 3, 4, 5, 6], kernels: [rbf]}
