site_name: rbpipe
site_description: A replay buffer for PyTorch that is also a proper data pipeline
use_directory_urls: false  # so that the pages can be read without a server
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, rbpipe]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would come from another host
  features: [navigation.sections, navigation.footer]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:Docstrings"]
            docstring_section_style: list
            docstring_options: {ignore_init_summary: true, warn_missing_types: false}
            filters: ["!^_", "!^internals$"]
            inherited_members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            line_length: 80

nav:
  - Home: index.md
  - tutorial.md
  - agents.md
  - Manual:
      - rows.md
      - sampling.md
      - views.md
      - queues.md
      - extending.md
      - pipeline.md
      - lightning.md
      - collecting.md
      - on-policy.md
      - configs.md
      - datasets.md
      - robots.md
      - checkpoints.md
      - processes.md
      - ray.md
      - combinations.md
      - migrating.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/index.md
      - reference/buffers.md
      - reference/storages.md
      - reference/samplers.md
      - reference/views.md
      - reference/retention.md
      - reference/training.md
      - reference/datasets.md
      - reference/extending.md
      - reference/recipes.md
      - reference/torchrl.md
