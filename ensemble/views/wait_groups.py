"""Groups a session's waiting tasks by their kind of reason."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.states import PENDING, WAITING
from ensemble.summary.census import Census
from ensemble.summary.standing import Standing
from ensemble.views.waiting import Reason, Waits

_AFTER = Reason("after", "it comes after tasks that have not ended")
"""Which those are is found out only for the task that is shown."""


class WaitGroup(NamedTuple):
    """Stands for the tasks that wait for one kind of reason."""

    task: TaskState
    """The first of them."""
    reason: Reason
    tasks: int


@dataclass(slots=True)
class _Part:
    """Stands for some tasks that share a reason. The first is named by its place, which spares loading it."""

    place: tuple[int, int, int]
    """The number of its pipeline, the position of its stage, and its own."""
    stage: StageState
    standing: Standing
    reason: Reason
    tasks: int


def wait_groups(census: Census, waits: Waits) -> list[WaitGroup]:
    """Returns the groups, the largest first.

    What holds up a task that could otherwise run says more than that a later stage waits its turn, so those lead.
    """
    firsts: dict[object, _Part] = {}
    for part in sorted(_parts(census, waits), key=lambda part: part.place):
        key = _key(part, census.state.pools is not None)
        if (first := firsts.setdefault(key, part)) is not part:
            first.tasks += part.tasks
    groups = []
    for first in firsts.values():
        task = census.task_in(first.stage, first.place[2])
        groups.append(WaitGroup(task, waits.reason(task) or first.reason, first.tasks))
    return sorted(groups, key=lambda group: (group.task.state != WAITING, -group.tasks))


def _key(part: _Part, has_pools: bool) -> object:
    """Returns what the tasks of one group have in common."""
    (kind, message), standing = part.reason, part.standing
    if has_pools and standing.state == WAITING and kind != "max_running":
        # The message names a job, and a line for each of many jobs would hide all else.
        return kind, standing.pool, bool(standing.holder), kind == "resources" and standing.shape
    # Tasks of different shapes lack different things, and entries have different limits.
    return message if kind in ("resources", "max_running") else kind


def _parts(census: Census, waits: Waits) -> Iterator[_Part]:
    known: dict[Standing, Reason | None] = {}
    for alike in census.alike:
        for position, stage in enumerate(alike.example.stages):
            groups = census.groups(stage) if stage.unfinished else []
            for standing, size, first, _ in groups:
                reason = None
                if standing.state == PENDING and standing.has_after and waits.is_open(stage):
                    reason = _AFTER
                elif standing.state == PENDING:
                    reason = waits.for_stage(stage)
                elif standing.state == WAITING and not _has_own_reason(standing):
                    if standing not in known:
                        known[standing] = waits.reason(census.task_in(stage, first))
                    reason = known[standing]
                if reason:
                    yield _Part((alike.number, position, first), stage, standing, reason, size * alike.size)
            if any(_has_own_reason(group.standing) for group in groups):
                for number in census.members(alike):
                    yield from _one_by_one(census, waits, number, position)


def _one_by_one(census: Census, waits: Waits, number: int, position: int) -> Iterator[_Part]:
    stage = census.pipeline(number).stages[position]
    tally = census.tally(stage)
    for own_position in tally.where(_has_own_reason):
        if reason := waits.reason(census.task_in(stage, own_position)):
            yield _Part((number, position, own_position), stage, tally[own_position], reason, 1)


def _has_own_reason(standing: Standing) -> bool:
    return standing.state == WAITING and (standing.is_colocated or standing.may_pause)
