"""Works out which tasks an edit of a workflow has to run, and the records that bring its session up to date.

It touches no file: `plan` shows what it returns, and `run` applies that.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ensemble.journal.records import GroupsDefined, PipelineSuspended, Record, TasksOutdated, WorkflowRevised
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model import copies
from ensemble.model.cause import LEFT_OUT
from ensemble.model.graph import Graph, Groups, members_of
from ensemble.model.states import DONE, FAILED, FINAL, RUNNING
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, Sweep, SweptTasks, TaskSpec
from ensemble.workflow import work
from ensemble.workflow.matching import Matched
from ensemble.workflow.references import short_path_of
from ensemble.workflow.task_places import TaskPlaces

ReasonKind = Literal["new", "failed", "changed", "upstream", "missing_output", "forced"]


class Reason(NamedTuple):
    """Says why a task runs."""

    kind: ReasonKind
    message: str


NOT_STARTED, NOT_FINISHED = (
    Reason("failed", "it has not run yet"),
    Reason("failed", "it has not finished yet"),
)
_NEW = Reason("new", "it is new")
_OTHER_UPSTREAM = Reason("changed", "the tasks that it comes after have changed")


@dataclass(frozen=True)
class Wishes:
    """Holds the uids of the tasks that the user wants to be rerun, to be kept, or to be the only ones to run."""

    rerun: Set[str] = frozenset()
    keep: Set[str] = frozenset()
    only: Set[str] = frozenset()


@dataclass(frozen=True)
class FileChanges:
    """Holds what the file system says about the session's tasks: by uid, the name of one such file."""

    changed_inputs: Mapping[str, str] = field(default_factory=dict)
    missing_outputs: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Difference:
    """Holds what an edit means for a session."""

    pipelines: list[PipelineSpec]
    """All that the session will have, the submitted ones too."""
    reasons: dict[str, Reason]
    """By uid, the tasks that will start, in the workflow's order."""
    removed: list[TaskState]
    stopped: list[TaskState]
    """The running tasks that it makes stale."""
    kept: Set[str]
    """The uids of the tasks that stay as they are by the user's word."""
    passed_over: Set[str]
    """The uids of the tasks that would run, if the user had not asked only for others."""
    revision: WorkflowRevised
    before: list[Record]
    after: list[Record]
    """The records that go with the revision."""
    changes_nothing: bool
    paths: Mapping[str, str]
    """The short path of each task but the services, by uid."""


class _Paths(Mapping[str, str]):
    """Makes a task's path when it is asked for. Of a large workflow, few are ever shown."""

    def __init__(self, places: TaskPlaces, services: Set[str]) -> None:
        self._places, self._services = places, services

    def __getitem__(self, uid: str) -> str:
        if uid in self._services:
            raise KeyError(uid)
        return short_path_of(*self._places.stages[uid], self._places[uid])

    def __contains__(self, uid: object) -> bool:
        return uid in self._places and uid not in self._services

    def __iter__(self) -> Iterator[str]:
        return (uid for uid in self._places if uid not in self._services)

    def __len__(self) -> int:
        return len(self._places) - len(self._services)


class ScriptState(NamedTuple):
    """Holds what only a script can say, once its callbacks have seen the stored results."""

    unsettled: Mapping[str, Reason]
    """The stored tasks that start over because of a callback that is still to be called."""
    called_back: Sequence[str]
    suspended: Sequence[str]
    earlier: Sequence[PipelineSpec]
    later: Sequence[PipelineSpec]
    """The pipelines of its other `run()`s. They are not compared now, and none of their tasks starts."""


def diff(
    state: SessionState,
    matched: Matched,
    wishes: Wishes,
    files: FileChanges,
    script: ScriptState | None = None,
) -> Difference:
    difference = _Comparison(state, matched, wishes, files, script).difference()
    if script:
        _add_script_state(difference, state, script)
    return difference


def _add_script_state(difference: Difference, state: SessionState, script: ScriptState) -> None:
    dormant = [state.pipelines[each.uid] for each in (*script.earlier, *script.later)]
    stages = [stage for pipeline in dormant for stage in pipeline.stages]
    unfinished = (task.spec.uid for stage in stages for task in stage.tasks if task.state != DONE)
    difference.revision = replace(
        difference.revision,
        left_out=(*difference.revision.left_out, *unfinished),
        called_back=(*script.called_back, *(stage.spec.uid for stage in stages if stage.called_back)),
        dormant=tuple(pipeline.spec.uid for pipeline in dormant),
    )
    difference.after += (PipelineSuspended(0, uid, True) for uid in script.suspended)
    # A later run() comes after all that runs now, as a later stage does.
    later = (task.uid for each in script.later for stage in each.stages for task in stage.tasks)
    if difference.reasons and (outdated := tuple(uid for uid in later if state.tasks[uid].attempts)):
        difference.after.append(TasksOutdated(0, outdated))


