"""Resolves links in many paths with few calls, since on a shared file system each can be a round trip."""

import contextlib
import os
from collections.abc import Iterator


class RealPaths:
    """Resolves absolute paths, and looks at each name only once. It has to be told of what is changed meanwhile."""

    def __init__(self) -> None:
        self._resolved = {"/": "/"}
        """Where each path leads. With a path, it has the real places of all the names on its way."""

    def of(self, path: str | os.PathLike[str]) -> str:
        """Returns what `os.path.realpath` would."""
        path = os.fspath(path)
        if path not in self._resolved:
            place = self.place(path)
            if place not in self._resolved:
                self._resolved[place] = place  # At once, which ends a circle of links.
                with contextlib.suppress(OSError):
                    text = os.readlink(place)
                    self._resolved[place] = self.of(os.path.join(os.path.dirname(place), text))
            self._resolved[path] = self._resolved[place]
        return self._resolved[path]

    def place(self, path: str | os.PathLike[str]) -> str:
        """Returns where a file that is written as `path` ends up: links are resolved, except in the last name."""
        directory, _, name = os.fspath(path).rpartition("/")
        place = f"{self.of(directory or '/').rstrip('/')}/{name}"
        return os.path.normpath(place) if name in ("", ".", "..") else place

    def note_change(self, place: str) -> None:
        """Notes that something has been written or removed at or below a real place."""
        if place in self._resolved:
            self._resolved = {"/": "/"}


def upwards(path: str) -> Iterator[str]:
    """Yields a real path and the directories above it, without the root."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


def add_with_parents(paths: set[str], path: str) -> None:
    """Adds a real path and the directories above it to a set that has those of all its other paths."""
    for each in upwards(path):
        if each in paths:
            break
        paths.add(each)
