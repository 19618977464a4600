"""The answers of `ensemble inspect` and `ensemble list`."""

import os
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ensemble.batch import outcome
from ensemble.batch.base import Status
from ensemble.exceptions import Refused
from ensemble.journal.state import RUNNING, SessionState, TaskState
from ensemble.session.directory import Session
from ensemble.session.tail import last_lines
from ensemble.states import DONE
from ensemble.text import count, duration, printable, shorten
from ensemble.views import summary, words
from launch_methods.layout import Layout
from resource_configs.errors import suggest
from resource_configs.idlist import format_ids

_TASKS_LISTED = 40
_RANKS_LISTED = 48
_TASKS_DETAILED = 3


def select(state: SessionState, name: str) -> list[TaskState]:
    """By uid, by path, or by whole parts of the path: `solver`, `event-1`, `forward/solver`."""
    tasks = state.tasks.values()
    found = [task for task in tasks if name in (task.spec.uid, task.path)]
    if found := found or [task for task in tasks if f"/{name.strip('/')}/" in f"/{task.path}/"]:
        return found
    names = dict.fromkeys(task.path if "/" in name else task.spec.name or task.spec.uid for task in tasks)
    raise Refused(f"the session has no task '{name}'. {suggest(name, list(names)[:5000])}")


def as_json(session: Session, state: SessionState, tasks: Sequence[TaskState]) -> dict[str, Any]:
    shared = str(session.shared)
    return {
        "session": session.name,
        "directory": str(session.directory),
        "state": state.state,
        "cause": msgspec.to_builtins(state.cause),
        "warnings": state.notices,
        "failed_pipelines": [
            {"path": pipeline.name, "uid": uid, "message": pipeline.cause.message}
            for uid, pipeline in state.pipelines.items()
            if pipeline.cause
        ],
        "tasks": [
            {
                "path": task.path,
                "uid": task.spec.uid,
                "state": task.state,
                "exit_code": task.exit_code,
                "attempts": task.attempts,
                "cause": msgspec.to_builtins(task.cause),
                "sandbox": task.sandbox(shared),
                "stdout": task.stdout(shared),
                "stderr": task.stderr(shared),
                "started": task.started,
                "ended": task.ended,
                "unpinned": task.unpinned,
                "ranks": ranks_as_json(task.layout),
            }
            for task in tasks
        ],
    }


def ranks_as_json(layout: Layout | None) -> list[dict[str, Any]]:
    ranks = layout.ranks() if layout else ()
    return [{"rank": rank, "node": node, "cpus": slot.cpus, "gpus": slot.gpus} for rank, node, slot in ranks]


def overview(session: Session, state: SessionState, status: Status | None) -> str:
    config, job = session.config(), session.last_epoch().job()
    place = [config.resource, *([count(len(state.nodes), "node")] if state.nodes else [])]
    place += ["rehearsed here"] if config.rehearsal else []
    place += [words.job(job)] if job and job.system != "local" else []
    rows = [
        ("Session", session.name),
        ("Directory", str(session.directory)),
        ("Resource", ", ".join(place)),
        ("State", f"{state.state}: {words.counts(state)}"),
        *([("Queue", words.queue(status))] if status and status.phase == "queued" else []),
        *([("Started", _when(state.started, state.ended))] if state.started else []),
        *([("Cause", words.cause(state.cause))] if state.cause else []),
        *(("Warning", notice) for notice in state.notices[:20]),
    ]
    failures = summary.failures(session, state)
    lines = [*table(rows), "", *_task_table(list(state.tasks.values()), 12 if failures else _TASKS_LISTED)]
    if failures:
        lines += ["", *failures]
    hint = summary.next_command(session, state)
    return printable("\n".join([*lines, "", hint if state.counts["FAILED"] else f"{hint} TASK"]))


def details(session: Session, state: SessionState, tasks: Sequence[TaskState]) -> str:
    if len(tasks) > _TASKS_DETAILED:
        return printable("\n".join([*_task_table(tasks), "", "Name one of these for its details."]))
    pinned = session.config().launch.pin
    return printable("\n\n".join("\n".join(_task(session, task, pinned)) for task in tasks))


