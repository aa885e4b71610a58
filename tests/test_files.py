from pathlib import Path
from unittest import mock

import pytest

from meshwright.files import write_atomically


@pytest.mark.parametrize("durable", [False, True])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, durable):
    path = tmp_path / "plan.json"
    write_atomically(path, b"old", durable=durable)
    with (
        mock.patch.object(Path, "replace", side_effect=OSError("full")),
        pytest.raises(OSError, match="full"),
    ):
        write_atomically(path, b"new", durable=durable)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
    write_atomically(path, b"new", durable=durable)
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]
