"""Does what the build needs of slangc with Slang's compiler library, for platforms on which only that is published.

Usage: slangc.py LIBRARY -version, or slangc.py LIBRARY OPTION... -o OUTPUT -depfile DEPFILE
"""

import ctypes
import sys
from pathlib import Path


def load(library: str) -> ctypes.CDLL:
    slang = ctypes.CDLL(library)
    for function in (slang.spGetBuildTagString, slang.spGetDiagnosticOutput, slang.spGetDependencyFilePath):
        function.restype = ctypes.c_char_p
    for function in (slang.spCreateSession, slang.spCreateCompileRequest, slang.spGetEntryPointCode):
        function.restype = ctypes.c_void_p
    return slang


def compile_kernel(slang: ctypes.CDLL, options: list[str], output: str, depfile: str) -> bool:
    request = ctypes.c_void_p(slang.spCreateCompileRequest(ctypes.c_void_p(slang.spCreateSession(None))))
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = slang.spProcessCommandLineArguments(request, words, len(words)) < 0 or slang.spCompile(request) < 0
    print((slang.spGetDiagnosticOutput(request) or b"").decode(), end="", file=sys.stderr)
    size = ctypes.c_size_t()
    if failed or not (code := slang.spGetEntryPointCode(request, 0, ctypes.byref(size))):
        return False
    Path(output).write_bytes(ctypes.string_at(code, size.value))  # The library leaves writing the output to its caller.
    sources = [
        slang.spGetDependencyFilePath(request, index) for index in range(slang.spGetDependencyFileCount(request))
    ]
    target, *needs = (path.replace(b" ", b"\\ ") for path in [output.encode(), *sources])
    Path(depfile).write_bytes(target + b": " + b" ".join(needs) + b"\n")
    return True


def main() -> None:
    match sys.argv[1:]:
        case [library, "-version"]:
            print(load(library).spGetBuildTagString().decode())
        case [library, *options, "-o", output, "-depfile", depfile]:
            sys.exit(0 if compile_kernel(load(library), [*options, "-o", output], output, depfile) else 1)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
