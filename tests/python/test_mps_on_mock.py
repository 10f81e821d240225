import os
import re
import subprocess
import sys

import pytest
import torch

from built import BUILD, ROOT

MOCK = BUILD / "bin/libanyattn_on_mock.so"


@pytest.mark.skipif(not MOCK.exists(), reason="the mock of Metal is not built")
@pytest.mark.skipif(torch.__version__ < "2.16", reason="the stand-in for mps needs the newest PyTorch")
def test_the_tests_of_mps_pass_over_the_mock():
    paths = [ROOT / "tests", ROOT / "tests/python", os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "-p", "mps_stand_in", ROOT / "tests/python/test_mps.py"],
        env=os.environ | {"LD_PRELOAD": str(MOCK), "PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert re.search(r"^\d+ passed", done.stdout, re.MULTILINE), done.stdout
    assert "skipped" not in done.stdout
