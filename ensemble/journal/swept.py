"""Holds the tasks of a stage that has sweeps, without an object for each.

A copy is in one of three forms. Until somebody asks for it, it is one of its sweep's *rest*, for all of which one
`TaskState` stands. Then it is a `TaskState` like any other. Once it is done, it may be packed into a row of bytes.
"""

import dataclasses
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from operator import attrgetter
from types import GenericAlias
from typing import Any, NamedTuple, overload

from msgspec import msgpack

from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import NO_END
from ensemble.model.copies import cut
from ensemble.model.states import DONE
from ensemble.model.sweep_search import positions_with
from ensemble.model.task import Sweep, SweptTasks

_PROGRESS = [f for f in dataclasses.fields(TaskState) if f.name not in ("spec", "stage", "index", "copies")]
progress_of = attrgetter(*(field.name for field in _PROGRESS))
"""Returns the fields of a task that say how far it has got, in the order in which `TaskState` takes them."""

_ENCODER = msgpack.Encoder()
_LENGTH_BITS = 20
_SMALL_SWEEP, _MOST_SMALL_SWEEPS = 1000, 16


def stays_compact(sweep: Sweep, others: int) -> bool:
    """Returns whether a session that has so many `others` keeps this one as a sweep.

    A sweep costs more than a few of its copies, and every summary lists all. So most small ones are expanded.
    """
    return sweep.size >= _SMALL_SWEEP or (sweep.size > 1 and others < _MOST_SMALL_SWEEPS)


@cache
def _decoder() -> "msgpack.Decoder[Any]":
    return msgpack.Decoder(GenericAlias(tuple, tuple(field.type for field in _PROGRESS)))


class SweepPlace(NamedTuple):
    """Says where in a session a sweep's copies are. Places are sorted by their uids."""

    prefix: str
    number: int
    digits: int
    """These three are the sweep's `numbering`."""
    size: int
    first: int
    """The index of its first copy."""
    pipeline: str
    stage: str
    stage_path: str


def find_copy(places: Sequence[SweepPlace], uid: str) -> tuple[SweepPlace, int] | None:
    """Returns the place of the sweep that has a copy with this uid, and the copy's index."""
    prefix = uid.rstrip("0123456789")
    if not 0 < len(digits := uid[len(prefix) :]) < 20:
        return None
    number = int(digits)
    if at := bisect_right(places, (prefix, number), key=_first_uid):
        place = places[at - 1]
        is_inside = place.prefix == prefix and number < place.number + place.size
        if is_inside and digits == str(number).zfill(place.digits):
            return place, place.first + number - place.number
    return None


_first_uid = attrgetter("prefix", "number")


@dataclass(eq=False, slots=True)
class SweepState:
    """Holds one sweep of a stage."""

    sweep: Sweep
    start: int
    """The position of its first copy in the stage."""
    rest: TaskState
    """Stands for the copies that nobody has asked for. Its spec is that of the first copy, without the uid."""

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.sweep.size)

    def leave_rest(self, count: int) -> None:
        """Takes so many copies out of the rest."""
        rest = self.rest
        rest.copies -= count
        if not rest.copies:  # No record changes it any more.
            rest.state, rest.ended, rest.cut_off, rest.end = DONE, 0, False, NO_END


