site_name: manopt
site_description: Optimization on Riemannian manifolds, built on PyTorch
use_directory_urls: false # So that the site opens from its files, with no server.
exclude_docs: "*.py"
hooks: [docs/hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - interfaces.md
      - migrating.md
  - Use:
      - steppers.md
      - differentiable_steps.md
      - networks.md
      - frameworks.md
      - hyperbolic_layers.md
      - spd_layers.md
      - solvers.md
      - least_squares.md
      - constraints.md
      - sampling.md
      - extending.md
      - plots.md
      - checkpoints.md
      - devices.md
      - kernels.md
  - Geometry:
      - manifolds.md
      - families.md
      - derivatives.md
      - precision.md
  - Look up:
      - performance.md
      - reference.md
      - architecture.md
