"""Builds anyattn and runs attention on the best device, printing its time and its error against the f64 reference."""

import lavapipe
from tooling import Build, Venv, require, run


def main() -> None:
    build, venv = Build(Build.parser(__doc__).parse_args()), Venv()
    require("configure", lambda: build.configure(venv))
    require("compile", lambda: build.compile("anyattn_cli"))
    if "vulkan:0" not in build.devices():
        lavapipe.set_up(build, venv)
    build.report_backends()
    require("attention", lambda: run(build.command, "bench", "tiny-128", "gpt2-512"))
    if "vulkan:0" in build.devices():
        require("Vulkan", lambda: run(build.command, "bench", "tiny-128", "--device", "vulkan", "--dtype", "f32"))
    print(f"The command is {build.command}")


if __name__ == "__main__":
    main()
