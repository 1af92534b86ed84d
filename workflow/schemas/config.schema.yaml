$schema: "https://json-schema.org/draft/2020-12/schema"
description: >-
  The settings of one run of mixdet's workflow. mixdet.experiments.config adds the names of the
  measures and variants, from their tables.
type: object
additionalProperties: false
required: [name, data]
properties:
  name:
    description: The run writes to results/<name>.
    type: string
    pattern: "^[A-Za-z0-9][A-Za-z0-9_.-]*$"
  seed:
    description: Each job's random seed derives from this and the job's class.
    type: integer
    minimum: 0
    default: 0
  data:
    description: The source of the labelled images.
    type: object
    additionalProperties: false
    oneOf: [{required: [path]}, {required: [synthetic]}]
    properties:
      path:
        description: A directory or annotation file that `mixdet check` accepts.
        type: string
      archives:
        description: Tar archives, as URL and SHA-256, to unpack into `path` if that is empty.
        type: object
        additionalProperties: {type: string, pattern: "^[0-9a-f]{64}$"}
      skip_broken:
        description: Skip unreadable files instead of failing.
        type: boolean
      synthetic:
        description: The seed, and the number of synthetic scenes in each split.
        type: object
        additionalProperties: false
        required: [seed, train, val, test]
        properties: {seed: &count {type: integer, minimum: 0}, train: *count, val: *count, test: *count}
  classes: &classes
    description: Class names. The default is every class with enough boxes.
    type: array
    items: {type: string}
    minItems: 1
    uniqueItems: true
  features:
    description: The feature pyramid's scales and channels.
    type: object
    additionalProperties: false
    default: {}
    properties:
      levels_per_octave:
        description: Pyramid levels for each halving of the image.
        type: integer
        minimum: 2
        maximum: 64
        multipleOf: 2
      scale:
        description: The first level's size relative to the image. Above 1 finds smaller objects.
        type: number
        minimum: 0.001
        maximum: 16
      max_megapixels:
        description: The maximum size of the first level.
        type: number
        minimum: 0.01
        maximum: 1000
      colour:
        description: Whether each HOG cell also has eight colour channels.
        type: boolean
      network:
        description: The frozen backbone whose channels are added to each HOG cell.
        enum: [none, dinov2]
      token_size:
        description: The stride of the backbone's patch tokens, in pixels of the first level.
        type: number
        minimum: 0.1
        maximum: 10000
      groups:
        description: Additional channel extractors, by name. Not for the target `detector`.
        type: array
        items: {type: string}
  store_fine_features:
    description: Store the two-scale pyramids of +S models, which are five times as large.
    type: boolean
    default: false
  exemplars:
    description: The bases of the measures e, mi and mmi.
    type: object
    additionalProperties: false
    default: {}
    properties:
      method:
        description: Exemplar SVMs, or the closed-form LDA filters that they start from.
        enum: [svm, lda]
        default: svm
      cap:
        description: The maximum number of exemplars per class for mi and mmi.
        type: integer
        minimum: 1
        default: 512
      mining_images:
        description: The number of images from which each exemplar SVM mines hard negatives.
        type: integer
        minimum: 1
        default: 500
      calibration_images:
        description: The number of images that supply the false positives for calibration.
        type: integer
        minimum: 1
        default: 150
  c:
    description: The C of equation 1 for each measure.
    type: object
    default: {}
    additionalProperties: {type: number, exclusiveMinimum: 0, default: 0.004}
  overlap:
    description: The minimum IoU between a box and its latent positive window.
    type: number
    exclusiveMinimum: 0
    maximum: 0.9
    default: 0.7
  learning:
    description: The latent SVM's other settings.
    type: object
    additionalProperties: false
    default: {}
    properties:
      negatives:
        description: >-
          `free` takes negatives from images without the class, `all` also from around its boxes,
          and `auto` is `free` where such images are plentiful.
        enum: [auto, free, all]
      views:
        description: Positive windows per object, each the best on its own subset of levels.
        type: integer
        minimum: 1
      sharing:
        description: The number of components that train on each view, once they are latent.
        type: integer
        minimum: 1
      positive_weight:
        description: The weight of a positive's hinge loss relative to a negative's.
        type: number
        exclusiveMinimum: 0
      voting:
        description: Whether all of a class's templates vote on each window's score and box.
        type: boolean
      template_area:
        description: The minimum and maximum area of a template, in pixels.
        type: array
        items: {type: number, minimum: 256}
        minItems: 2
        maxItems: 2
      fixed_rounds:
        description: Rounds of selecting positives and hard-negative mining with fixed components.
        type: integer
        minimum: 1
      rounds:
        description: Further rounds, with latent components.
        type: integer
        minimum: 1
      round_images:
        description: The number of negative images that an early round mines.
        type: integer
        minimum: 1
      checked_images:
        description: The number of negative images sampled for the convergence test.
        type: integer
        minimum: 1
      mining_stride:
        description: Negatives come from every level (1) or every other one (2).
        type: integer
        enum: [1, 2]
  components:
    description: For the target `detector`, the number of components, or `auto` to derive it from the data.
    oneOf: [{const: auto}, {type: integer, minimum: 1, maximum: 63}]
    default: auto
  parts:
    description: For the target `detector`, the parts per component. 0 disables the part rescorer.
    type: integer
    minimum: 0
    maximum: 12
    default: 0
  kernel:
    description: For the target `detector`, the part rescorer's base kernel.
    enum: &kernels [none, linear, poly, rbf]
    default: none
  part_models:
    description: The part rescorer's linear models.
    type: object
    additionalProperties: false
    default: {}
    properties:
      likeness:
        description: Components whose templates correlate above this share a part model. 1 disables it.
        type: number
        minimum: 0
        maximum: 1
      relative_c:
        description: Their C relative to the mixture's.
        type: number
        exclusiveMinimum: 0
      stiffness:
        description: The initial deformation cost of one cell, relative to the part filter's norm.
        type: number
        exclusiveMinimum: 0
      rounds:
        description: Rounds of placing the parts and solving.
        type: integer
        minimum: 1
      gain:
        description: The weight of the rescorer's score relative to the mixture's.
        type: number
        minimum: 0
  structure_kernel:
    description: The parameters of the structure kernel.
    type: object
    additionalProperties: false
    default: {}
    properties:
      degree: {description: The polynomial's m., type: integer, minimum: 1}
      delta: {description: The RBF's delta., type: number, exclusiveMinimum: 0}
      spatial: {description: The weight of spatial similarity., type: number, minimum: 0}
      gamma: {description: The decay rate of spatial similarity., type: number, minimum: 0}
  kernel_svm:
    description: The kernel latent SVM.
    type: object
    additionalProperties: false
    default: {}
    properties:
      c:
        description: Its C. By default, 300 times that of the linear part models.
        type: number
        exclusiveMinimum: 0
  figures:
    description: What the paper's figures show. docs/figures.md has more.
    type: object
    additionalProperties: false
    default: {}
    properties:
      classes:
        <<: *classes
        description: The classes whose objects figures 1 to 4 show. The default is the first two.
      spectrum_classes:
        <<: *classes
        description: The classes that figure 5 averages. The default is all of the run's.
      published:
        description: Whether table 1 also shows the published rows. For VOC2007 only.
        type: boolean
        default: false
  grid: &grid
    description: Blocks of grid points, evaluated on test, or else on val. Each is a Cartesian product.
    type: array
    default: []
    items:
      type: object
      additionalProperties: false
      required: [measures, components, variants]
      properties:
        classes: *classes
        measures:
          description: Similarity measures for clustering the objects.
          type: array
          items: {type: string}
        components:
          description: Numbers of components. A mirrored pair counts once.
          type: array
          items: {type: integer, minimum: 1, maximum: 63}
        variants:
          description: "`fixed` or `latent` (+L), then optionally `-fine` (+S) and `-noflip` (-F)."
          type: array
          items: {type: string}
        c:
          description: Values of C, in place of the measure's own.
          type: array
          items: {type: number, exclusiveMinimum: 0}
        overlap:
          description: Values of the overlap, in place of the run's own.
          type: array
          items: {type: number, exclusiveMinimum: 0, maximum: 0.9}
        seeds:
          description: Seeds, in place of the run's own. Each retrains the model from its exemplars on.
          type: array
          items: {type: integer, minimum: 0}
          minItems: 1
        parts:
          description: Numbers of parts in the part rescorer. 0, the default, is the mixture alone.
          type: array
          items: {type: integer, minimum: 0, maximum: 12}
        kernels:
          description: Base kernels. `none`, the default, is the linear part model alone.
          type: array
          items: {enum: *kernels}
        multiscale:
          description: Whether parts may change scale. They do by default.
          type: array
          items: {type: boolean}
        weighted:
          description: Whether the kernel's part weights are learnt. They are by default.
          type: array
          items: {type: boolean}
      dependentRequired: {kernels: [parts], multiscale: [parts], weighted: [kernels]}
  experiments:
    description: Named grids. Each name is a target, which draws both kinds of AP for its points.
    type: object
    default: {}
    propertyNames: {pattern: "^[a-z][a-z0-9_]*$"}
    additionalProperties: {<<: *grid, minItems: 1}
  validation:
    <<: *grid
    description: Blocks of grid points for the target `validation`, trained on train and scored on val.
