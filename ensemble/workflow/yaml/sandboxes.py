"""Finds the tasks that `{{sandbox:...}}` names."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ensemble.workflow import naming, staging, task_paths
from ensemble.workflow.after import Kind, Referred
from ensemble.workflow.patterns import NamePattern, Names, NoMatch
from ensemble.workflow.yaml.outline import PipelineCopy, StageCopy
from ensemble.workflow.yaml.placeholders import Problem, Sandbox, name_pattern
from ensemble.workflow.yaml.template import Find, NamedTask
from resource_configs.validation import Location


class Referrer(NamedTuple):
    """Says where the task that has the placeholder stands: its pipeline, the position of its stage, and its uid."""

    pipeline: PipelineCopy
    position: int
    uid: str = ""


class Sandboxes:
    """Resolves sandbox placeholders to tasks. It reads the tasks' names only in stages that something refers to."""

    def __init__(self, pipelines: Sequence[PipelineCopy]) -> None:
        self._pipelines = pipelines
        self._by_name: Names[PipelineCopy] | None = None
        self._stages: dict[str, Names[tuple[int, StageCopy]]] = {}
        self._tasks: dict[str, Names[NamedTask]] = {}
        self._gathers: dict[tuple[str, ...], tuple[str, ...]] = {}

    def find(
        self, referrer: Referrer | None, piece: Sandbox, values: Mapping[str, str], at: Location
    ) -> list[NamedTask]:
        *outer, task_name = (name_pattern(name, values) for name in piece.path)
        try:
            if not outer:
                found = self._neighbours_called(task_name, referrer)
            else:
                pipelines = self._pipelines_called(outer[0] if len(outer) == 2 else None, referrer)
                stages = [(p, *stage) for p in pipelines for stage in self._stages_of(p).matching(outer[-1])]
                if not stages:
                    raise NoMatch("stage", outer[-1], (n for p in pipelines for n in self._stages_of(p)))
                found = self._tasks_called(task_name, stages, referrer, piece.gathers, at)
            if len(found) > 1 and not piece.gathers:
                raise LookupError(
                    f"{len(found):,} tasks go by that name. Give them different names, with their sweep's "
                    "placeholders; or add a `*`, to mean them all."
                )
        except LookupError as error:
            raise Problem(at, f"{piece.written}: {error}", piece.written) from None
        return found

    def noting(self, referrer: Referrer, noted: list[Referred]) -> Find:
        """Returns a `find` for one task, which adds to `noted` the references that may imply `after`."""

        def find(piece: Sandbox, values: Mapping[str, str], at: Location) -> list[NamedTask]:
            found = self.find(referrer, piece, values, at)
            if kind := _kind(piece, found, referrer, at):
                uids = tuple(each.uids.task for each in found)
                if len(uids) > 1:
                    uids = self._gathers.setdefault(uids, uids)
                path = "/".join("*".join(name_pattern(name, values)) for name in piece.path)
                written = f"{{{{sandbox:{path}}}}}"
                noted.append(Referred("", written, uids=uids, kind=kind, unfilled=piece.written, at=at))
            return found

        return find

    def leave_pipeline(self) -> None:
        """Forgets what was read of a pipeline, which is not needed again unless pipelines name one another."""
        if self._by_name is None:
            self._stages.clear()
            self._tasks.clear()

    def _pipelines_called(
        self, name: NamePattern | None, referrer: Referrer | None
    ) -> Sequence[PipelineCopy]:
        if name is None:
            if referrer is None and len(self._pipelines) > 1:
                raise LookupError("there are several pipelines. Write pipeline/stage/task.")
            return [referrer.pipeline] if referrer else self._pipelines
        self._by_name = self._by_name or Names((each.name or each.uid, each) for each in self._pipelines)
        if found := self._by_name.matching(name):
            return found
        raise NoMatch("pipeline", name, self._by_name)

    def _neighbours_called(self, name: NamePattern, referrer: Referrer | None) -> list[NamedTask]:
        """Returns the other tasks of the referrer's stage that match. Without a referrer there has to be one stage."""
        pipeline = self._pipelines_called(None, referrer)[0]
        if referrer is None and len(pipeline.written) > 1:
            raise LookupError("there are several stages. Write stage/task.")
        stages = self._stages_of(pipeline).matching(("", ""))
        tasks = self._tasks_of(pipeline, stages[referrer.position if referrer else 0][1])
        if not (matches := tasks.matching(name)):
            for _, stage in stages:
                if self._tasks_of(pipeline, stage).matching(name):
                    path = f"{stage.name or stage.uid}/{'*'.join(name)}"
                    raise LookupError(f"that is not in this task's stage. Did you mean '{path}'?")
            raise NoMatch("task", name, tasks)
        if others := [each for each in matches if referrer is None or each.uids.task != referrer.uid]:
            return others
        raise LookupError("that is only this task itself. Its own sandbox is $ENSEMBLE_SANDBOX.")

    def _tasks_called(
        self,
        name: NamePattern,
        stages: Sequence[tuple[PipelineCopy, int, StageCopy]],
        referrer: Referrer | None,
        gathers: bool,
        at: Location,
    ) -> list[NamedTask]:
        needs_files = gathers or at[0] in staging.INPUTS
        found, too_late = [], None
        for pipeline, position, stage in stages:
            matches = self._tasks_of(pipeline, stage).matching(name)
            if (
                referrer is None
                or pipeline is not referrer.pipeline
                or not naming.is_too_late(position, referrer.position, needs_files)
            ):
                found += matches
            elif matches:
                too_late = "in this task's own stage" if position == referrer.position else "in a later stage"
        if not found and too_late:
            raise LookupError(
                f"that runs {too_late}, so its files are not there yet. Refer to an earlier stage."
            )
        if not found:
            raise NoMatch("task", name, (n for p, _, s in stages for n in self._tasks_of(p, s)))
        return found

    def _stages_of(self, pipeline: PipelineCopy) -> Names[tuple[int, StageCopy]]:
        if pipeline.uid not in self._stages:
            stages = enumerate(pipeline.stages())
            self._stages[pipeline.uid] = Names((s.name or s.uid, (position, s)) for position, s in stages)
        return self._stages[pipeline.uid]

    def _tasks_of(self, pipeline: PipelineCopy, stage: StageCopy) -> Names[NamedTask]:
        if stage.uid not in self._tasks:
            self._tasks[stage.uid] = Names(
                (
                    task.text("name", copy) or uid,
                    NamedTask(
                        naming.Reference(pipeline.uid, stage.uid, uid),
                        _directory(task.text("sandbox", copy), uid),
                        copy.values,
                    ),
                )
                for uid, task, copy in stage.tasks()
            )
        return self._tasks[stage.uid]


def _kind(piece: Sandbox, found: Sequence[NamedTask], referrer: Referrer, at: Location) -> Kind | None:
    """Returns how a reference bears on the order of the tasks, if it does."""
    if piece.is_target:
        return None
    if len(piece.path) == 1:
        return "own_stage"
    if all(each.uids.pipeline == referrer.pipeline.uid for each in found):
        return None
    if piece.gathers or at[0] in staging.INPUTS:
        return "files"
    return None if at[0] in staging.OUTPUTS else "path"


def _directory(sandbox: str, uid: str) -> str:
    with contextlib.suppress(ValueError):  # It is reported with the task itself.
        sandbox = task_paths.sandbox(sandbox)
    return {"false": ".", "true": uid}.get(sandbox.lower(), sandbox or uid)
