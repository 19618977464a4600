"""Compares a workflow with its session and with the files on disk. It changes neither."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ensemble import paths
from ensemble.client.incremental import doubts, finding, moving, outputs
from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.written import WrittenWorkflow
from ensemble.client.inputs.changes import InputChanges
from ensemble.client.job.request import RunRequest
from ensemble.client.results_again import results_again
from ensemble.collector import long_lived
from ensemble.exceptions import Refused
from ensemble.journal.pools import Pools
from ensemble.journal.records import PipelineAdded, PoolsDefined, Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model import copies
from ensemble.model.states import DONE
from ensemble.model.task import StageSpec, SweptTasks, TaskSpec
from ensemble.session.directory import Session
from ensemble.session.messages import Revise
from ensemble.views import selection
from ensemble.workflow import matching, work
from ensemble.workflow.diff import Difference, FileChanges, Wishes, diff


@dataclass
class Edit:
    """Holds a request whose tasks have their session's uids, and what it means for that session."""

    request: RunRequest
    difference: Difference
    warnings: list[str]
    state: SessionState
    """What it was compared with: the session's, or a copy that has followed a move of the workflow's folder."""
    pools: Pools | None = None
    """Those that a session which is running gets with it, in place of its own."""

    @property
    def changes_nothing(self) -> bool:
        return self.difference.changes_nothing and self.pools is None

    def message(self, *further: Record) -> Revise:
        difference = self.difference
        submissions = sum(pipeline.submitted for pipeline in difference.pipelines)
        before = (*([PoolsDefined(0, self.pools)] if self.pools else []), *difference.before)
        return Revise(difference.revision, before, (*difference.after, *further), submissions)

    def to_run(self, also: Set[str] = frozenset()) -> RunRequest:
        """Returns the request with only the tasks that will start, and `also` these.

        It serves to size, check and plan a job.
        """
        uids, pipelines = self.difference.reasons.keys() | also, []
        for pipeline in self.difference.pipelines:
            stages = []
            for stage in pipeline.stages:
                if own := _tasks_to_run(stage, None if pipeline.services else uids):
                    stages.append(structs.replace(stage, tasks=own))
            if stages:
                pipelines.append(structs.replace(pipeline, stages=tuple(stages)))
        return replace(self.request, workflow=replace(self.request.workflow, pipelines=pipelines))


def _tasks_to_run(stage: StageSpec, uids: Set[str] | None) -> tuple[TaskSpec, ...] | SweptTasks:
    """Returns those of a stage's tasks that have these uids, or with None all.

    They have no `at_least`, since the tasks that are done would be missing from the count.
    """
    if not isinstance(stage.tasks, SweptTasks):
        return tuple(structs.replace(t, at_least=None) for t in stage.tasks if uids is None or t.uid in uids)
    sweeps = (structs.replace(s, model=structs.replace(s.model, at_least=None)) for s in stage.tasks.sweeps)
    return SweptTasks(tuple(sweeps if uids is None else (p for s in sweeps for p in copies.only(s, uids))))


@long_lived()
def compare(session: Session | None, state: SessionState, written: WrittenWorkflow, choices: Choices) -> Edit:
    """Returns the edit that leads from a session's state to the workflow. Without a session, all is new."""
    state, moved = after_a_move(session, state, written.request)
    matched = matching.match(state, written.request.workflow, written.used, written.compile_with)
    wishes = _wishes(matched, state, choices)
    files, inputs = FileChanges(), InputChanges(written.request.origin)
    if session:
        specs = {uid: matched.comparable[uid] for uid in matched.comparable if not matched.needs_no_look(uid)}
        pairs = ((state.tasks[uid], spec) for uid, spec in specs.items() if spec.files and uid in state.tasks)
        changed = {spec.uid: name for task, spec in pairs if (name := inputs.changed_file(task, spec))}
        files = FileChanges(changed, outputs.missing(state, specs, matched.settled, str(session.shared)))
    difference = diff(state, matched, wishes, files)
    return edit_of(state, written.request, matched, difference, inputs, moved)


def after_a_move(
    session: Session | None, state: SessionState, request: RunRequest
) -> tuple[SessionState, tuple[TaskSpec, ...]]:
    """Returns the state to compare with, and its specs that differ because the workflow's folder has moved."""
    if session:
        earlier, origin = state.origin or paths.normal(session.config().origin), paths.normal(request.origin)
        if earlier != origin and finding.is_from(session, Path(earlier), request.origin):
            return moving.as_moved(state, earlier, origin, request.workflow.pipelines)
    return state, ()


def edit_of(
    state: SessionState,
    request: RunRequest,
    matched: matching.Matched,
    difference: Difference,
    inputs: InputChanges,
    moved: tuple[TaskSpec, ...],
) -> Edit:
    """Checks a difference, and returns it with its warnings."""
    difference.revision = structs.replace(
        difference.revision, origin=paths.normal(request.origin), moved=moved
    )
    difference.changes_nothing &= not moved
    _check_kept(state, matched, difference)
    return Edit(
        replace(request, workflow=matched.workflow),
        difference,
        [
            *inputs.warnings(_history(state)),
            *doubts.warnings(state, difference),
        ],
        state,
    )


def _history(state: SessionState) -> Iterator[TaskState]:
    yield from state.tasks.values()
    yield from (each.task for each in state.replaced)


def _check_kept(state: SessionState, matched: matching.Matched, difference: Difference) -> None:
    for uid in (uid for uid in difference.kept if uid in matched.comparable):
        task = state.tasks[uid]
        if work.place_of_files(task.spec) != work.place_of_files(matched.comparable[uid]):
            raise Refused(
                f"{matched.workflow.place(uid)}{task.path}: it cannot be kept, since its files would be looked for in "
                "another place. Take back the change of its `sandbox`, `workdir`, `stdout` or `stderr`, or let it run."
            )


def results_taken_again(session: Session, edit: Edit) -> list[Record]:
    """Returns the records for the tasks that stay done, and whose `results` have been edited."""
    difference, state = edit.difference, edit.state
    removed = set(difference.removed)
    # A copy that is still packed has the same rules as before, and their results.
    staying = [t for t in state.in_memory() if t.spec.uid not in difference.reasons and t not in removed]
    done = {task.spec.uid for task in staying if task.state == DONE}
    specs = {spec.uid: spec for spec in difference.revision.given_tasks(among=done)}
    return results_again(session, ((task, specs.get(task.spec.uid, task.spec)) for task in staying))


def _wishes(matched: matching.Matched, state: SessionState, choices: Choices) -> Wishes:
    if not choices.names_tasks:
        return Wishes()
    submitted = (pipeline for pipeline in state.pipeline_specs() if pipeline.submitted)
    whole = SessionState(PipelineAdded(0, each) for each in (*matched.workflow.pipelines, *submitted))

    return Wishes(
        *(selected(whole, option, getattr(choices, option)) for option in ("rerun", "keep", "only"))
    )


def selected(state: SessionState, option: str, names: Iterable[str]) -> set[str]:
    """Returns the uids of the tasks that an option names, and refuses a name that selects none."""
    try:
        return {task.spec.uid for name in names for task in selection.select(state, name, "workflow")}
    except Refused as error:
        raise Refused(f"--{option}: {error}") from None
