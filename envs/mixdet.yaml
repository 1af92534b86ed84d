# Everything that mixdet needs, but not mixdet itself. docs/workflow.md shows both ways to use it.
name: mixdet
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - av=19
  - click=8
  - filelock=4
  - h5py=3.16
  - huggingface_hub=1
  - humanfriendly=10
  - imagecodecs
  - jinja2=3.1
  - joblib=1.6
  - jsonschema=4
  - llvmlite=0.50
  - lxml=6
  - matplotlib-base=3.11
  - numba=0.68
  - numpy=2.5
  - onnx=1
  - onnxruntime=1
  - pillow=12
  - platformdirs=4
  - pooch=1.9
  - psutil=7
  - py-opencv=5=headless*
  - pydantic=2
  - pyyaml=6
  - rich=15
  - safetensors=0.8
  - scipy=1.18
  - tenacity=9
  - threadpoolctl=3
  - tifffile
  - tqdm=4
  - pip
  - pip:
      # conda-forge lacks these releases.
      - jax==0.12.2
      - optax==0.2.9
      - scikit-learn==1.10.0
      - snakemake==9.27.2
      - trackforge==0.4.0
