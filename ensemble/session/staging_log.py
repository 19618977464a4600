"""Keeps the log of one staging list: where each entry went, what it put there, and how far the list has got.

It is a file of its own and not part of the journal, since the client stages too, and it names every file.
"""

import contextlib
import json
from pathlib import Path

import msgspec
from msgspec import Struct

from ensemble.model.task import FilePlace, Transfer
from ensemble.session import file_tree
from ensemble.session.file_tree import Listing


class Begun(Struct, frozen=True, omit_defaults=True, tag=True):
    """An entry is about to be carried out; or it has failed, if there is a `problem`."""

    key: str
    """Stands for the entry's target, so that an entry whose source is changed keeps its place."""
    turn: str
    transfer: Transfer
    name: str = ""
    """The copy's name in the target, if that is a directory which receives it."""
    items: Listing = {}
    made: tuple[str, ...] = ()
    """The directories among the items that staging has made. The others were there before."""
    problem: str = ""


class Settled(Struct, frozen=True, tag=True):
    """The entries with these keys are finished, as their last records describe them."""

    keys: tuple[str, ...]


class StagingLog:
    """Reads and extends a log.

    A *turn* is one staging of the list, with all the repeats that it takes when it is cut off.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, Begun] = {}
        """By key, the last record of an entry that has got as far as its target."""
        self.settled: dict[tuple[FilePlace, str], Begun] = {}
        """By target and name, the last entry that has been finished there."""
        self._settled_in: dict[tuple[str, str], Begun] = {}
        self._last: dict[str, Begun] = {}
        self._unwritten: list[Begun | Settled] = []
        with contextlib.suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                # A torn line was never acted on.
                with contextlib.suppress(ValueError, msgspec.ValidationError):
                    self._apply(msgspec.convert(json.loads(line), Begun | Settled))

    def finished(self, key: str, turn: str) -> Begun | None:
        """Returns the record of an entry that must not be repeated in this turn."""
        return self._settled_in.get((key, turn))

    def add(self, record: Begun | Settled) -> None:
        """Adds a record, which is kept only if `commit` follows."""
        self._unwritten.append(record)
        self._apply(record)

    def commit(self, sync: bool = True) -> None:
        """Writes the records that have been added. With `sync`, they outlast a crash of this node too."""
        # Not by msgspec, which refuses names that are not UTF-8.
        lines = "".join(f"\n{json.dumps(msgspec.to_builtins(record))}" for record in self._unwritten)
        try:
            stream = self.path.open("ab")
        except FileNotFoundError:
            self.path.parent.mkdir(exist_ok=True)
            stream = self.path.open("ab")
        with stream:
            stream.write(lines.encode())
            stream.flush()
            if sync:
                file_tree.sync_open(stream.fileno())
        self._unwritten.clear()

    def _apply(self, record: Begun | Settled) -> None:
        if isinstance(record, Begun):
            self._last[record.key] = record
            if not record.problem:
                self.latest[record.key] = record
            return
        for begun in filter(None, map(self._last.get, record.keys)):
            self._settled_in[begun.key, begun.turn] = begun
            if not begun.problem:
                self.settled[begun.transfer.target, begun.name] = begun
