"""Keeps the directory on the host that stands for the laptop's root, and the record of what has been sent into it."""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ensemble import paths
from ensemble.client.remote import trees
from ensemble.exceptions import Refused
from ensemble.session import file_tree

OWN_FOLDER = ".ensemble"
KEPT_DAYS = 30
_VARIABLE = "ENSEMBLE_REMOTE_DIRECTORY"
_DEFAULT = "ensemble-remote"


class Known(Struct, frozen=True, array_like=True):
    """Says how a file was when the two sides last had it in common."""

    version: str
    """The laptop's."""
    stamp: str
    """The host's."""
    was_sent: bool
    """Otherwise it was made here, and fetched."""


class Root:
    """Gives the host's place for each path of the laptop, which is the same in every command."""

    def __init__(self) -> None:
        written = os.environ.get(_VARIABLE) or _DEFAULT
        if "$" in (expanded := os.path.expandvars(written)):
            raise Refused(f"{_VARIABLE} is {written}, which has a variable that the host does not set.")
        wanted = os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(expanded)))
        try:
            os.makedirs(f"{wanted}/{OWN_FOLDER}", mode=0o700, exist_ok=True)
            change_directory(wanted)
        except OSError as error:
            raise Refused(
                f"cannot use {wanted} on the host: {error.strerror}. Set {_VARIABLE} to a directory there that you "
                "and the compute nodes can write to."
            ) from None
        self.top = str(paths.current_directory())
        """By the path that the commands will give it."""
        self._own = f"{self.top}/{OWN_FOLDER}"

    def place(self, path: str) -> str:
        return os.path.normpath(self.top + os.path.normpath(f"/{path.lstrip('/')}"))

    def path(self, place: str) -> str:
        """Returns the laptop's path for a place, or nothing if that lies elsewhere."""
        return (place.removeprefix(self.top) or "/") if trees.is_within(place, self.top) else ""

    def own_folder(self, name: str) -> str:
        """Returns a folder for Ensemble's own use, after removing what has lain in it for `KEPT_DAYS`."""
        os.makedirs(folder := f"{self._own}/{name}", exist_ok=True)
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):
                if time.time() - entry.stat(follow_symlinks=False).st_mtime > KEPT_DAYS * 86400:
                    file_tree.remove(Path(entry.path))
        return folder

    def record(self) -> dict[str, Known]:
        """Returns the files by their paths. Without a record, they are compared by content again."""
        try:
            with open(f"{self._own}/record.json", "rb") as stream:
                return msgspec.convert(json.load(stream), dict[str, Known])
        except (OSError, ValueError, msgspec.ValidationError):
            return {}

    @contextlib.contextmanager
    def changing(self) -> Iterator[dict[str, Known]]:
        """Keeps other commands from changing files during the block, and stores what it has done to the record."""
        with open(f"{self._own}/lock", "a") as lock:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            before = dict(record := self.record())
            try:
                yield record
            finally:
                if record != before:
                    text = json.dumps(msgspec.to_builtins(record))
                    file_tree.put_whole(
                        Path(self._own, "record.json"), partial_name(), lambda new: _write(new, text)
                    )


def change_directory(place: str) -> None:
    os.chdir(place)
    os.environ["PWD"] = place


def partial_name() -> str:
    return f".partial-{os.urandom(6).hex()}"


def move(source: str, target: str) -> None:
    """Gives a file another name in one step, even if the user has linked a folder to another file system."""

    def make(partial: Path) -> None:
        shutil.move(source, partial)

    file_tree.put_whole(Path(target), partial_name(), make)


def _write(file: Path, text: str) -> None:
    file.write_text(text)
