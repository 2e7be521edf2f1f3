name: Bug report
description: The guard crashed, changed a run, raised a false alarm or missed a fault.
labels: [bug]
body:
  - type: textarea
    id: what-happened
    attributes:
      label: What happened
      description: Say what you expected instead. Include the guard's start line, and the whole warning or traceback.
    validations:
      required: true
  - type: textarea
    id: reproduction
    attributes:
      label: How to reproduce it
      description: The smallest script that shows it, with the guard's options.
      render: python
  - type: textarea
    id: doctor
    attributes:
      label: Output of `precision-guard doctor`
      description: Run it on the machine and in the environment where the bug appears.
      render: text
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: Output of `precision-guard selftest`
      description: Run it on the same device. If it cannot run there, paste its error.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The report
      description: Attach `precision_report.json` if the run wrote one. It names your files and modules, and quotes lines of code.
