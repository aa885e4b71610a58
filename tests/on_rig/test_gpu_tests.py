"""Runs tests/gpu on the rig."""

import subprocess
import sys

import pytest


@pytest.mark.timeout(3600)
@pytest.mark.usefixtures("rig")  # It skips where the rig cannot run.
def test_the_gpu_tests_pass(pytestconfig):
    command = [sys.executable, "-m", "tests.rig", "-m", "pytest", "tests/gpu", "-q", "--tb=short"]
    command += ["-p", "no:cacheprovider", *["--full"] * pytestconfig.getoption("--full")]
    command += ["--deselect", "tests/gpu/test_one_rank.py::test_compiled"]  # test_triton.py has this case.
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