class StageTasks(Sequence[TaskState]):
    """Lists a stage's tasks, and brings each into memory when it is asked for. So a walk is right but slow."""

    def __init__(self, first: int, size: int, load: Callable[["StageTasks", int], TaskState]) -> None:
        """`load` brings the task at a position into the session's state, which calls `make` for it."""
        self.first, self._size, self._load = first, size, load
        """The index of its first task. Those of the others follow."""
        self.sweeps: list[SweepState] = []
        self.in_memory: dict[int, TaskState] = {}
        """By position."""
        self._listed: set[int] = set()
        self._rows = bytearray()
        self._row_at = array("Q")
        """By position, a row's offset and length in one number, or 0. It ends with the last that is packed."""

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, position: int) -> TaskState: ...
    @overload
    def __getitem__(self, position: slice) -> list[TaskState]: ...
    def __getitem__(self, position: int | slice) -> TaskState | list[TaskState]:
        found = range(self._size)[position]
        return self.at(found) if isinstance(found, int) else list(map(self.at, found))

    def __iter__(self) -> Iterator[TaskState]:
        return map(self.at, range(self._size))

    def at(self, position: int) -> TaskState:
        return self.in_memory.get(position) or self._load(self, position)

    def append(self, task: TaskState) -> None:
        """Takes in a task with a spec of its own, at the position that its index says."""
        self.in_memory[task.index - self.first] = task
        self._listed.add(task.index - self.first)

    def sweep_at(self, position: int) -> SweepState | None:
        at = bisect_right(self.sweeps, position, key=_start)
        found = self.sweeps[at - 1] if at else None
        return found if found and position < found.start + found.sweep.size else None

    def in_memory_among(self, positions: range) -> dict[int, TaskState]:
        """Returns a part of `in_memory`, in order."""
        found = positions if len(positions) < len(self.in_memory) else sorted(self.in_memory)
        return {at: self.in_memory[at] for at in found if at in positions and at in self.in_memory}

    def parts(self) -> Iterator[TaskState | SweepState]:
        """Yields, in order, the sweeps and the tasks that are no copies."""
        position = 0
        for each in self.sweeps:
            yield from map(self.at, range(position, each.start))
            yield each
            position = each.positions.stop
        yield from map(self.at, range(position, self._size))

    def with_own_specs(self) -> list[TaskState]:
        """Returns, in order, the copies that a record has given another spec than their sweep has."""
        return [
            task
            for position, task in sorted(self.in_memory.items())
            if (each := self.sweep_at(position)) and task.spec != each.sweep.copy(position - each.start)
        ]

    def specs(self) -> SweptTasks:
        """Returns the tasks' specs as they are now."""
        own = deque(self.with_own_specs())
        found: list[Sweep] = []
        for each in self.parts():
            if isinstance(each, TaskState):
                found.append(Sweep(each.spec))
                continue
            start = 0
            while own and (stop := own[0].index - self.first - each.start) < each.sweep.size:
                found += *cut(each.sweep, start, stop), Sweep(own.popleft().spec)
                start = stop + 1
            found += cut(each.sweep, start, each.sweep.size) if start else [each.sweep]
        return SweptTasks(tuple(found))

    def copies_named(self, name: str) -> Iterator[TaskState]:
        for each in self.sweeps:
            for position in positions_with(each.sweep.axes, each.sweep.model.name, name):
                yield self.at(each.start + position)

    def is_packed(self, position: int) -> bool:
        return position < len(self._row_at) and self._row_at[position] != 0

    def packed_positions(self, among: range) -> Iterator[int]:
        return compress(among, self._row_at[among.start : among.stop])

    def take_rows(self, before: "StageTasks", start: int, into: range) -> int:
        """Takes over rows from the same stage in another state, from its position `start` on. Returns how many."""
        rows = before._row_at[start : start + len(into)]
        self._rows = before._rows  # Rows are only ever appended, so both can go on with them.
        self._row_at.frombytes(bytes(8 * (into.start - len(self._row_at))))
        self._row_at += rows
        return len(rows) - rows.count(0)

    def peek(self, position: int) -> TaskState:
        """Returns a packed copy as an object of its own, which no record will reach."""
        each = self.sweeps[bisect_right(self.sweeps, position, key=_start) - 1]
        offset, length = divmod(self._row_at[position], 1 << _LENGTH_BITS)
        progress = _decoder().decode(self._rows[offset : offset + length])
        return TaskState(
            each.sweep.copy(position - each.start), each.rest.stage, self.first + position, *progress
        )

    def make(self, position: int) -> TaskState:
        """Brings a copy into memory, from its row or from its sweep's rest."""
        if not self.is_packed(position):
            each = self.sweeps[bisect_right(self.sweeps, position, key=_start) - 1]
            return self.make_run(each, range(position, position + 1))[0]
        task = self.in_memory[position] = self.peek(position)
        self._row_at[position] = 0
        return task

    def make_run(self, sweep: SweepState, positions: range) -> list[TaskState]:
        """Takes the copies at these positions out of their sweep's rest."""
        rest, first = sweep.rest, self.first
        specs = map(sweep.sweep.copy, range(positions.start - sweep.start, positions.stop - sweep.start))
        stage, progress = rest.stage, progress_of(rest)
        made = [
            TaskState(spec, stage, first + at, *progress) for at, spec in zip(positions, specs, strict=True)
        ]
        self.in_memory.update(zip(positions, made, strict=True))
        sweep.leave_rest(len(made))
        return made

    def is_all_rest(self, positions: range) -> bool:
        """Returns whether none of the copies at these positions has ever had an object."""
        return self.in_memory.keys().isdisjoint(positions) and not any(
            self._row_at[positions.start : positions.stop]
        )

    def rest_of(self, sweep: SweepState) -> Iterator[range]:
        """Yields the positions of a sweep's rest, in runs."""
        start, positions = sweep.start, sweep.positions
        for taken in (
            *sorted((*self.packed_positions(positions), *self.in_memory_among(positions))),
            positions.stop,
        ):
            if taken > start:
                yield range(start, taken)
            start = taken + 1

    def pack(self, task: TaskState) -> bool:
        """Replaces a copy by a row, which has no spec. Returns whether it could."""
        position, rows = task.index - self.first, self._rows
        if position in self._listed or task.spec.written_shape:
            return False
        if not task.is_settled:  # An incremental run does not look at rows.
            return False
        try:
            row = _ENCODER.encode(progress_of(task))
        except (OverflowError, UnicodeError):  # A result can have any number of digits.
            return False
        if len(row) >> _LENGTH_BITS:
            return False
        if position >= len(self._row_at):
            self._row_at.frombytes(bytes(8 * min(position + 4096, self._size) - 8 * len(self._row_at)))
        self._row_at[position] = len(rows) << _LENGTH_BITS | len(row)
        rows += row
        del self.in_memory[position]
        return True


_start = attrgetter("start")
