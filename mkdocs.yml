site_name: lightning-precision-guard
theme: readthedocs
nav:
  - Guide:
      - Start: index.md
      - Read a warning: warnings.md
      - Fix it: fix.md
      - Deploy: deploy.md
  - Other ways in:
      - Fabric: fabric.md
      - A plain PyTorch loop: loop.md
      - Without editing your code: run.md
      - Inside libraries: libraries.md
  - Tools:
      - doctor: doctor.md
      - selftest: selftest.md
      - audit: audit.md
      - compare: compare.md
      - The report: report.md
      - The emulator: emulator.md
  - Reference:
      - Configuration: configuration.md
      - API: api.md
      - The verdict: verdict.md
      - Cures: cures.md
      - What is supported: support.md
      - Costs: benchmarks.md
      - Limits: limits.md
      - TF32 explained: tf32.md
      - Examples: examples.md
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
