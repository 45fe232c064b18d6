import os

import pytest

from gpt2rt.files import atomic_path


@pytest.mark.parametrize(("name", "cause"), [("pipe", "regular file"), (".", "is a folder"), ("a/b", "no folder")])
def test_only_a_regular_file_is_replaced(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=cause), atomic_path(tmp_path / name) as scratch:
        scratch.write_text("new")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
