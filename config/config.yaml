# The demo: synthetic scenes, in which each class has four poses and few aspect ratios.
name: demo
data:
  synthetic: {seed: 0, train: 110, val: 50, test: 100}
c: {ar: 0.01, hog: 0.01, e: 0.01, mi: 0.01, mmi: 0.01}
learning:
  negatives: free
grid:
  - measures: [ar, mmi]
    components: [2, 4]
    variants: [latent]
  - {measures: [mmi], components: [4], variants: [latent], parts: [4], kernels: [rbf]}
