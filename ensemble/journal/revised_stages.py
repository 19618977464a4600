"""Works out which copies of sweeps stay without an object when a `WorkflowRevised` record is applied."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ensemble.journal.records import WorkflowRevised
from ensemble.journal.swept import StageTasks, find_copy, stays_compact
from ensemble.model import copies
from ensemble.model.task import Sweep, TaskSpec

if TYPE_CHECKING:
    from ensemble.journal.state import SessionState


class Run(NamedTuple):
    """Holds neighbours in a revised stage that are all the copies of one sweep."""

    sweep: Sweep
    before: StageTasks | None = None
    start: int = 0
    """Where the stage has had the same copies. None for a sweep that the record brings."""


class RevisedStages:
    """Divides each stage's members into runs and single uids.

    It brings each task into memory that the record names, that is single, or that leaves the workflow.
    """

    def __init__(self, state: "SessionState", record: WorkflowRevised, named: set[str]) -> None:
        self._state = state
        self.specs: dict[str, TaskSpec] = {spec.uid: spec for spec in record.tasks}
        """Those that the record gives to single tasks."""
        self._given = {sweep.model.uid: sweep for sweep in record.sweeps}
        self._runs: list[Run] = []
        for uid in named if state.sweeps else ():
            state.tasks.get(uid)
        given = (task.index for uid in record.given_uids() if (task := state.tasks.get(uid)))
        stages = dict.fromkeys(map(state.tasks_around, state.sweeps))
        own = (task.index for tasks in stages for task in tasks.with_own_specs())
        self._breaks = sorted({*given, *own})
        """The indexes of the tasks whose specs will not be those of the sweeps that they are in now."""
        self.members: dict[str, list[str | Run]] = {}
        for pipeline in record.pipelines:
            may_run = not (state.on_change or pipeline.services)
            for stage in pipeline.stages:
                self.members[stage.uid] = list(self._divided(stage.uid, record.members[stage.uid], may_run))
        for tasks in stages:
            self._load_all_but_runs(tasks)

    def _divided(
        self, stage: str, members: tuple[str | tuple[str, int], ...], may_run: bool
    ) -> Iterator[str | Run]:
        for member in members:
            for each in [member] if isinstance(member, str) else self._runs_in(stage, *member):
                if isinstance(each, str):
                    yield each
                elif may_run and stays_compact(each.sweep, len(self._runs)):
                    self._runs.append(each)
                    yield each
                else:
                    if each.before is None:
                        self.specs.update((spec.uid, spec) for spec in each.sweep.copies())
                    yield from copies.counted_uids(each.sweep.model.uid, each.sweep.size)

    def _runs_in(self, stage: str, first: str, count: int) -> Iterator[str | Run]:
        done = 0
        while done < count:
            uid = copies.later_uid(first, done)
            runs = (
                [Run(self._given[uid])] if uid in self._given else self._unchanged(stage, uid, count - done)
            )
            yield from runs if runs else (uid,)
            done += sum(run.sweep.size for run in runs) or 1

    def _unchanged(self, stage: str, uid: str, most: int) -> list[Run]:
        """Returns up to `most` copies from this one on, while they stay as their sweep in this stage has them."""
        found = find_copy(self._state.sweeps, uid)
        if not found or found[0].stage != stage:
            return []
        place, index = found
        next_break = self._breaks[(at := bisect_left(self._breaks, index)) : at + 1]
        end = min(index + most, place.first + place.size, *next_break)
        tasks, runs = self._state.tasks_around(place), []
        position = index - tasks.first
        whole = tasks.sweep_at(position)
        assert whole is not None, "the session lists it"
        for sweep in copies.cut(whole.sweep, index - place.first, end - place.first):
            runs.append(Run(sweep, tasks, position))
            position += sweep.size
        return runs

    def _load_all_but_runs(self, tasks: StageTasks) -> None:
        spans = sorted((run.start, run.start + run.sweep.size) for run in self._runs if run.before is tasks)
        position = 0
        for start, stop in (*spans, (len(tasks), 0)):
            for between in range(position, start):
                tasks.at(between)
            position = stop
