"""Carries out a staging list, so that it gives the same tree however often it is repeated or cut off.

Three rules see to that, with the help of the list's `StagingLog`:

- Whether a target is the copy itself, or a directory that receives it, is decided once and logged first.
- The log names what each entry has put there. A later staging removes those names that the source has lost.
- A repeat does entries again, which is harmless until one moves or replaces what an earlier one has used. Before
  that, the earlier ones are synced and logged as settled, and a repeat in the same turn passes over them.

A list that only copies or links single files needs none of this, and leaves no log.
"""

import contextlib
import errno
import hashlib
import os
import stat
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from ensemble import paths
from ensemble.model.task import FilePlace, Transfer
from ensemble.session import file_tree, templates
from ensemble.session.directory import Session
from ensemble.session.file_tree import Item, Listing, TransferError, TreeCopy, is_directory
from ensemble.session.real_paths import RealPaths, add_with_parents, upwards
from ensemble.session.rehearsal_files import RehearsalFiles
from ensemble.session.staging_log import Begun, Settled, StagingLog
from ensemble.session.unlogged_staging import Unlogged


@dataclass(frozen=True)
class Staging:
    """Describes one staging of one list."""

    kind: Literal["inputs", "results", "shared_data", "outputs"]
    """A task's inputs or results, or one of the run's two lists."""
    transfers: Sequence[Transfer]
    bases: Mapping[str, str]
    log: Path
    turn: str
    """Is the same for the repeats of a staging that was cut off, and differs when the list is staged afresh."""
    owner: str
    """Tells this session from others that stage to the same place."""
    stop: threading.Event = field(default_factory=threading.Event)
    rehearsal: RehearsalFiles | None = None
    unlogged: Unlogged | None = None
    """Set if the list may have been staged before the session kept logs."""
    left_out: Set[Transfer] = frozenset()
    """Entries that stay as they were staged. They remain in the list, since the log knows the others by their order."""
    private_names: Sequence[str] = ()
    """The names of the session's private directories in sandboxes, from the latest to the first."""

    def run(self) -> list[TransferError]:
        """Carries the list out, and returns the problems.

        What a task or a run has produced is saved as far as it is there; the other lists end at the first problem.
        """
        try:
            return _Stager(self).run()
        except OSError as error:
            return [TransferError.of(error)]
        except RecursionError as error:
            return [TransferError(str(error), "too deep")]


def bases(session: Session, origin: str) -> dict[str, str]:
    """Returns the directories that relative staging paths start from, by the name of their base."""
    directory = session.directory
    return {
        "origin": origin,
        "shared": str(session.shared),
        "session": str(directory),
        "sessions": str(directory.parent),
    }


def locate(place: FilePlace, bases: Mapping[str, str]) -> Path:
    if place.base == "reference":
        raise TransferError(f"${place.path.partition('/')[0]} names no task that has run", "reference")
    return Path(bases[place.base], place.path)


