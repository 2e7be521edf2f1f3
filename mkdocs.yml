site_name: lightning-precision-guard
theme: readthedocs
nav:
  - Start: index.md
  - TF32 explained: tf32.md
  - Marking code: marking.md
  - Reading a warning: warnings.md
  - Configuration: configuration.md
  - Fabric: fabric.md
  - Examples: examples.md
  - Tools:
      - doctor: doctor.md
      - selftest: selftest.md
      - audit: audit.md
      - compare: compare.md
      - Reports: report.md
      - The emulator: emulator.md
  - API: api.md
  - What is supported: support.md
  - Measured figures: benchmarks.md
  - Limits: limits.md
  - Architecture: architecture.md
