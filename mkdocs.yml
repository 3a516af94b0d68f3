site_name: jaxboost
site_description: Gradient-boosted trees in which the loss is any JAX function

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Coming from XGBoost or LightGBM: migrating.md
  - Losses:
      - Shipped losses: losses.md
      - Writing a loss: writing-a-loss.md
  - Training:
      - Data: data.md
      - Choosing settings: settings.md
      - Training: training.md
      - The most accurate fit: high-effort.md
      - Under jit, vmap and grad: transforms.md
      - Large and long fits: distributed.md
      - GPUs and TPUs: accelerators.md
  - Using a model:
      - Interpretation: interpretation.md
      - Prediction inside JAX: prediction-in-jax.md
      - Deployment: deployment.md
  - Measurements:
      - Performance: performance.md
      - Accuracy: accuracy.md
      - Loss benchmarks: loss-benchmarks.md
  - Reference:
      - API: api.md
      - The model file: model-format.md
      - Architecture: architecture.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

watch: [jaxboost]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/runtime_signatures.py]
            filters: ["!^_", "^__call__$", "!^tree_(un)?flatten"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