class OwnReasons:
    """Finds the reason to start a stored task over that does not depend on what else runs."""

    def __init__(self, groups: Groups, wishes: Wishes, files: FileChanges) -> None:
        self._groups, self._wishes, self._files = groups, wishes, files
        self._same_members: dict[tuple[frozenset[str], frozenset[str]], bool] = {}

    def of(self, task: TaskState, spec: TaskSpec, comparable: TaskSpec) -> Reason | None:
        uid, old = spec.uid, task.spec
        if uid in self._wishes.rerun:
            return Reason("forced", "`--rerun` names it")
        # First, since a template's text is part of the staging too.
        what = self._files.changed_inputs.get(uid)
        if not what and old != comparable:
            what = work.what_differs(old, comparable)
        if what:
            return Reason("changed", f"{what} changed")
        if task.cause == LEFT_OUT and not task.cut_off:
            return NOT_STARTED
        if task.state in FINAL and task.state != DONE and not task.cut_off:
            return Reason("failed", _how_it_ended(task))
        if file := self._files.missing_outputs.get(uid):
            return Reason("missing_output", f"{file} is gone")
        if task.outdated:
            return Reason("upstream", "a task that it comes after has run again")
        return None if old.after == spec.after or self._has_same_upstream(old, spec) else _OTHER_UPSTREAM

    def _has_same_upstream(self, old: TaskSpec, new: TaskSpec) -> bool:
        before, now = (frozenset(each.group for each in spec.after) for spec in (old, new))
        if (before, now) not in self._same_members:
            members = [
                {uid for name in names for uid in members_of(name, self._groups)} for names in (before, now)
            ]
            self._same_members[before, now] = members[0] == members[1]
        return self._same_members[before, now]