def listing(sessions: Sequence[Session]) -> list[dict[str, Any]]:
    rows = []
    for session in sessions:
        row: dict[str, Any] = {"session": session.name, "directory": str(session.directory)}
        try:
            config, state = session.config(), outcome.load(session)[0]
        except Refused as error:
            row |= {"state": "UNREADABLE", "resource": None, "created": None, "summary": str(error)}
        else:
            row |= {"state": state.state, "resource": config.resource, "created": config.created}
            row["summary"] = words.counts(state)
        rows.append(row)
    return rows


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]


def _task_table(tasks: Sequence[TaskState], most: int = _TASKS_LISTED) -> list[str]:
    shown = tasks
    if len(tasks) > _TASKS_LISTED:
        shown = sorted(tasks, key=lambda task: {"FAILED": 0, RUNNING: 1, DONE: 3}.get(task.state, 2))[:most]
    rows = [("TASK", "STATE", "EXIT", "TIME", "WHERE")]
    for task in shown:
        took = duration((task.ended or time.time()) - task.started) if task.started else ""
        code = "" if task.exit_code is None else str(task.exit_code)
        rows.append(
            (shorten(task.path, 70), task.state, code, took, _where(task.layout) if task.layout else "")
        )
    more = len(tasks) - len(shown)
    return table(rows) + (
        [f"... and {more:,} more. Name a pipeline or a stage, or use --json."] if more else []
    )


def _where(layout: Layout) -> str:
    nodes = [node for node, _ in layout.nodes()]
    if layout.size > 1:
        return f"{layout.size:,} ranks on {', '.join(nodes) if len(nodes) < 4 else count(len(nodes), 'node')}"
    slot = layout.runs[0].slots[0]
    return f"{nodes[0]}, CPU {format_ids(slot.cpus)}" + (
        f", GPU {format_ids(slot.gpus)}" if slot.gpus else ""
    )


def _task(session: Session, task: TaskState, pinned: bool) -> list[str]:
    shared = str(session.shared)
    rows = [
        ("Task", f"{task.path} ({task.spec.uid})"),
        ("State", task.state + ("" if task.exit_code is None else f", exit code {task.exit_code}")),
        *([("Cause", words.cause(task.cause))] if task.cause else []),
    ]
    rows += [(f"Attempt {each.attempt}", words.cause(each.cause)) for each in task.setbacks[-10:]]
    if not (task.started and task.layout):
        return table(rows)
    scripts = (f"{task.sandbox(shared)}/{task.spec.uid}.{kind}.sh" for kind in ("launch", "rank"))
    rows += [("Started", _when(task.started, task.ended)), ("Sandbox", task.sandbox(shared))]
    rows += [("Script", os.path.basename(script)) for script in scripts if os.path.exists(script)][:1]
    rows += [("Pinned", "no; the CPUs below are only the plan")] if task.unpinned or not pinned else []
    lines = [*table(rows), "", *rank_table(task.layout)]
    for path in dict.fromkeys([task.stdout(shared), task.stderr(shared)]):
        if tail := last_lines(path, 15):
            lines += [
                "",
                f"The end of {words.short_path(path)}:",
                *(f"  | {shorten(line, 300)}" for line in tail),
            ]
    return lines


def rank_table(layout: Layout) -> list[str]:
    rows = [("RANK", "NODE", "CPUS", "GPUS")]
    for (rank, node, slot), _ in zip(layout.ranks(), range(_RANKS_LISTED), strict=False):
        rows.append((str(rank), node, format_ids(slot.cpus), format_ids(slot.gpus) or "-"))
    more = layout.size - _RANKS_LISTED
    return table(rows) + ([f"... and {count(more, 'more rank')}; --json has all."] if more > 0 else [])


def _when(started: float, ended: float | None) -> str:
    took = f"ran for {duration(ended - started)}" if ended else f"{duration(time.time() - started)} ago"
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(started))}, {took}"
