"""Renders the answers of `ensemble inspect` and `ensemble list`."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from typing import Any

from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import Replaced, TaskState
from ensemble.model.attempt import Attempt
from ensemble.model.states import DONE, FAILED, RUNNING
from ensemble.session import output
from ensemble.session.directory import Session
from ensemble.text import count, duration, printable, shorten
from ensemble.views import advice, job_phrases, phrases, picture, pool_phrases, provenance, replaced, summary
from ensemble.views.command import command
from ensemble.views.heading import heading
from ensemble.views.job_nodes import JobNodes, config_of
from ensemble.views.node_hours import NodeHours
from ensemble.views.observer import Observer, briefly
from ensemble.views.phrases import table
from ensemble.views.planned import TaskOnNode
from ensemble.views.task_files import TaskFiles
from ensemble.views.waiting import Waits
from launch_methods.layout import Layout
from resource_configs.idlist import format_ids

_TASKS_LISTED = 40
_JOBS_LISTED = 10
_ATTEMPTS_LISTED = 10
_RANKS_LISTED = 48
_TASKS_DETAILED = 3
_NODES_DRAWN = 2
_ADVICE_SHOWN = 5
_URGENCY = {FAILED: 0, RUNNING: 1, DONE: 3}


def overview(observer: Observer, earlier: Sequence[Replaced] = ()) -> str:
    session, state = observer.session, observer.state
    rows = heading(observer)
    rows.insert(1, ("Directory", str(session.directory)))
    if state.started and state.job:
        ended = state.ended if state.pools else state.job.ended or state.ended
        rows.append(("Started", _when(state.started, ended)))
    rows += [("Warning", notice) for notice in phrases.warnings(state)[:20]]
    failures = summary.failures(session, state)
    hint = summary.next_command(session, observer.census())
    sections = [
        table(rows),
        provenance.lines(observer),
        _job_table(state),
        NodeHours(state, observer.config, time.time()).lines(),
        _task_table(state, list(state.tasks.values()), 12 if failures else _TASKS_LISTED),
        failures,
        replaced.listing(observer, earlier),
        _advice(observer, ()),
        [hint if state.counts[FAILED] else f"{hint} TASK"],
    ]
    return printable(phrases.paragraphs(sections))


def details(observer: Observer, tasks: Sequence[TaskState], colour: bool) -> str:
    if len(tasks) > _TASKS_DETAILED:
        sections = [
            _task_table(observer.state, tasks),
            _advice(observer, tasks),
            ["Name one of these for its details."],
        ]
        return printable(phrases.paragraphs(sections))
    waits, texts = Waits(observer.census(), observer.config, time.time()), []
    for task in tasks:
        texts.append(printable("\n".join(_facts(observer, task, waits))))
        texts.append(printable("\n".join(TaskFiles(observer).lines(task))))
        if task.started and task.layout:
            texts.append(printable("\n".join(_rank_table(task.layout))))
            texts += _pictures(observer, task, task.layout, colour)
            texts += _ends_of_output(observer.session, task)
    return "\n\n".join(filter(None, [*texts, printable("\n".join(_advice(observer, tasks)))]))


def listing(sessions: Sequence[Session]) -> list[dict[str, Any]]:
    rows = []
    for session in sessions:
        row: dict[str, Any] = {"session": session.name, "directory": str(session.directory)}
        try:
            observer = briefly(session, lambda observer: observer)
            config, state = observer.config, observer.state
        except Refused as error:
            row |= {"state": "UNREADABLE", "resource": None, "created": None, "summary": str(error)}
        else:
            row |= {"state": state.state, "resource": config.resource, "created": config.created}
            row["summary"] = pool_phrases.in_brief(state)
        rows.append(row)
    return rows


def _job_table(state: SessionState) -> list[str]:
    """Lists the live jobs and the latest that have ended, if the session has had several or could have."""
    if not (_has_several_jobs(state) and (jobs := job_phrases.listed(state))):
        return []
    earlier = [job for job in jobs[:-_JOBS_LISTED] if job.ended is not None]
    left_out = {job.number for job in earlier}
    rows: list[tuple[str, ...]] = [("JOB", "ID", "POOL", "STATE", "NODES", "STARTED", "TIME", "CAUSE")]
    rows += [_job_row(job) for job in jobs if job.number not in left_out]
    return [*phrases.filled_table(rows), *job_phrases.summed_up(earlier)]


def _job_row(job: Job) -> tuple[str, ...]:
    return (
        *job_phrases.first_cells(job),
        job.state,
        job_phrases.nodes(job),
        phrases.clock(job.started) if job.started else "",
        duration(max(0, (job.ended or time.time()) - job.started)) if job.started else "",
        job_phrases.ending(job),
    )


def _task_table(state: SessionState, tasks: Sequence[TaskState], most: int = _TASKS_LISTED) -> list[str]:
    shown = tasks
    if len(tasks) > _TASKS_LISTED:
        shown = nsmallest(most, tasks, key=lambda task: _URGENCY.get(task.state, 2))
    rows = [("TASK", "STATE", "EXIT", "TIME", *(["JOB"] if state.pools else []), "WHERE")]
    for task in shown:
        last = task.all_attempts[-1] if task.attempts else None
        took = duration(max(0, (last.ended or time.time()) - last.started)) if last else ""
        code = "" if task.exit_code is None else str(task.exit_code)
        rows.append(
            (
                shorten(task.path, 70),
                task.state,
                code,
                took,
                *([str(task.job or "")] if state.pools else []),
                phrases.where(task.layout) if task.layout else "",
            )
        )
    more = len(tasks) - len(shown)
    lines = table(rows)
    if more:
        lines.append(f"... and {more:,} more. Name some, filter with --state, or use --csv.")
    return lines


def _advice(observer: Observer, tasks: Sequence[TaskState]) -> list[str]:
    found = advice.advise(observer.census(), observer.config, tasks)
    lines = [f"Advice: {advice.sentence(each)}" for each in found[:_ADVICE_SHOWN]]
    if more := len(found) - len(lines):
        lines.append(f"... and {more:,} more; --json has all.")
    return lines


def _facts(observer: Observer, task: TaskState, waits: Waits) -> list[str]:
    lines = (command(task.spec_as_run) or "").splitlines()
    rows = [
        ("Task", f"{task.path} ({task.spec.uid})"),
        *(("" if number else "Command", line) for number, line in enumerate(lines)),
        ("State", task.state + ("" if task.exit_code is None else f", exit code {task.exit_code}")),
    ]
    if task.table_values:
        rows.append(("Values", _pairs(task.table_values)))
    if task.end.results and (found := task.end.results.as_dict()):
        rows.append(("Results", _pairs(found.items())))
    rows += [("Not found", shorten(note, 300)) for note in task.result_notes[:10]]
    if task.earlier_spec and (now := command(task.spec)) != command(task.earlier_spec):
        rows.append(("Kept", f"it has not run again, although its command is now: {now}"))
    if task.outdated:
        rows.append(("Outdated", "a task that it comes after has run again; an incremental run repeats it"))
    if task.cause:
        rows.append(("Cause", phrases.cause(task.cause)))
    if reason := waits.reason(task):
        rows.append(("Waits", reason.message))
    state = observer.state
    rows += [
        (f"Attempt {each.number}", _attempt(each, state)) for each in _repeated(task)[-_ATTEMPTS_LISTED:]
    ]
    if not (task.started and task.layout):
        return table(rows)
    job = state.jobs[task.job - 1]
    rows += [("Job", job_phrases.with_pool(job))] if _has_several_jobs(state) else []
    sandbox = output.places(observer.session, task).sandbox
    scripts = (f"{sandbox}/{task.spec.uid}.{kind}.sh" for kind in ("launch", "rank"))
    rows += [("Started", _when(task.started, task.all_attempts[-1].ended))]
    if task.usage and (seconds := task.run_seconds):
        busy = phrases.amount(task.usage.cpu_seconds / seconds, "core")
        rows += [("CPU", f"{duration(task.usage.cpu_seconds)}, which is {busy} busy on average")]
        rows += [("Memory", f"{phrases.number(task.usage.peak_mb)} MB at the peak, in its largest process")]
    rows += [("Sandbox", sandbox)]
    if task.spec.workdir:
        rows += [("Workdir", task.directory(str(observer.session.shared)))]
    rows += [("Script", os.path.basename(script)) for script in scripts if os.path.exists(script)][:1]
    if task.end.unpinned or not config_of(job, observer.config).launch.pin:
        rows += [("Pinned", "no; the CPUs below are only the plan")]
    return table(rows)


def _repeated(task: TaskState) -> list[Attempt]:
    """Returns the attempts that were retried since the user last started the task, and those that cost no retry."""
    retried = {each.number for each in task.failed_attempts}
    return [
        each for each in task.closed_attempts if each.end.cause and (each.excused or each.number in retried)
    ]


def _attempt(attempt: Attempt, state: SessionState) -> str:
    assert attempt.end.cause is not None, "it has been repeated"
    job = f"in {job_phrases.with_pool(state.jobs[attempt.job - 1])}: " if _has_several_jobs(state) else ""
    return job + phrases.cause(attempt.end.cause)


def _has_several_jobs(state: SessionState) -> bool:
    return state.pools is not None or len(state.jobs) > 1


def _pairs(pairs: Iterable[tuple[str, object]]) -> str:
    return shorten(", ".join(f"{name}={value}" for name, value in pairs).replace("\n", " "), 400)


def _pictures(observer: Observer, task: TaskState, layout: Layout, colour: bool) -> list[str]:
    """Draws one picture for each way in which the task lies on a node, up to a limit."""
    nodes = JobNodes(observer.state.jobs[task.job - 1], observer.config).nodes
    firsts: dict[object, tuple[str, TaskOnNode]] = {}
    times: Counter[object] = Counter()
    rank = 0
    for name, slots in layout.nodes():
        if name in nodes:
            way = nodes[name], slots
            firsts.setdefault(way, (name, TaskOnNode(task, rank, slots)))
            times[way] += 1
        rank += len(slots)
    pictures = []
    for key, (name, on_node) in list(firsts.items())[:_NODES_DRAWN]:
        title = printable(name) + (f", and {times[key] - 1:,} more like it:" if times[key] > 1 else ":")
        pictures.append("\n".join([title, *picture.draw(nodes[name].topology, [on_node], colour)]))
    if pictures:
        more = len(firsts) - len(pictures)
        pictures[-1] += (
            "\nEach core and GPU shows the rank that had it; '.' is not this task's, 'x' is reserved."
        )
        pictures[-1] += f"\nIt lies on its other nodes in {count(more, 'more way')}." if more else ""
    return pictures


def _ends_of_output(session: Session, task: TaskState) -> list[str]:
    texts = []
    for stream in output.streams(session, task):
        if tail := output.tail(session, task, stream, 15):
            title = printable(f"The end of {phrases.short_path(output.path(session, task, stream))}:")
            texts.append("\n".join([title, *(f"  | {shorten(line, 300)}" for line in tail)]))
    return texts


def _rank_table(layout: Layout) -> list[str]:
    rows = [("RANK", "NODE", "CPUS", "GPUS")]
    for (rank, node, slot), _ in zip(layout.ranks(), range(_RANKS_LISTED), strict=False):
        rows.append((str(rank), node, format_ids(slot.cpus), format_ids(slot.gpus) or "-"))
    more = layout.size - _RANKS_LISTED
    return table(rows) + ([f"... and {count(more, 'more rank')}; --json has all."] if more > 0 else [])


def _when(started: float, ended: float | None) -> str:
    took = f"ran for {duration(ended - started)}" if ended else f"{duration(time.time() - started)} ago"
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(started))}, {took}"
