"""Builds anyattn with its Python package and runs the tests."""

import os
from concurrent.futures import ThreadPoolExecutor

import ggml_clients
import lavapipe
from tooling import ROOT, Build, Venv, require, require_all, run, usable_cores

# Python cannot load an instrumented library, so these presets test only the C++ code and the command.
SANITIZED_PRESETS = ("asan", "tsan")


def has_expected_shaders(build: Build) -> bool:
    """A failed download of slangc makes CMake leave out the shader back ends, and all their tests with them."""
    is_expected = lavapipe.IS_OFFERED and build.may_download() and build.setting("ANYATTN_SHADERS") == "AUTO"
    if is_expected and "vulkan" not in build.backends():
        print("slangc could not be downloaded. To test without the shader back ends, pass -DANYATTN_SHADERS=OFF")
        return False
    return True


def build_all(build: Build, venv: Venv, sanitized: bool) -> None:
    require("install nanobind", lambda: venv.install_requirements("build"))
    require("configure", lambda: build.configure(venv, "ANYATTN_TESTS=ON", f"ANYATTN_PYTHON={not sanitized}"))
    require("find the shader compiler", lambda: has_expected_shaders(build))
    with ThreadPoolExecutor() as background:  # PyTorch is a long download, so it overlaps with compiling.
        installation = background.submit(venv.install_requirements, "test")
        require("compile", build.compile)
        require("finish installing the tests' packages", installation.result)


def run_tests(build: Build, venv: Venv, sanitized: bool, slow: bool) -> None:
    os.environ["ANYATTN_CLI"] = str(build.command)
    os.environ["PYTHONPATH"] = str(build.folder / "python")
    # Many tests start Python, which without bytecode would compile PyTorch each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build/bytecode"))
    ctest = ["--test-dir", str(build.folder), "--parallel", str(usable_cores()), "--no-tests=error"]
    pytest = ["tests/cli" if sanitized else "tests", "-m", "" if slow else "not slow"]
    build.report_backends()
    require_all(
        {
            "CTest": lambda: run("ctest", "--output-on-failure", *ctest),
            "pytest": lambda: run(venv.python, "-m", "pytest", "--quiet", *pytest),
        }
    )


def main() -> None:
    parser = Build.parser(__doc__)
    parser.add_argument("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.add_argument("--only", choices=("build", "run"), help="stop after building, or run what was built")
    arguments = parser.parse_args()
    build, venv = Build(arguments), Venv()
    sanitized = build.preset in SANITIZED_PRESETS
    if arguments.only != "run":
        build_all(build, venv, sanitized)
    # Sanitized builds go without lavapipe, since the sanitizers would report errors inside the driver. Otherwise this
    # always runs: `--only build` installs lavapipe, and `--only run` needs its paths.
    if not sanitized:
        lavapipe.set_up(build, venv)
        ggml_clients.set_up(build, venv)
    if arguments.only != "build":
        run_tests(build, venv, sanitized, arguments.slow)


if __name__ == "__main__":
    main()
