site_name: alignloss
site_description: Fast, exact CTC and transducer losses
site_dir: build/site
use_directory_urls: false
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__/

extra_css: [site.css]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 88
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_submodules: false

nav:
  - Start here:
      - What alignloss is: README.md
      - install.md
      - migration.md
  - Your toolkit:
      - toolkits.md
      - run.md
      - pytorch.md
      - mxnet.md
      - keras.md
      - tensorflow.md
      - jax.md
      - mindspore.md
      - c.md
  - Your task:
      - fuse.md
      - transducers.md
      - large-vocabularies.md
      - lattice.md
      - recordings.md
      - alignment.md
      - hypotheses.md
      - troubleshooting.md
  - Reference:
      - reference/numpy.md
      - reference/torch.md
      - reference/frameworks.md
      - reference/toolkits.md
      - reference/speech.md
      - api.md
      - limits.md
      - gpu.md
      - benchmarks.md
      - CHANGELOG.md
  - How it works:
      - skipping.md
      - numerics.md
      - architecture.md
      - CONTRIBUTING.md
      - development.md
      - tests/fixtures/README.md
