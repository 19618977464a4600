"""Finds the files that are needed to read a workflow: the tables and matches of its sweeps, and its templates.

They are on this computer, unless the workflow is read on a laptop for `ensemble --on HOST`.
"""

import glob
from collections.abc import Iterable


class Lookups:
    """Finds them on this computer."""

    def readable(self, path: str) -> str:
        """Returns where this process can read the file at an absolute path, if there is one."""
        return path

    def glob(self, pattern: str, directory: str, recursive: bool) -> list[str]:
        return glob.glob(pattern, root_dir=directory, recursive=recursive)

    def note_table(self, path: str) -> None:
        """Hears of the CSV file of a sweep."""

    def note_matches(self, pattern: str, directory: str, paths: Iterable[str]) -> None:
        """Hears of the files that a sweep goes over."""


current = Lookups()
