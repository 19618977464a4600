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
                    self._resolved[place] = self.of(os.path.join(os.path.dirname(place), os.readlink(place)))
            self._resolved[path] = self._resolved[place]
        return self._resolved[path]

    def place(self, path: str | os.PathLike[str]) -> str:
        """Returns where a file that is written as `path` ends up: links are resolved, except in the last name."""
        directory, name = os.path.split(path)
        return os.path.normpath(os.path.join(self.of(directory if directory.strip("/") else "/"), name))

    def note_change(self, place: str) -> None:
        """Notes that something has been written or removed at or below a real place."""
        if place in self._resolved:
            self._resolved = {"/": "/"}


def upwards(path: str) -> Iterator[str]:
    """Yields a real path and the directories above it, without the root."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]
