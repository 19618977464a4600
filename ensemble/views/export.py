"""Exports a session for other programs, as JSON or CSV. Both come in pieces, since a million tasks make 500 MB."""

import csv
import io
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ensemble.journal.jobs import Job
from ensemble.journal.task_state import Replaced, TaskState
from ensemble.model.numbers import number_or_text
from ensemble.session import output
from ensemble.session.directory import Session
from ensemble.views import job_phrases, phrases, provenance, replaced
from ensemble.views.advice import advise, sentence
from ensemble.views.command import command
from ensemble.views.node_hours import NodeHours
from ensemble.views.observer import Observer
from ensemble.views.spreadsheet import text_cell
from ensemble.views.task_files import TaskFiles
from ensemble.views.waiting import Waits
from launch_methods.layout import Layout

_TASKS_A_PIECE = 500
_COLUMNS = (
    "path", "uid", "state", "exit_code", "attempts", "cause", "message", "started", "ended", "seconds",
    "ranks", "nodes", "first_node", "cpu_seconds", "peak_mb", "sandbox",
)  # fmt: skip


def as_json(
    observer: Observer,
    tasks: Sequence[TaskState],
    earlier: Sequence[Replaced] = (),
    is_whole: bool = False,
) -> Iterator[bytes]:
    """Yields the JSON of these tasks. If it `is_whole`, it also has what only a replay of the journal can give."""
    session, state, census = observer.session, observer.state, observer.census()
    chosen = () if len(tasks) == len(state.tasks) else tasks
    files = TaskFiles(observer)
    head: dict[str, object] = {
        "session": session.name,
        "directory": str(session.directory),
        "state": state.state,
        "cause": phrases.cause_as_json(state.cause),
        "warnings": phrases.warnings(state),
        "jobs": [job_phrases.as_json(job) for job in job_phrases.listed(state)],
        "failed_pipelines": [
            {"path": pipeline.name, "uid": pipeline.spec.uid, "message": pipeline.cause.full_message}
            for pipeline in map(census.pipeline, census.numbers_where(lambda each: each.cause))
            if pipeline.cause
        ],
        "replaced": [
            _task(session, each.task, state.jobs, files)
            | replaced.places(observer, each)._asdict()
            | {"replaced": each.time, "reason": each.reason}
            for each in earlier
        ],
        "advice": [
            {"kind": advice.kind, "tasks": advice.tasks, "message": sentence(advice)}
            for advice in (advise(census, observer.config, chosen) if tasks else ())
        ],
    }
    if is_whole:
        head["node_hours"] = NodeHours(state, observer.config, time.time()).as_json()
        head["provenance"] = provenance.as_json(observer)
    yield msgspec.json.encode(head).removesuffix(b"}") + b',"tasks":['
    piece: list[dict[str, Any]] = []
    ranks, waits = 0, Waits(census, observer.config, time.time())
    for number, task in enumerate(tasks, 1):
        piece.append(_task(session, task, state.jobs, files))
        piece[-1]["waits"] = (reason := waits.reason(task)) and reason._asdict()
        ranks += len(piece[-1]["ranks"]) or 1
        if ranks >= _TASKS_A_PIECE or number == len(tasks):
            separator = b"," if number < len(tasks) else b""
            yield msgspec.json.encode(piece)[1:-1] + separator
            piece, ranks = [], 0
    yield b"]}\n"


def ranks_as_json(layout: Layout | None) -> list[dict[str, Any]]:
    ranks = layout.ranks() if layout else ()
    return [{"rank": rank, "node": node, "cpus": slot.cpus, "gpus": slot.gpus} for rank, node, slot in ranks]


def _task(session: Session, task: TaskState, jobs: Sequence[Job], files: TaskFiles) -> dict[str, Any]:
    sandbox, stdout, stderr = output.places(session, task)
    inputs = files.inputs(task)
    return {
        "path": task.path,
        "uid": task.spec.uid,
        "command": command(task.spec_as_run),
        "state": task.state,
        "exit_code": task.exit_code,
        "attempts": task.attempts,
        "job": jobs[task.job - 1].id if task.job else None,
        "cause": phrases.cause_as_json(task.cause),
        "values": {name: number_or_text(text) for name, text in task.table_values},
        "metadata": msgspec.Raw(task.spec.metadata or "{}"),
        "results": task.result_values,
        "result_notes": task.result_notes,
        "inputs": inputs,
        "executables": files.executables(task, inputs),
        "sandbox": sandbox,
        "stdout": stdout,
        "stderr": stderr,
        "started": task.started,
        "ended": task.ended,
        "unpinned": task.end.unpinned,
        "usage": task.usage and {"cpu_seconds": task.usage.cpu_seconds, "peak_mb": task.usage.peak_mb},
        "ranks": ranks_as_json(task.layout),
    }


def as_csv(session: Session, tasks: Sequence[TaskState]) -> Iterator[bytes]:
    piece = io.StringIO()
    writer = csv.writer(piece, lineterminator="\n")
    writer.writerow(_COLUMNS)
    shared = str(session.shared)
    for start in range(0, len(tasks) or 1, _TASKS_A_PIECE):
        writer.writerows(_row(shared, task) for task in tasks[start : start + _TASKS_A_PIECE])
        yield piece.getvalue().encode(errors="backslashreplace")
        piece.seek(0)
        piece.truncate()


def _row(shared: str, task: TaskState) -> tuple[object, ...]:
    cause, usage = task.cause, task.usage
    runs = task.layout.runs if task.layout else ()
    seconds = task.run_seconds
    return (
        text_cell(task.path),
        text_cell(task.spec.uid),
        task.state,
        task.exit_code,
        task.attempts,
        cause and cause.kind,
        cause and text_cell(cause.full_message),
        task.started and f"{task.started:.3f}",
        task.ended and f"{task.ended:.3f}",
        None if seconds is None else f"{seconds:.3f}",
        task.spec_as_run.shape.ranks,
        sum(len(run.nodes) for run in runs) or None,
        text_cell(runs[0].nodes[0]) if runs else None,
        usage and f"{usage.cpu_seconds:.3f}",
        usage and f"{usage.peak_mb:.1f}",
        text_cell(task.sandbox(shared)),
    )
