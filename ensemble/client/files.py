"""Does the client's part of staging: it checks that uploads exist, and copies `shared_data`."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from posixpath import normpath
from typing import TYPE_CHECKING

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.model.task import PipelineSpec, Sweep, TaskSpec, Transfer
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.text import count
from ensemble.workflow import staging
from ensemble.workflow.compile import Workflow
from ensemble.workflow.missing import no_such_file
from ensemble.workflow.references import path_of
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK, names_in

if TYPE_CHECKING:
    from ensemble.client.job.request import RunRequest


def parse(key: str, entries: Iterable[str]) -> tuple[Transfer, ...]:
    try:
        return tuple(staging.parse(key, entry) for entry in entries)
    except ValueError as error:
        raise Refused(f"{key}: {error}") from None


def check(workflow: Workflow, origin: Path) -> list[str]:
    """Refuses a missing file that nothing could make. Warns if there are some that something might."""
    _check_shared(parse("shared_data", workflow.shared_data), origin)
    adaptive = any(stage.callback for pipeline in workflow.pipelines for stage in pipeline.stages)
    exists: dict[str, bool] = {}
    doubtful = []
    for pipeline, position, task, name in _uploads(workflow):
        if name not in exists:
            exists[name] = os.path.exists(origin / name)
        if exists[name] or (adaptive and (position or pipeline.uid in workflow.suspended)):
            continue
        path = Path(os.path.normpath(origin / name))
        makers = [task for stage in pipeline.stages[:position] for task in stage.tasks]
        if any(_delivers(maker, path, origin) for maker in makers):
            continue
        others = (
            t for p in workflow.pipelines if position and p is not pipeline for s in p.stages for t in s.tasks
        )
        if any(_may_write(maker, path) for group in (makers, others) for maker in group):
            doubtful.append(path)
            exists[name] = True  # Asked once: the search can be over all tasks.
            continue
        place = workflow.place(task.uid) + path_of(pipeline, pipeline.stages[position], task)
        remedy = " If an earlier task writes it, use copy_input_data with the full path." if position else ""
        raise Refused(f"{place}: upload_input_data: {no_such_file(path)}{remedy}")
    warnings = _check_workdirs(workflow) + _check_declared(workflow, origin)
    if doubtful:
        warnings.append(
            f"{count(len(doubtful), 'upload')} not there yet, such as {doubtful[0]}; a task has to write it first."
        )
    return warnings


def _check_declared(workflow: Workflow, origin: Path) -> list[str]:
    """Refuses a missing entry of `depends_on_files`. If the task comes after others, which may make it, only warns."""
    missing: dict[str, str] = {}
    for pipeline in workflow.pipelines:
        for position, stage in enumerate(pipeline.stages):
            for task in walks.differing(stage, _declared):
                for file in task.files:
                    if file.role == "depends_on_files" and not file.digest:
                        path = normpath(origin / file.path)
                        place = (
                            f"{workflow.place(task.uid)}{path_of(pipeline, stage, task)}: depends_on_files"
                        )
                        if not (position or task.after or os.path.exists(path)):
                            raise Refused(f"{place}: {no_such_file(path)}")
                        missing.setdefault(path, place)
    if missing:
        stages = (stage for pipeline in workflow.pipelines for stage in pipeline.stages)
        for task in (task for stage in stages for task in walks.differing(stage, _created)):
            for name in task.creates:
                missing.pop(normpath(os.path.join(task.workdir, name)), None)
    absent = (
        f"{place}: {path} is not there yet; a task has to write it."
        for path, place in missing.items()
        if not os.path.exists(path)
    )
    return list(islice(absent, 1))


def _declared(sweep: Sweep) -> object:
    return [file for file in sweep.model.files if file.role == "depends_on_files"]


def _created(sweep: Sweep) -> object:
    return sweep.model.creates and (sweep.model.workdir, sweep.model.creates)


def _uploaded(sweep: Sweep) -> object:
    return [each.source for each in sweep.model.inputs if each.source.base == "origin"]


def _workdir_if_there(sweep: Sweep) -> str:
    """Returns a sweep's `workdir`, unless the nearest path above it that exists is the same for all copies."""
    workdir = sweep.model.workdir
    if os.path.isabs(workdir) and MARK.search(workdir):
        return workdir if walks.marks_of(sweep).may_exist(workdir, names_in) else ""
    return workdir if MARK.match(workdir) else ""


