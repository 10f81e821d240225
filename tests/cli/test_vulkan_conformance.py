"""Runs the conformance list on lavapipe, under the validation layer. scripts/lavapipe.py provides both."""

import os

import pytest

SUBGROUP_CASES = "fault/subgroup-width,founding/cache"
# Compiling takes most of the time, so these keep to few dtypes and head dims.
BAD_INDICES = "bad-index/packed-lengths,bad-index/shared-bias,bad-index/wild,bad-index/decode,bad-index/pages-q70"
EXTREMES = "huge-bias/rounded,freed/right,odd-cache/misaligned,extreme/softcap-1"
ON_MATRICES = "bad-index/kv-lengths,freed/q40-left-511/,left-padding/q40/"  # lavapipe multiplies only f16.
SERVING = "decode/latent-16/,decode/latent-128/,mixed/small,bad-index/key-indices-q1/"
QUANTISED = "quantised/q8_0-d32-q70,quantised/q4_0-e4m3-q1/"
SAMPLES = [
    (8, "bf16", f"option/,decode/option,{SERVING},{BAD_INDICES},{EXTREMES}"),
    (8, "f16", f"founding/,fault/empty,fault/no-,decode/q,decode/uneven,merge/,append/,{ON_MATRICES}"),
    (8, "f16", QUANTISED),
    (4, "f32", SUBGROUP_CASES),
    (16, "f32", SUBGROUP_CASES),
]
WHOLE = [pytest.param(*row, "/", marks=pytest.mark.slow) for row in [(4, "bf16"), (8, "f16"), (16, "f32")]]


def check_on_lavapipe(cli, width, *flags):
    """Only its native width has matrix units that work, so the others take the minimum limits."""
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(32 * width), "ANYATTN_MINIMUM_LIMITS": "0" if width == 8 else "1"}
    environment = os.environ | settings
    lines = cli("devices", env=environment).stdout.splitlines()
    line = next((line for line in lines if line.startswith("vulkan:") and ": llvmpipe" in line), None)
    if line is None or environment.get("ANYATTN_VULKAN_VALIDATION") != "1":
        pytest.skip("there is no lavapipe with validation")
    assert f"subgroups of {width}, validated" in line
    assert ("minimum limits" in line) == (width != 8)
    done = cli("check", "--device", line.partition(": ")[0], *flags, env=environment)
    assert " passed, 0 failed" in done.stdout.splitlines()[-1]


@pytest.mark.parametrize(("width", "dtype", "cases"), SAMPLES + WHOLE)
def test_cases(cli, width, dtype, cases):
    check_on_lavapipe(cli, width, "--dtype", dtype, "--filter", cases)


@pytest.mark.slow
def test_tensors_larger_than_a_binding(cli):
    check_on_lavapipe(cli, 16, "--full", "--filter", "large/binding-size")
