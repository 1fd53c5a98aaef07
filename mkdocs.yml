site_name: gradmesh
strict: true
nav:
  - Tour: index.md
  - Arrays: arrays.md
  - NumPy's own functions: numpy.md
  - Scientific toolbox: scientific.md
  - Views: views.md
  - Layouts: layouts.md
  - Gradients: gradients.md
  - Neural networks: networks.md
  - PyTorch models: torch.md
  - What compiles: python.md
  - Compiling: compiling.md
  - Run-time lengths: lengths.md
  - Collectives: collectives.md
  - Input and checkpoints: input.md
  - Clusters: clusters.md
  - XLA: xla.md
  - Examples: examples.md
  - Other libraries' names: names.md
  - Limits: limits.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: reference.md
theme: readthedocs
not_in_nav: figures/*
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_source: false
            show_root_toc_entry: false
            members_order: alphabetical
            filters: public
            docstring_options:
              warn_missing_types: false
