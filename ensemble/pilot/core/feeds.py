"""Hands the core the waiting copies of sweeps shortly before they can start, so that the others need no objects."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil, inf
from operator import attrgetter
from typing import cast

from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks, SweepState
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import WAITING
from ensemble.model.task import TaskSpec
from resource_configs.topology import Topology

_AHEAD = 512
"""How many copies wait in the scheduler's line, or have their inputs staged, while the job is full of their like."""
_index = attrgetter("index")


@dataclass(eq=False, slots=True)
class _Feed:
    """Holds how far one sweep's copies have been handed out."""

    tasks: StageTasks
    sweep: SweepState
    turn: int
    """Added to a copy's index, it gives its turn."""
    left: range
    """The positions that have not been looked at."""
    known: set[int]
    """The positions of the copies that the core has got by other means."""


@dataclass(eq=False, slots=True)
class _Line:
    """Holds the sweeps whose copies are held up by the same things, and so start strictly in their order."""

    most: int
    feeds: deque[_Feed] = field(default_factory=deque)
    out: int = 0
    """How many copies have been handed out, and have neither ended nor had an attempt that has."""


class Feeds:
    """Keeps more copies with the core than the job can run at once. So the scheduler decides as if it had them all."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._nodes: list[tuple[Topology, int]] = []
        self._lines: dict[Hashable, _Line] = {}
        self._in_lines: set[SweepState] = set()
        self._out: dict[int, tuple[_Line | None, int]] = {}
        """By index, the copies that have been handed out: the line in which each counts, and its turn less its index.

        A run of copies shares one pair. Each object that lasts as long as a task runs is a cache miss at its end.
        """

    def set_nodes(self, kinds: Iterable[tuple[Topology, int]]) -> None:
        self._nodes = list(kinds)

    def add(self, sweep: SweepState, first_turn: int, way: float) -> list[TaskState]:
        """Takes in a sweep whose stage has opened. Returns its waiting copies that have objects, to be admitted now."""
        spec, stage = sweep.rest.spec, sweep.rest.stage
        tasks = cast("StageTasks", stage.tasks)
        turn = first_turn - sweep.start - tasks.first
        if spec.colocate or spec.exclusive:  # Any of them may be the one that others wait for.
            stage.make_rest(sweep)
        known = tasks.in_memory_among(sweep.positions)
        waiting = [task for task in known.values() if task.state == WAITING]
        # After an edit, a sweep can come here twice.
        if sweep.rest.state == WAITING and sweep not in self._in_lines:
            if (line := self._lines.get(kind := (_kind(spec), way))) is None:
                most = min(self._most_at_once(spec.shape), spec.limit.most if spec.limit else inf)
                line = self._lines[kind] = _Line(int(most) + _AHEAD)
            line.feeds.append(_Feed(tasks, sweep, turn, sweep.positions, set(known)))
            self._in_lines.add(sweep)
            # They do not count in the line, or they would hold up the earlier sweeps there.
            self._out |= dict.fromkeys(map(_index, waiting), (None, turn))
        return waiting

    def due(self, prefetched: int) -> Iterator[list[TaskState]]:
        """Yields the copies that are to be admitted now, in runs of one sweep."""
        for kind, line in list(self._lines.items()):
            while (room := line.most + prefetched - line.out) > 0 and line.feeds:
                feed = line.feeds[0]
                positions, feed.left = feed.left[:room], feed.left[room:]
                if not feed.left:
                    self._in_lines.remove(line.feeds.popleft().sweep)
                run = self._waiting_at(positions, feed)
                self._out |= dict.fromkeys(map(_index, run), (line, feed.turn))
                line.out += len(run)
                yield run
            if not line.feeds:
                del self._lines[kind]

    def _waiting_at(self, positions: range, feed: _Feed) -> list[TaskState]:
        tasks = feed.tasks
        if tasks.is_all_rest(positions):
            return self._state.load_rest(feed.sweep, positions)
        others = (at for at in positions if not (at in feed.known or tasks.is_packed(at)))
        return [task for at in others if (task := tasks.at(at)).state == WAITING]

    def turn_of(self, task: TaskState) -> int:
        """Returns 0 for a task that takes the present turn."""
        return entry[1] + task.index if (entry := self._out.get(task.index)) else 0

    def settle(self, task: TaskState) -> None:
        """Notes that a task has ended, or has given its place back."""
        if (entry := self._out.pop(task.index, None)) and entry[0]:
            entry[0].out -= 1

    def count_held_back(self) -> int:
        """Returns how many waiting copies have not been handed out."""
        held = 0
        for feed in (feed for line in self._lines.values() for feed in line.feeds):
            held += feed.sweep.rest.copies if feed.sweep.rest.state == WAITING else 0
            held += sum(
                task.state == WAITING and not task.attempts and task.index not in self._out
                for position, task in feed.tasks.in_memory_among(feed.sweep.positions).items()
                if position not in feed.known
            )
        return held

    def clear(self) -> None:
        self._lines.clear()
        self._in_lines.clear()
        self._out.clear()

    def _most_at_once(self, shape: Shape) -> int:
        """Returns a number of such tasks that the job cannot run more than."""
        shares = ((max(shape.nodes_worth(node, share_cores=True)), nodes) for node, nodes in self._nodes)
        return ceil(sum(nodes / share for share, nodes in shares))


def _kind(spec: TaskSpec) -> Hashable:
    recipe = spec.recipe
    return (
        spec.shape,
        spec.limit,
        spec.duration,
        recipe.checkpoint_signal,
        recipe.checkpoint_before,
        bool(spec.inputs),
    )
