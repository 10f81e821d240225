"""Validates the SPIR-V, since slangc can silently emit invalid code and a driver may silently run it wrongly."""

import re
import shutil
import subprocess

import pytest

from built import BUILD

PROGRAMS = sorted((BUILD / "src/shader/programs").glob("*.spirv"))
# The keys are SPIR-V's minor versions.
OLDEST_VULKAN = {3: "vulkan1.1", 4: "vulkan1.2", 5: "vulkan1.2", 6: "vulkan1.3"}


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="spirv-val is not installed")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_the_program_is_valid(program):
    subprocess.run(["spirv-val", "--target-env", OLDEST_VULKAN[program.read_bytes()[5]], program], check=True)


def shared_accesses(listing):
    """Returns the instructions that load from shared memory or store to it."""
    types = set(re.findall(r"(%\d+) = OpTypePointer Workgroup", listing))
    pointers = {name for name, of_type in re.findall(r"(%\d+) = Op\w+ (%\d+)", listing) if of_type in types}
    pattern = r"Op(?:(?:Load|CooperativeMatrixLoadKHR) %\d+|Store|CooperativeMatrixStoreKHR|CopyMemory) (%\d+).*"
    return [access[0] for access in re.finditer(pattern, listing) if access[1] in pointers]


@pytest.mark.skipif(not shutil.which("spirv-dis"), reason="spirv-dis is not installed")
@pytest.mark.parametrize(
    "program", [path for path in PROGRAMS if path.read_bytes()[5] == 6], ids=lambda path: path.stem
)
def test_a_matrix_program_shares_memory_as_the_vulkan_memory_model_asks(program):
    listing = subprocess.run(["spirv-dis", "--raw-id", program], check=True, capture_output=True, text=True).stdout
    assert "OpMemoryModel Logical Vulkan" in listing
    accesses = shared_accesses(listing)
    assert accesses
    for access in accesses:
        assert f"MakePointer{'Visible' if 'Load' in access else 'Available'}|NonPrivatePointer" in access
    if not program.stem.startswith("Group"):  # Those programs' matrices belong to the whole group.
        assert "BuiltIn SubgroupId" in listing
        assert "BuiltIn SubgroupLocalInvocationId" in listing
