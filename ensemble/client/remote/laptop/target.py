"""Writes into the folder that `fetch` fills, and nowhere else, whatever names the host gives.

Each directory on the way to a file is opened by itself, and never through a link.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
from msgspec import Struct

from ensemble.client.remote import trees
from ensemble.exceptions import Refused

# Programs act on what appears in the last three. macOS would take them in any letter case.
_FORBIDDEN = ("", ".", "..", ".git", ".ssh", trees.FETCH_RECORD)


class Obstacle(Exception):
    """A file cannot be put under its name. The text says why."""


class Fetched(Struct, frozen=True, array_like=True):
    """Says how a file was when it was last fetched."""

    stamp: str
    """The host's."""
    version: str


class Target:
    """Holds the folder open, with its record of what has been fetched."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        try:
            os.makedirs(directory, exist_ok=True)
            self._top = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise Refused(
                f"cannot fetch into {directory}: {error.strerror}. Give --to another place."
            ) from None
        try:
            fcntl.flock(self._top, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._top)
            raise Refused(f"another command is at work in {directory}. Wait for its end.") from None
        except OSError:
            pass  # Some file systems have no locks.
        self.record = self._read_record()
        self._stored = dict(self.record)

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.record != self._stored:
                # Without the record, the next fetch takes more files for the user's, which is safe.
                with contextlib.suppress(OSError), _whole(self._top, trees.FETCH_RECORD, 0o666) as stream:
                    stream.write(json.dumps(msgspec.to_builtins(self.record)).encode())
        finally:
            os.close(self._top)

    def status(self, name: str) -> os.stat_result | None:
        """Returns how the plain file of this name is, or None if nothing has the name. Raises `Obstacle`."""
        try:
            with self._directory_of(name, make=False) as (directory, last):
                status = os.stat(last, dir_fd=directory, follow_symlinks=False)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise Obstacle(getattr(error, "strerror", None) or "no file can have this name here") from None
        if not stat.S_ISREG(status.st_mode):
            raise Obstacle(
                f"it is a {'link' if stat.S_ISLNK(status.st_mode) else 'directory or a device'} here"
            )
        return status

    def version(self, name: str, status: os.stat_result) -> str:
        return trees.version_of(os.path.join(self.directory, name), status)

    @contextlib.contextmanager
    def writing(
        self, name: str, mode: int, modified_ns: int, before: os.stat_result | None
    ) -> Iterator[BinaryIO]:
        """Gives a stream whose content gets the name if the block succeeds, and the file is still as `before`."""
        permissions = 0o777 if mode & stat.S_IXUSR else 0o666
        with (
            self._directory_of(name, make=True) as (directory, last),
            _whole(directory, last, permissions) as stream,
        ):
            yield stream
            stream.flush()
            with contextlib.suppress(OSError, OverflowError):
                os.utime(stream.fileno(), ns=(modified_ns, modified_ns))
            if _identity(self.status(name)) != _identity(before):
                raise Obstacle("it has changed here during the fetch")

    @contextlib.contextmanager
    def _directory_of(self, name: str, make: bool) -> Iterator[tuple[int, str]]:
        *folders, last = parts = name.split("/")
        if any(part.casefold() in _FORBIDDEN for part in parts):
            raise Obstacle("fetch writes to no such name")
        directory = os.dup(self._top)
        try:
            for depth, folder in enumerate(folders, 1):
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=directory)
                if stat.S_ISLNK(os.stat(folder, dir_fd=directory, follow_symlinks=False).st_mode):
                    raise Obstacle(f"{'/'.join(folders[:depth])} is a link here")
                above = directory
                directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)
                os.close(above)
            yield directory, last
        finally:
            os.close(directory)

    def _read_record(self) -> dict[str, Fetched]:
        try:
            with open(
                os.open(trees.FETCH_RECORD, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._top), "rb"
            ) as stream:
                return msgspec.convert(json.load(stream), dict[str, Fetched])
        except (OSError, ValueError, msgspec.ValidationError):
            return {}


def _identity(status: os.stat_result | None) -> object:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextlib.contextmanager
def _whole(directory: int, name: str, mode: int) -> Iterator[BinaryIO]:
    """Gives a stream to a hidden file, which gets the name when the block has succeeded."""
    # The same in each fetch, which so clears away what a killed one has left.
    partial = f".partial-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=directory)
        with open(
            os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory), "wb"
        ) as stream:
            yield stream
        os.rename(partial, name, src_dir_fd=directory, dst_dir_fd=directory)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=directory)
        raise
