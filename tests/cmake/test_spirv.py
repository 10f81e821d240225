"""slangc can give invalid SPIR-V without a word, and a driver may run it wrongly without one."""

import shutil
import subprocess

import pytest

from built import BUILD

PROGRAMS = sorted((BUILD / "src/shader/programs").glob("*.spirv"))
OLDEST_VULKAN = {3: "vulkan1.1", 4: "vulkan1.2", 5: "vulkan1.2", 6: "vulkan1.3"}  # by SPIR-V's minor version


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="spirv-val is not installed")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_the_program_is_valid(program):
    subprocess.run(["spirv-val", "--target-env", OLDEST_VULKAN[program.read_bytes()[5]], program], check=True)
