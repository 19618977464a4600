"""Finds the members of a group in a session's state, without making an object of each copy of a sweep."""

from collections.abc import Iterator, Sequence
from operator import eq
from typing import NamedTuple, cast

from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks, SweepState, find_copy
from ensemble.journal.task_state import TaskState
from ensemble.model.copies import each_uid
from ensemble.model.graph import members_of
from ensemble.model.states import CANCELED, FAILED


class WholeSweep(NamedTuple):
    """Is a sweep with all its copies in a group. Those without an object are done, or have yet to start."""

    sweep: SweepState
    uids: Sequence[str]

    def packed_uids(self) -> Iterator[str]:
        sweep = self.sweep
        return (self.uids[at - sweep.start] for at in tasks_around(sweep).packed_positions(sweep.positions))


def parts_of(group: str, state: SessionState) -> Sequence[str | WholeSweep]:
    """Returns the sweeps that a group lists from their first copy to their last, and its other members' uids."""
    uids = members_of(group, state.groups)
    if not state.sweeps:
        return uids
    parts: list[str | WholeSweep] = []
    at = 0
    while at < len(uids):
        whole = _sweep_from(at, uids, state)
        parts.append(whole or uids[at])
        at += len(whole.uids) if whole else 1
    return parts


def tasks_around(sweep: SweepState) -> StageTasks:
    return cast("StageTasks", sweep.rest.stage.tasks)


def objects_of(sweep: SweepState) -> list[TaskState]:
    """Returns, in order, the copies of a sweep that are in memory."""
    return list(tasks_around(sweep).in_memory_among(sweep.positions).values())


def sweep_of(task: TaskState) -> SweepState | None:
    tasks = task.stage.tasks
    return None if isinstance(tasks, list) else tasks.sweep_at(task.index - tasks.first)


def sweep_with(uid: str, state: SessionState) -> SweepState | None:
    """Does as `sweep_of` for a uid, and brings no copy into memory."""
    if not (found := find_copy(state.sweeps, uid)):
        return None
    tasks = state.tasks_around(found[0])
    return tasks.sweep_at(found[1] - tasks.first)


def _sweep_from(at: int, uids: Sequence[str], state: SessionState) -> WholeSweep | None:
    found = find_copy(state.sweeps, uids[at])
    if not found or found[1] != found[0].first or at + found[0].size > len(uids):
        return None
    own, sweep = uids[at : at + found[0].size], sweep_with(uids[at], state)
    if sweep is None or sweep.rest.state in (FAILED, CANCELED):
        return None
    return WholeSweep(sweep, own) if all(map(eq, own, each_uid(own[0], len(own)))) else None
