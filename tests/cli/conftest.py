import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from meshwright.cli.main import main


class Command:
    """Runs `meshwright` in this process."""

    def __call__(self, *args):
        return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)

    def json(self, *args):
        result = self(*args, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def error(self, *args):
        result = self(*args)
        assert result.exit_code != 0 and not result.stdout
        assert result.stderr.count("Error: ") >= 1 and "Traceback" not in result.stderr
        return result.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Command()


@pytest.fixture
def start(tmp_path):
    """Starts `meshwright` as a process of its own."""
    started = []

    def popen(*args):
        command = [sys.executable, "-m", "meshwright", *map(str, args)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield popen
    for process in started:
        process.terminate()
        process.wait()


@pytest.fixture
def notes(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("The quick brown fox jumps over the lazy dog, naïvely.\n" * 8, encoding="utf-8")
    return path