class _Comparison:
    def __init__(
        self,
        state: SessionState,
        matched: Matched,
        wishes: Wishes,
        files: FileChanges,
        script: ScriptState | None,
    ) -> None:
        self._state, self._matched, self._wishes = state, matched, wishes
        self._unsettled = script.unsettled if script else {}
        self._dormant = {each.uid for each in (*script.earlier, *script.later)} if script else set()
        stored = list(state.pipeline_specs())
        self._stored = [pipeline for pipeline in stored if not pipeline.submitted]
        self._pipelines = [*matched.workflow.pipelines, *(each for each in stored if each.submitted)]
        self._groups: Groups = state.groups | matched.workflow.groups
        self._places = TaskPlaces(self._pipelines)
        self._parts = self._places.stages
        services = (stage for each in self._pipelines if each.services for stage in each.stages)
        self._paths = _Paths(self._places, {uid for stage in services for uid in copies.uids_in(stage)})
        doubtful = {*wishes.rerun, *files.changed_inputs, *files.missing_outputs, *self._moved_back}
        self._due = [uid for uid in self._parts if uid not in matched.settled or uid in doubtful]
        """The tasks that may have to run, in order."""
        self._specs = {
            uid: self._places[uid]
            for uid in self._due
            if uid not in matched.new and (uid not in matched.unstarted or uid in doubtful)
        }
        """Those of them that have to be compared one by one."""
        self._kept = {uid for uid in wishes.keep - wishes.rerun if _has_work_to_keep(state.tasks.get(uid))}
        self._own_reasons = OwnReasons(self._groups, wishes, files)

    def difference(self) -> Difference:
        state = self._state
        stale, unfinished = self._find_stale()
        passed_over, after_a_run = self._pass_over(stale, unfinished)
        # What is done stays so until it is wanted, and its old spec shows the change again then.
        untouched = {uid for uid in passed_over if uid in state.tasks and state.tasks[uid].state == DONE}
        reruns: dict[str, list[str]] = {}
        for uid, reason in stale.items():
            if uid not in self._matched.new and uid in state.tasks and uid not in untouched:
                reruns.setdefault(reason.message, []).append(uid)
        due = unfinished | stale
        reasons = {uid: due[uid] for uid in self._in_order(due.keys() - passed_over)}
        pipelines = self._matched.workflow.pipelines
        differing = list(self._differing_specs(stale, untouched))
        as_written = {spec.uid for spec in differing if spec is self._specs[spec.uid]}
        sweeps = list(self._sweeps_of(as_written.union(self._matched.new)))
        swept = {uid for sweep in sweeps for uid in copies.uids_of(sweep)}
        single = {uid: self._places[uid] for uid in self._matched.new - swept}
        single.update((spec.uid, spec) for spec in differing if spec.uid not in swept)
        revision = WorkflowRevised(
            0,
            state.revisions + 1,
            _outline(pipelines),
            _members(pipelines),
            tasks=tuple(map(single.__getitem__, self._in_order(single.keys()))),
            sweeps=tuple(sweeps),
            reruns={message: tuple(uids) for message, uids in reruns.items()},
            kept=tuple(uid for uid in self._kept if state.tasks[uid].outdated),
            left_out=self._in_order(passed_over - untouched),
            called_back=tuple(self._called_back(due.keys() - untouched)),
            uids_used=self._matched.uids_used,
            returning=self._returning(),
        )
        groups = {
            name: uids for name, uids in self._matched.workflow.groups.items() if name not in state.groups
        }
        removed = [state.tasks[uid] for uid in state.uids() if uid not in self._parts]
        gone = [*removed, *(state.tasks[uid] for uids in reruns.values() for uid in uids)]
        is_same = revision.pipelines == _outline(self._stored) and _has_same_members(pipelines, self._stored)
        outdated = self._in_order({uid for uid in untouched if uid in after_a_run or uid in self._moved_back})
        revives = any(self._progress(uid).cut_off for uid in unfinished.keys() - passed_over)
        return Difference(
            self._pipelines,
            reasons,
            removed,
            [task for task in gone if task.state == RUNNING],
            self._kept,
            passed_over,
            revision,
            [GroupsDefined(0, groups)] if groups else [],
            [TasksOutdated(0, outdated)] if outdated else [],
            is_same and not (single or sweeps or reruns or revision.kept or outdated or revives),
            self._paths,
        )

    def _progress(self, uid: str) -> TaskState:
        """Returns a stored task, or the rest that stands for it."""
        return self._matched.unstarted.get(uid) or self._state.tasks[uid]

    def _in_order(self, uids: Set[str]) -> tuple[str, ...]:
        return tuple(filter(uids.__contains__, self._parts)) if uids else ()

    def _find_stale(self) -> tuple[dict[str, Reason], dict[str, Reason]]:
        """Returns the tasks that are new or start over, and those that only have to go on."""
        stale, unfinished = {}, {}
        for uid in self._due:
            pipeline = self._parts[uid][0]
            if pipeline.services or pipeline.uid in self._dormant:  # Services start with every job.
                continue
            if (spec := self._specs.get(uid)) is None and uid in self._matched.unstarted:
                unfinished[uid] = NOT_STARTED
            elif spec is None or (task := self._state.tasks.get(uid)) is None:
                stale[uid] = _NEW
            elif uid not in self._kept and (reason := self._own_reason(task, spec)):
                stale[uid] = reason
            elif task.state not in (DONE, RUNNING):
                unfinished[uid] = NOT_FINISHED if task.attempts else NOT_STARTED
        if stale:
            reasons: dict[str, Reason] = {}
            for uid, root in self._graph.downstream(stale, unless=self._kept).items():
                is_compared = uid in self._parts and self._parts[uid][0].uid not in self._dormant
                if is_compared and (stale.get(uid) in (None, _OTHER_UPSTREAM)):
                    if root not in reasons:
                        path = short_path_of(*self._parts[root], self._places[root])
                        reasons[root] = Reason("upstream", f"it comes after {path}, which runs")
                    stale[uid] = reasons[root]
        return stale, unfinished

    def _own_reason(self, task: TaskState, spec: TaskSpec) -> Reason | None:
        comparable = self._matched.comparable.get(spec.uid, spec)
        # Before the callback has changed it, a task may well differ from what ran.
        reason = self._unsettled.get(spec.uid) or self._own_reasons.of(task, spec, comparable)
        return reason or (_OTHER_UPSTREAM if spec.uid in self._moved_back else None)

    @cached_property
    def _moved_back(self) -> set[str]:
        """Returns the tasks whose stage now comes after one that it used to come before."""
        before = {stage.uid: position for each in self._stored for position, stage in enumerate(each.stages)}
        found: set[str] = set()
        for pipeline in self._matched.workflow.pipelines:
            furthest = 0
            for stage in pipeline.stages:
                if (position := before.get(stage.uid, furthest)) < furthest:
                    found.update(copies.uids_in(stage))
                furthest = max(furthest, position)
        return found

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self._pipelines, self._groups)

    def _pass_over(
        self, stale: Mapping[str, Reason], unfinished: Mapping[str, Reason]
    ) -> tuple[set[str], Mapping[str, str]]:
        """Returns the tasks that `--only` keeps from running, and all that come after one that does run."""
        if not self._wishes.only:
            return set(), {}
        graph, named = self._graph, self._wishes.only | self._wishes.rerun
        wanted = named | graph.upstream(named, unless=self._kept).keys()
        # What a live job has still to do was asked for before.
        due = stale.keys() | {uid for uid in unfinished if self._progress(uid).ended is not None}
        return due - wanted, graph.downstream((uid for uid in stale if uid in wanted), unless=self._kept)

    def _differing_specs(self, stale: Mapping[str, Reason], untouched: Set[str]) -> Iterator[TaskSpec]:
        for uid, spec in self._specs.items():
            if (task := self._state.tasks.get(uid)) is None:
                yield spec
            elif uid not in untouched:
                new = spec if uid in stale else _carried_over(task, spec, is_kept=uid in self._kept)
                if new != task.spec:
                    yield new

    def _sweeps_of(self, uids: Set[str]) -> Iterator[Sweep]:
        """Yields those of these tasks that are neighbours in a sweep, as parts of that."""
        stages = (stage for each in self._matched.workflow.pipelines for stage in each.stages) if uids else ()
        for stage in stages:
            for sweep in stage.tasks.sweeps if isinstance(stage.tasks, SweptTasks) else ():
                yield from (part for part in copies.only(sweep, uids) if part.axes)

    def _returning(self) -> dict[str, tuple[int, int]]:
        """Returns the counts that tell a task from an earlier one of its uid, in the logs of nodes and staging."""
        earlier = {each.task.spec.uid: each.task for each in self._state.replaced}
        return {
            uid: (task.revision + 1, task.fresh_starts + 1)
            for uid, task in earlier.items()
            if uid in self._parts and not (self._state.state_of_copy(uid) or uid in self._state.tasks)
        }

    def _called_back(self, due: Set[str]) -> Iterator[str]:
        """Yields the stages whose callbacks have returned, and have no new results to see."""
        stages = (stage for pipeline in self._state.pipelines.values() for stage in pipeline.stages)
        returned = {stage.spec.uid for stage in stages if stage.called_back}
        for stage in (stage for pipeline in self._pipelines for stage in pipeline.stages):
            if stage.uid in returned and due.isdisjoint(copies.uids_in(stage)):
                yield stage.uid


