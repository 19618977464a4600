"""Finds the tasks that `{{sandbox:...}}` names."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ensemble.workflow import naming, staging, task_paths
from ensemble.workflow.after import Kind, Referred
from ensemble.workflow.patterns import NamePattern, Names, NoMatch
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.yaml.outline import PipelineCopy, StageCopy
from ensemble.workflow.yaml.placeholders import Problem, Sandbox, name_pattern
from ensemble.workflow.yaml.template import Find, NamedTask
from resource_configs.mistakes import Location


class Referrer(NamedTuple):
    """Says where the task that has the placeholder stands: its pipeline, the position of its stage, and its uid."""

    pipeline: PipelineCopy
    position: int
    uid: str = ""


class _Stage(NamedTuple):
    pipeline: PipelineCopy
    position: int
    stage: StageCopy


class Sandboxes:
    """Resolves sandbox placeholders to tasks. It reads the tasks' names only in stages that something refers to."""

    def __init__(self, pipelines: Sequence[PipelineCopy], session_uids: SessionUids) -> None:
        self._pipelines, self._session_uids = pipelines, session_uids
        self._by_name: Names[PipelineCopy] | None = None
        self._stages: dict[str, Names[_Stage]] = {}
        self._tasks: dict[str, Names[NamedTask]] = {}
        self._stages_across: dict[NamePattern, Names[_Stage]] = {}
        self._tasks_across: dict[tuple[NamePattern | str, NamePattern], Names[NamedTask]] = {}
        self._gathers: dict[tuple[str, ...], tuple[str, ...]] = {}

    def find(
        self, referrer: Referrer | None, piece: Sandbox, values: Mapping[str, str], at: Location
    ) -> list[NamedTask]:
        *outer, task_name = (name_pattern(name, values) for name in piece.path)
        try:
            if outer:
                tasks = self._tasks_in(outer[0] if len(outer) == 2 else None, outer[-1], referrer)
                found = self._tasks_called(
                    task_name, tasks, referrer, piece.gathers or at[0] in staging.INPUTS
                )
            else:
                found = self._neighbours_called(task_name, referrer)
            if len(found) > 1 and not piece.gathers:
                raise LookupError(
                    f"{len(found):,} tasks go by that name. Give them different names, with their sweep's "
                    "placeholders; or add a `*`, to mean them all."
                )
        except LookupError as error:
            raise Problem(at, f"{piece.written}: {error}", piece.written) from None
        return self._session_uids.in_order(found, lambda each: each.uids.task)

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
            self._tasks_across.clear()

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
        tasks = self._tasks_of(pipeline, stages[referrer.position if referrer else 0].stage)
        if not (matches := tasks.matching(name)):
            for _, _, stage in stages:
                if self._tasks_of(pipeline, stage).matching(name):
                    path = f"{stage.name or stage.uid}/{'*'.join(name)}"
                    raise LookupError(f"that is not in this task's stage. Did you mean '{path}'?")
            raise NoMatch("task", name, tasks)
        if others := [each for each in matches if referrer is None or each.uids.task != referrer.uid]:
            return others
        raise LookupError("that is only this task itself. Its own sandbox is $ENSEMBLE_SANDBOX.")

    def _tasks_called(
        self, name: NamePattern, tasks: Names[NamedTask], referrer: Referrer | None, needs_files: bool
    ) -> list[NamedTask]:
        """Returns the matching tasks, without those of the referrer's pipeline that run too late for it."""
        if not (matches := tasks.matching(name)):
            raise NoMatch("task", name, tasks)
        if referrer is None:
            return matches
        own = referrer.pipeline
        found, too_late = [], None
        for each in matches:
            position = own.position_of(each.uids.stage) if each.uids.pipeline == own.uid else -1
            if naming.is_too_late(position, referrer.position, needs_files):
                too_late = "in this task's own stage" if position == referrer.position else "in a later stage"
            else:
                found.append(each)
        if not found:
            raise LookupError(
                f"that runs {too_late}, so its files are not there yet. Refer to an earlier stage."
            )
        return found

    def _tasks_in(
        self, pipelines: NamePattern | None, stages: NamePattern, referrer: Referrer | None
    ) -> Names[NamedTask]:
        """Returns the tasks of the matching stages. Many patterns over many stages share one index of them."""
        if pipelines and (known := self._tasks_across.get((pipelines, stages))):
            return known
        names = self._stages_in(pipelines, referrer)
        if not (found := names.matching(stages)):
            raise NoMatch("stage", stages, names)
        if len(found) == 1:
            return self._tasks_of(found[0].pipeline, found[0].stage)
        key = (pipelines or found[0].pipeline.uid, stages)
        if key not in self._tasks_across:
            self._tasks_across[key] = Names.joined(
                self._tasks_of(each.pipeline, each.stage) for each in found
            )
        return self._tasks_across[key]

    def _stages_in(self, pipelines: NamePattern | None, referrer: Referrer | None) -> Names[_Stage]:
        if pipelines and (known := self._stages_across.get(pipelines)):
            return known
        found = self._pipelines_called(pipelines, referrer)
        if pipelines is None or len(found) == 1:
            return self._stages_of(found[0])
        self._stages_across[pipelines] = Names.joined(map(self._stages_of, found))
        return self._stages_across[pipelines]

    def _stages_of(self, pipeline: PipelineCopy) -> Names[_Stage]:
        if pipeline.uid not in self._stages:
            stages = (_Stage(pipeline, *numbered) for numbered in enumerate(pipeline.stages()))
            self._stages[pipeline.uid] = Names((each.stage.name or each.stage.uid, each) for each in stages)
        return self._stages[pipeline.uid]

    def _tasks_of(self, pipeline: PipelineCopy, stage: StageCopy) -> Names[NamedTask]:
        if stage.uid not in self._tasks:
            self._tasks[stage.uid] = Names(
                (
                    task.text("name", copy) or uid,
                    NamedTask(
                        naming.Reference(pipeline.uid, stage.uid, uid),
                        _directory(task.text("sandbox", copy), self._session_uids.of(uid)),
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
