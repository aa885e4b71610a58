from pathlib import Path

import pytest


@pytest.fixture
def reference() -> Path:
    folder = Path(__file__).parents[3] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip(f"the reference data is not in {folder}")
    return folder


@pytest.fixture
def write(tmp_path):
    def write(text: str, name: str = "cluster.yaml") -> Path:
        path = tmp_path / name
        path.write_text(text, encoding="utf-8")
        return path

    return write