def _how_it_ended(task: TaskState) -> str:
    if task.state == FAILED:
        return "it failed"
    return "it was skipped" if task.cause and task.cause.kind == "skipped" else "it was canceled"


def _carried_over(task: TaskState, spec: TaskSpec, is_kept: bool) -> TaskSpec:
    """Returns the new spec of a task that does not start over, with what its run has added to the old one."""
    old = task.spec
    if spec.files != old.files and (task.attempts or task.staged) and not is_kept:
        spec = replace(spec, files=old.files)  # They say what it has read.
    if task.state == DONE and old.call and spec.call and _digests(old.call) == _digests(spec.call):
        spec = replace(spec, call=old.call)  # Its pickles can differ in each process.
    if old.written_shape == spec.shape:
        spec = replace(spec, shape=old.shape, written_shape=old.written_shape)
    return spec


def _digests(call: PythonCall) -> tuple[str, str]:
    return call.code, call.given


def _has_work_to_keep(task: TaskState | None) -> bool:
    return task is not None and (task.state in (DONE, RUNNING) or (task.cut_off and task.attempts > 0))


def _outline(pipelines: list[PipelineSpec]) -> tuple[PipelineSpec, ...]:
    return tuple(
        replace(pipeline, stages=tuple(replace(stage, tasks=()) for stage in pipeline.stages))
        for pipeline in pipelines
    )


def _members(pipelines: list[PipelineSpec]) -> dict[str, tuple[str | tuple[str, int], ...]]:
    return {stage.uid: _runs(stage) for pipeline in pipelines for stage in pipeline.stages}


def _runs(stage: StageSpec) -> tuple[str | tuple[str, int], ...]:
    if isinstance(stage.tasks, SweptTasks):
        return tuple(
            (each.model.uid, each.size) if each.axes else each.model.uid for each in stage.tasks.sweeps
        )
    return tuple(task.uid for task in stage.tasks)


def _has_same_members(new: list[PipelineSpec], old: list[PipelineSpec]) -> bool:
    """Returns whether two workflows with the same stages have the same uids in each."""
    stages = ([stage for pipeline in each for stage in pipeline.stages] for each in (new, old))
    return all(
        _runs(now) == _runs(before) or copies.uids_in(now) == copies.uids_in(before)
        for now, before in zip(*stages, strict=True)
    )
