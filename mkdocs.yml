site_name: lightning-precision-guard
theme: readthedocs
nav:
  - Start: index.md
  - Guide:
      - TF32 explained: tf32.md
      - Without editing your code: run.md
      - Reading a warning: warnings.md
      - Marking code: marking.md
      - Pins in deployment: pins.md
      - Export: export.md
      - Fabric: fabric.md
      - Inside libraries: libraries.md
      - Examples: examples.md
  - Tools:
      - doctor: doctor.md
      - selftest: selftest.md
      - audit: audit.md
      - compare: compare.md
      - Reports: report.md
      - The emulator: emulator.md
  - Reference:
      - Configuration: configuration.md
      - API: api.md
      - What is supported: support.md
      - Costs: benchmarks.md
      - Limits: limits.md
      - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: |
  hooks.py
  __pycache__/
hooks:
  - docs/hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              returns_multiple_items: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