def _check_workdirs(workflow: Workflow) -> list[str]:
    """Refuses a `workdir` that a file is in the way of. Warns of one that only a compute node might be able to make."""
    seen: set[str] = set()
    warnings: list[str] = []
    for pipeline in workflow.pipelines:
        for stage in pipeline.stages:
            for task in walks.differing(stage, _workdir_if_there):
                if not task.workdir or task.workdir in seen or not os.path.isabs(task.workdir):
                    continue
                seen.add(existing := task.workdir)
                while not os.path.lexists(existing):
                    existing = os.path.dirname(existing)
                if existing == task.workdir and os.path.isdir(existing):
                    continue
                place = f"{workflow.place(task.uid)}{path_of(pipeline, stage, task)}: workdir"
                if os.path.isfile(existing):
                    raise Refused(f"{place}: {existing} is a file. Name a directory.")
                if not (warnings or os.access(existing, os.W_OK)):
                    warnings.append(
                        f"{place}: there is no {task.workdir} here, and it cannot be made. The task will fail "
                        "unless its node has it."
                    )
    return warnings


def with_lists(config: Config, before: Config, request: "RunRequest") -> Config:
    """Returns `config` with the `shared_data` and `outputs` of a resuming request, or else with those of `before`."""
    shared_data = parse("shared_data", request.workflow.shared_data)
    _check_shared((each for each in shared_data if each not in before.shared_data), request.origin)
    outputs = parse("outputs", request.workflow.outputs)
    return msgspec.structs.replace(
        config,
        shared_data=shared_data or before.shared_data,
        outputs=outputs or before.outputs,
    )


def share(session: Session, config: Config, stop: threading.Event, known: Sequence[Transfer] = ()) -> None:
    """Copies `shared_data` into the session. The `known` entries are there already, but may have changed."""
    if not config.shared_data:
        return
    from ensemble.session import run_lists  # Most runs need not wait for the staging code to load.

    if problems := run_lists.share(session, config, stop, known):
        raise Refused(f"shared_data: {problems[0]}.")


def share_again(session: Session, config: Config) -> None:
    """Copies the entries of `shared_data` that are new to the session, and what the user has changed of the others."""
    share(session, config, threading.Event(), known=session.config().shared_data)


def _check_shared(entries: Iterable[Transfer], origin: Path) -> None:
    for each in entries:
        if each.source.base == "origin" and not os.path.exists(path := origin / each.source.path):
            raise Refused(f"shared_data: {no_such_file(path)}")


def _uploads(workflow: Workflow) -> Iterator[tuple[PipelineSpec, int, TaskSpec, str]]:
    for pipeline in workflow.pipelines:
        for position, stage in enumerate(pipeline.stages):
            for task in walks.differing(stage, _uploaded):
                for each in task.inputs:
                    if each.source.base == "origin":
                        yield pipeline, position, task, each.source.path


def _delivers(task: TaskSpec, path: Path, origin: Path) -> bool:
    """Returns whether the task's staging writes `path`, or a directory above it."""
    targets = (each.target for each in (*task.inputs, *task.outputs))
    return any(
        path.is_relative_to(os.path.normpath(origin / target.path))
        for target in targets
        if target.base == "origin" or os.path.isabs(target.path)
    )


def _may_write(task: TaskSpec, path: Path) -> bool:
    """Returns whether the task's commands or files mention `path`'s name or its directory."""
    text = msgspec.json.encode((task.recipe, task.sandbox, task.stdout, task.stderr, task.outputs)).decode()
    return path.name in text or any(
        f"{path.parent}{end}" in text for end in ('"', '/"', " ", "\\", ";", "'", "/$")
    )


def fetch_outputs(session: Session, outputs: Sequence[Transfer], state: SessionState) -> list[str]:
    """Copies those of a run's `outputs` that are there, and returns a warning for each of the others."""
    if not outputs:
        return []
    from ensemble.session import run_lists  # Most runs need not wait for the staging code to load.

    return run_lists.fetch_outputs(session, outputs, state)
