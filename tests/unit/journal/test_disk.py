"""Files that are written whole."""

from pathlib import Path

import pytest

from ensemble.journal.disk import Disk


def test_a_rename_that_nfs_has_repeated_is_a_success():
    class Repeating(Disk):
        def rename(self, old, new):
            super().rename(old, new)
            super().rename(old, new)

    Repeating().write_whole(Path("file"), b"whole")
    assert Path("file").read_bytes() == b"whole"


def test_a_rename_in_a_directory_that_is_gone_fails():
    class Moving(Disk):
        def rename(self, old, new):
            old.parent.rename("elsewhere")
            super().rename(old, new)

    Path("here").mkdir()
    with pytest.raises(FileNotFoundError):
        Moving().write_whole(Path("here/file"), b"whole")
