name: GPU report
description: Tell us how anyattn runs on your GPU, whether it passes or fails.
title: "GPU report: "
body:
  - type: markdown
    attributes:
      value: |
        anyattn has run on few GPUs, so every report helps. This takes about a minute, and sends nothing anywhere:

        ```sh
        anyattn check --report report.txt
        ```

        It checks the device that anyattn would choose. For another, add `--device` with a name from `anyattn devices`.
        If the command crashes or hangs, the file is still there, and is the most useful kind.
  - type: textarea
    id: report
    attributes:
      label: report.txt
      description: It names your system's version, your processor, GPUs and drivers, but no user, machine or folder.
      render: text
    validations:
      required: true
  - type: input
    id: installation
    attributes:
      label: How did you install anyattn?
      placeholder: A wheel, or the commit that you built
  - type: textarea
    id: remarks
    attributes:
      label: Anything else
      description: For example, what a crash printed, a frozen screen, or other programs that were using the GPU.