class _Stager:
    """Goes through a list once."""

    def __init__(self, staging: Staging) -> None:
        self._staging, self._rehearsal, self._turn = staging, staging.rehearsal, staging.turn
        self._log = StagingLog(staging.log)
        self._earlier = dict(self._log.latest)
        # The same in each repeat, which so finds what the last one has left.
        digest = hashlib.sha256(os.fsencode(f"{staging.owner} {staging.log.name}")).hexdigest()
        self._partial = f".partial-{digest[:12]}"
        self._real = RealPaths()
        self._written: set[str] = set()
        """What this turn has staged, with the directories above. Like the next two, it has real paths."""
        self._sources: set[str] = set()
        self._used: set[str] = set()
        """What the entries that are not settled have read or written, with the directories above."""
        self._unsettled: list[str] = []
        """The keys of the entries that are finished, and not yet logged as settled."""
        self._unsynced: list[tuple[Path, Listing]] = []
        """What those entries have put where. A link or a renamed tree has no new content, and an empty listing."""
        self._has_moved = False

    def run(self) -> list[TransferError]:
        staging, problems = self._staging, []
        self._remove_partials()
        uses: Counter[FilePlace] = Counter()
        for position, transfer in enumerate(staging.transfers):
            if staging.stop.is_set():
                return [TransferError("the staging was stopped", "stopped")]
            target = transfer.target
            uses[target] += 1
            if transfer in staging.left_out:
                continue
            key = f"{uses[target]} {target.base} {target.path}"
            try:
                self._stage(position, key, transfer)
            except TransferError as error:
                problems.append(error)
                if staging.kind in ("inputs", "shared_data"):
                    return problems
                self._log.add(Begun(key, self._turn, transfer, problem=str(error)))
            self._unsettled.append(key)
        if staging.kind == "shared_data":
            self._log.add(Settled(tuple(self._unsettled)))
            self._log.commit()
        return problems

    def _stage(self, position: int, key: str, transfer: Transfer) -> None:
        staging = self._staging
        source, target = locate(transfer.source, staging.bases), locate(transfer.target, staging.bases)
        finished = self._log.finished(key, self._turn) if staging.kind != "outputs" else None
        if finished and finished.transfer == transfer:
            if finished.problem:
                raise TransferError(finished.problem, "in an earlier job")
            self._note_written(target / finished.name, finished.items)
            return
        try:
            # A name that is all dots or empty stands for a directory's content.
            name = source.name if transfer.source.path.strip("./") else ""
            if transfer.otherwise and not source.exists():
                source = self._output_file(transfer, locate(transfer.otherwise, staging.bases))
            if self._rehearsal and transfer.source.base == "origin":
                source = self._rehearsal.source(source)
            if self._is_spent(position, key, source, target, name):
                self._has_moved |= transfer.action == "move"
                return
            if not source.exists():
                self._note_read(source)
                raise TransferError(
                    f"cannot {transfer.action} {source}: there is no such file", f"{transfer.action} missing"
                )
            if not self._receives(key, transfer, source, target):
                name = ""
            target /= name
            self._carry_out(key, transfer, source, target, name)
        except OSError as error:
            other_path = "" if error.filename in (None, str(source), str(target)) else f" ({error.filename})"
            raise TransferError(
                f"cannot {transfer.action} {source} to {target}: {error.strerror}{other_path}",
                f"{transfer.action} errno {error.errno}",
                error.errno,
                str(target),
            ) from None

    def _output_file(self, transfer: Transfer, public: Path) -> Path:
        """Returns this session's version of a task's output file. A move takes the name that is in the sandbox."""
        names = () if transfer.action == "move" else self._staging.private_names
        return next(filter(Path.exists, (public.parent / name / public.name for name in names)), public)

    def _receives(self, key: str, transfer: Transfer, source: Path, target: Path) -> bool:
        """Returns whether the target is a directory that the source goes into."""
        if transfer.named:
            return False
        if _is_written_as_directory(transfer.target):
            return True
        if (earlier := self._earlier.get(key)) and not earlier.transfer.named:
            return bool(earlier.name)
        if not target.is_dir():
            return False
        if transfer.action == "link" and target.is_symlink() and target.samefile(source):
            return False  # It is the link that is asked for.
        unlogged = self._staging.unlogged
        return not (
            unlogged
            and self._real.place(target) not in self._written
            and unlogged.is_copy(transfer, source, target)
        )

    def _is_spent(self, position: int, key: str, source: Path, target: Path, name: str) -> bool:
        """Returns whether an entry has been carried out, and the list itself has since taken its source away."""
        staging = self._staging
        transfer, earlier = staging.transfers[position], self._earlier.get(key)
        if earlier and earlier.transfer == transfer:
            # A further attempt has to produce its results itself.
            if staging.kind != "inputs" and earlier.turn != self._turn:
                return False
            target /= earlier.name
        elif staging.unlogged and staging.unlogged.was_cut_off and not source.exists():
            target = target / name if not transfer.named and os.path.lexists(target / name) else target
        else:
            return False
        rest = staging.transfers[position:]
        if source.exists():
            if not (earlier and earlier.turn != self._turn) or self._real.place(source) in self._written:
                return False
            return any(self._has_replaced(later, source) for later in rest[1:]) and os.path.lexists(target)
        moved = [locate(each.source, staging.bases) for each in rest if each.action == "move"]
        if not any(map(source.is_relative_to, moved)):
            return False
        return os.path.lexists(target) or any(map(target.is_relative_to, moved))

    def _has_replaced(self, transfer: Transfer, path: Path) -> bool:
        """Returns whether an earlier turn has settled an entry that read `path`, and then staged `transfer` there."""
        if transfer.target.base == "reference" or not path.is_relative_to(
            target := locate(transfer.target, self._staging.bases)
        ):
            return False
        return any(
            each.transfer == transfer and target / each.name == path for each in self._earlier.values()
        )

    def _carry_out(self, key: str, transfer: Transfer, source: Path, target: Path, name: str) -> None:
        action, staging = transfer.action, self._staging
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and target.samefile(source) and not target.is_symlink():
            self._log.add(Begun(key, self._turn, transfer, name))
            return
        if action == "link":
            listing = {"": Item("link")}
        else:
            # The script's directory usually holds the sessions, and so the very copy that is being made.
            without = (target, staging.bases["session"], staging.bases["sessions"])
            listing = file_tree.scan(source, without)
        must_settle = action == "move" or self._has_moved or self._would_disturb(target)
        if must_settle:
            self._settle()
        record = self._renew(Begun(key, self._turn, transfer, name, listing), target)
        self._log.add(record)
        if must_settle or self._earlier or listing[""].kind == "directory":
            self._log.commit()
        elif action == "link" and not (transfer.named or name) and source.is_dir():
            # Only a later entry with another source needs the record: this one knows its own link.
            self._log.commit(sync=False)
        self._has_moved = action == "move"
        current = self._current(record, target)
        self._note_read(source)
        self._note_written(target, listing)
        self._unsynced.append((target, listing if action == "copy" else {}))
        try:
            if action == "link":
                self._link(source, target)
            elif action == "move":
                self._move(source, target, record, listing)
            else:
                self._copy(source, target, record, listing, current)
        finally:
            self._note_changed(target, source if action == "move" else None)

    def _renew(self, record: Begun, target: Path) -> Begun:
        """Removes what an earlier staging of the entry has put there in vain, and returns the completed record."""
        staging, items = self._staging, record.items
        earlier = self._earlier.get(record.key)
        if earlier is None or earlier.name != record.name:
            earlier = None
            # What a move has brought cannot be staged again.
            if staging.unlogged and not any(each.action == "move" for each in staging.transfers):
                top = Path(self._real.place(target))
                wanted = self._written | {str(top / path) for path in items}
                staging.unlogged.set_aside(top, wanted, Path(f"{staging.log}.removed"))
        elif earlier.turn == self._turn and (record.transfer.action == "move" or staging.kind == "outputs"):
            # What the source has lost since was moved; or no job has run, and the user has cleared up the session.
            items = earlier.items | items
        else:
            self._remove_stale(earlier, items, target)
        made = set(earlier.made if earlier else ())
        made.update(
            p for p, item in items.items() if item.kind == "directory" and not is_directory(target / p)
        )
        return Begun(
            record.key, record.turn, record.transfer, record.name, items, tuple(sorted(made & items.keys()))
        )

    def _remove_stale(self, earlier: Begun, items: Listing, target: Path) -> None:
        """Removes what `earlier` has staged and `items` would not replace. Others' files and directories stay."""
        staging, top, made = self._staging, paths.real_place(target), set(earlier.made)
        own = staging.bases["shared"] if staging.kind == "shared_data" else staging.bases.get("task")
        # Elsewhere, a file that has changed is no longer the one that was staged.
        is_inside = own is not None and top.is_relative_to(os.path.realpath(own))
        for path, item in reversed(earlier.items.items()):
            place, was_directory = top / path, item.kind == "directory"
            if path in items and (items[path].kind == "directory") == was_directory:
                continue
            if not os.path.lexists(place) or str(place) in self._written or paths.real_place(place) != place:
                continue
            if path and os.path.dirname(path) in made:
                place.parent.chmod(place.parent.stat().st_mode | stat.S_IRWXU)
            if is_directory(place):
                if path in made and not os.listdir(place):
                    place.rmdir()
            elif was_directory or (self._rehearsal and not self._rehearsal.may_replace(place)):
                continue
            elif is_inside or file_tree.is_as_copied(place, item):
                place.unlink()

    def _remove_partials(self) -> None:
        """Removes the half copies of a staging that was cut off. One that is repeated would find most itself."""
        if self._staging.unlogged:
            self._staging.unlogged.remove_partials()
        for record in self._earlier.values():
            target = locate(record.transfer.target, self._staging.bases) / record.name
            directories = (target / path for path, item in record.items.items() if item.kind == "directory")
            for directory in (target.parent, *directories):
                with contextlib.suppress(OSError):
                    file_tree.remove(directory / self._partial)

    def _would_disturb(self, target: Path) -> bool:
        """Returns whether the entries that are not settled could turn out otherwise once `target` is written."""
        if not self._used:
            return False
        real = self._real.place(target)
        return real in self._used or not self._sources.isdisjoint(upwards(real))

    def _settle(self) -> None:
        for path in dict.fromkeys(path for copy in self._unsynced for path in _to_sync(*copy)):
            file_tree.sync(path)
        self._log.add(Settled(tuple(self._unsettled)))
        self._unsettled, self._unsynced, self._sources, self._used = [], [], set(), set()

    def _note_read(self, source: Path) -> None:
        if len(self._staging.transfers) > 1:
            for real in {self._real.place(source), self._real.of(source)}:
                self._sources.add(real)
                add_with_parents(self._used, real)

    def _note_written(self, target: Path, listing: Listing) -> None:
        if len(self._staging.transfers) > 1:
            top = self._real.place(target)
            add_with_parents(self._written, top)
            add_with_parents(self._used, top)
            self._written.update(f"{top}/{path}" for path in listing if path)

    def _note_changed(self, target: Path, moved: Path | None) -> None:
        if len(self._staging.transfers) > 1:
            for place in [self._real.place(path) for path in (target, moved) if path]:
                self._real.note_change(place)

    def _link(self, source: Path, target: Path) -> None:
        if target.exists() and target.samefile(source):
            return
        target = self._rehearsal.target(target) if self._rehearsal else target

        def make(partial: Path) -> None:
            # Absolute, so that a task can copy its sandbox to a node's disk.
            partial.symlink_to(paths.as_typed(self._real.of(source)))
            if self._rehearsal:
                self._rehearsal.note(partial)

        file_tree.put_whole(target, self._partial, make)

    def _move(self, source: Path, target: Path, record: Begun, listing: Listing) -> None:
        rehearsal = self._rehearsal
        if not (rehearsal and (rehearsal.is_outside(source) or rehearsal.is_outside(target))):
            try:
                source.replace(target)
                return
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.ENOTEMPTY, errno.EEXIST):
                    raise
        self._copy(source, target, record, listing, current=set())
        if not (rehearsal and rehearsal.is_outside(source)):
            for path in _to_sync(target, listing):
                file_tree.sync(path)
            file_tree.remove(source)

    def _copy(self, source: Path, target: Path, record: Begun, listing: Listing, current: Set[str]) -> None:
        is_move = record.transfer.action == "move"
        filling = record.transfer.filling
        convert = None if filling is None else partial(templates.fill, values=dict(filling.values))
        copy = TreeCopy(source, listing, self._partial, self._staging.stop, self._rehearsal, is_move, convert)
        copy.merge(target, set(record.made), current)

    def _current(self, record: Begun, target: Path) -> set[str]:
        """Returns the shared files that stay as they are, since tasks may have changed them and the user has not."""
        unlogged, transfer, items = self._staging.unlogged, record.transfer, record.items
        if self._staging.kind != "shared_data":
            return set()
        if settled := self._log.settled.get((transfer.target, record.name)):
            same = [p for p in items if settled.transfer == transfer and settled.items.get(p) == items[p]]
        else:
            same = [p for p in items if unlogged and unlogged.is_current(transfer, items[p])]
        top = Path(self._real.place(target))
        return {path for path in same if str(top / path) not in self._written}


def _is_written_as_directory(place: FilePlace) -> bool:
    return place.path.endswith("/") or not place.path.strip("./")


def _to_sync(top: Path, listing: Listing) -> Iterator[Path]:
    """Yields the files and directories that hold a copy, with the directory that has its name."""
    yield top.parent
    yield from (top / path for path, item in listing.items() if item.kind in ("file", "directory"))
