"""Builds the JavaScript package and its page, and then packs, serves or tests them."""

import contextlib
import functools
import shutil
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import chromium
import javascript
from tooling import ROOT, Build, Venv, install_environment, require

EMSCRIPTEN_VERSION = "4.0.9"
TOOLS = ROOT / "build/emscripten"
EMSCRIPTEN = TOOLS / f"lib/emscripten-{EMSCRIPTEN_VERSION}"
WEB = ROOT / "web"
DIST = WEB / "dist"


def compile_wasm(build: Build, venv: Venv, target: str) -> None:
    build.configure(venv, f"CMAKE_TOOLCHAIN_FILE={EMSCRIPTEN / 'cmake/Modules/Platform/Emscripten.cmake'}")
    build.compile(target)


def copy_licences(build: Build, folder: Path) -> None:
    """anyattn.wasm contains fmt, Highway, and Emscripten's C and C++ libraries."""
    libraries = EMSCRIPTEN / "system/lib"
    licences = {
        "anyattn": ROOT / "LICENSE",
        "emscripten": EMSCRIPTEN / "LICENSE",
        "musl": libraries / "libc/musl/COPYRIGHT",
        "libcxx": libraries / "libcxx/LICENSE.TXT",
    }
    for name in ("fmt", "libhwy"):
        for source in build.folder.glob(f"deps/cache/**/{name}-*/info/licenses/*"):
            licences[f"{name}-{source.name}"] = source
    folder.mkdir()
    for name, source in licences.items():
        shutil.copy(source, folder / f"{name}.txt")


def assemble_package(build: Build) -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    javascript.run("tsc", "--project", WEB / "tsconfig.package.json")
    shutil.copy(build.folder / "bin/anyattn.wasm", DIST)
    copy_licences(build, DIST / "licenses")


def assemble_site(build: Build, site: Path) -> None:
    """The page imports the package from ../src, where the site has it compiled."""
    shutil.rmtree(site, ignore_errors=True)
    javascript.run("tsc", "--project", WEB, "--noEmit", "false", "--outDir", site)
    shutil.copy(build.folder / "bin/anyattn.wasm", site / "src")
    shutil.copy(build.folder / "bin/kit.wasm", site / "page")
    for name in ("index.html", "style.css"):
        shutil.copy(WEB / "page" / name, site)


def pack(build: Build) -> None:
    for stale in build.folder.glob("*.tgz"):
        stale.unlink()
    javascript.run("npm", "pack", "--ignore-scripts", "--silent", "--pack-destination", build.folder, WEB)


def serve(site: Path, port: int) -> None:
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{server.server_port}/ and end this with Ctrl-C", flush=True)
        server.serve_forever()


def test(is_full: bool) -> None:
    variables = {"ANYATTN_CHROMIUM": chromium.find_or_install(), "ANYATTN_FULL": "1" if is_full else ""}
    javascript.run("node", "--test", "--test-concurrency=1", "--test-reporter=spec", "tests/web/*.test.js", **variables)


def main() -> None:
    parser = Build.parser(__doc__, preset="web")
    parser.add_argument(
        "action",
        choices=("build", "pack", "serve", "test"),
        help="build fills web/dist; pack also makes the tarball; serve shows the page on this machine alone",
    )
    parser.add_argument("--port", type=int, default=8000, help="where to serve the page; 0 takes a free one")
    parser.add_argument(
        "--full", action="store_true", help="test every conformance case on the CPU, and more on WebGPU"
    )
    arguments = parser.parse_args()
    build, venv = Build(arguments), Venv()
    site = build.folder / "site"
    has_page = arguments.action in ("serve", "test")
    emscripten = (f"emscripten={EMSCRIPTEN_VERSION}",)
    require("install Emscripten", lambda: install_environment(venv, TOOLS, emscripten, "conda-forge"))
    require("install TypeScript", lambda: javascript.install(venv))
    require("compile the WebAssembly", lambda: compile_wasm(build, venv, "all" if has_page else "anyattn_web"))
    require("compile the package", lambda: assemble_package(build))
    if has_page:
        require("compile the page", lambda: assemble_site(build, site))
    if arguments.action in ("pack", "test"):
        require(f"pack into {build.folder.relative_to(ROOT)}", lambda: pack(build))
    if arguments.action == "serve":
        serve(site, arguments.port)
    if arguments.action == "test":
        require("test the package and the page", lambda: test(arguments.full))


if __name__ == "__main__":
    main()
