"""Renders the report's page. All but the charts is plain HTML, so it can be read and searched without scripts."""

import base64
import hashlib
import time
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

import msgspec

from ensemble import __version__
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import DONE, FAILED
from ensemble.session import output
from ensemble.text import count, duration, printable, shorten
from ensemble.views import advice, phrases, summary
from ensemble.views.accounts import Account, Accounts, in_all, settle
from ensemble.views.observer import Observer
from ensemble.views.report import data
from ensemble.views.report.arrangement import arrange
from ensemble.views.spans import AttemptSpan, JobSpan, spans

_SCRIPTS = ("model.js", "chart.js", "timeline.js", "task.js", "main.js")
_GROUPS_SHOWN = 30
_NAMES_SHOWN = 8
_NOTES_SHOWN = 20
_PARTS = {"start_up": "Start-up", "work": "Work", "failed": "Failed work", "idle": "Idle"}


def render(observer: Observer, now: float) -> str:
    """Returns the whole page."""
    session, state = observer.session, observer.state
    jobs, tried = spans(state, observer.config, now)
    by_pool = settle(state, jobs, tried, now)
    accounts = in_all(by_pool.values())
    script = "\n".join(map(_asset, _SCRIPTS))
    numbers = msgspec.json.encode(data.gather(observer, jobs, tried)).decode()
    notes = [f"<li>{_text(notice)}</li>" for notice in phrases.warnings(state)[:_NOTES_SHOWN]]
    return Template(_asset("page.html")).substitute(
        # Should a name ever get past the escaping, the browser would still run and fetch nothing.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=_text(observer.config.name),
        state=state.state,
        place=_text(_place(observer, jobs)),
        cause=f'<p class="cause">{_text(phrases.cause(state.cause))}</p>' if state.cause else "",
        figures="".join(_figures(observer, jobs, accounts)),
        accounts=_accounts(accounts, by_pool),
        advice=_section("Advice", _advice(observer)),
        failures=_section("Failures", "".join(_failures(observer, tried))),
        warnings=_section("Warnings", f"<ul>{''.join(notes)}</ul>" if notes else ""),
        footer=_text(f"Ensemble {__version__}, {_date(now)}. {session.directory}"),
        style=_asset("page.css"),
        # Within a script element, only "<" can begin something that is not the script's own text.
        data=numbers.replace("<", "\\u003c"),
        script=script,
    )


def _asset(name: str) -> str:
    return (files("ensemble.views.report") / name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return escape(printable(text))


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))


def _section(title: str, body: str) -> str:
    return f'<section id="{title.lower()}"><h2>{title}</h2>{body}</section>' if body else ""


def _place(observer: Observer, jobs: Sequence[JobSpan]) -> str:
    config = observer.config
    parts = [observer.session.name] if observer.session.name != config.name else []
    parts.append(config.resource + (", rehearsed" if config.rehearsal else ""))
    if sizes := sorted({len(job.nodes) for job in jobs} - {0}):
        parts.append((f"{sizes[0]:,} to " if len(sizes) > 1 else "") + count(sizes[-1], "node"))
        parts[-1] += " a job" if observer.state.pools and len(jobs) > 1 else ""
    return " \u00b7 ".join([*parts, *([_date(min(job.started for job in jobs))] if jobs else [])])


def _figures(observer: Observer, jobs: Sequence[JobSpan], accounts: Accounts) -> Iterator[str]:
    state = observer.state
    is_local = observer.config.job.system == "local"
    rest = ", ".join([*phrases.counts_not_done(state), *phrases.failed_callback(state)])
    figures = [
        ("Tasks done", f"{state.counts[DONE]:,} of {len(state.tasks):,}", escape(rest) or "none failed")
    ]
    if jobs and state.pools:
        places = arrange(jobs, may_overlap=True)
        ran = max(job.ended + places[job].shift for job in jobs)
        figures.append(("Run time", duration(ran), f"in {count(len(jobs), 'job')}"))
    elif jobs:
        ran = sum(job.ended - job.started for job in jobs)
        queued = duration(sum(max(0, job.started - job.job.submitted) for job in jobs))
        detail = f"in {len(jobs)} jobs, after" if len(jobs) > 1 else "after"
        detail = f"{detail} {queued} in the queue"
        figures.append(("Run time", duration(ran), "without a queue" if is_local else detail))
    if total := accounts.nodes.total:
        unit, seconds = _unit(total)
        used = _percent(accounts.nodes.work, total)
        figures.append((f"Node-{unit}", phrases.number(total / seconds), f"{used} went into work"))
    for noun, account in (("Cores", accounts.cores), ("GPUs", accounts.gpus)):
        if account.total:
            held = _percent(account.busy, account.total)
            figures.append((f"{noun} in use", held, "on average"))
    for label, value, detail in figures:
        yield f"<div><dt>{label}</dt><dd>{value}<small>{detail}</small></dd></div>"


def _unit(node_seconds: float) -> tuple[str, int]:
    """Chooses the unit of time, and returns its name and its seconds. A short trial would be all zeros in hours."""
    if node_seconds >= 3600:
        return "hours", 3600
    if node_seconds >= 120:
        return "minutes", 60
    return "seconds", 1


def _percent(part: float, whole: float) -> str:
    share = 100 * part / whole
    if 1e-6 < share < 0.05:
        return "&lt;0.1%"
    return f"{share:.1f}%" if 1e-6 < share < 9.95 or 99 < share < 99.95 else f"{share:.0f}%"


def _accounts(accounts: Accounts, by_pool: dict[str, Accounts]) -> str:
    if not accounts.nodes.total:
        return ""
    unit, seconds = _unit(accounts.nodes.total)
    heads = "".join(f'<th><i class="key {part}"></i>{title}</th>' for part, title in _PARTS.items())
    named = [(f"{noun}-{unit}", each) for noun, each in zip(("Node", "Core", "GPU"), accounts, strict=True)]
    if len(by_pool) > 1:
        named[1:1] = [
            (_text(f"in pool {pool}" if pool else "in no pool"), each.nodes) for pool, each in by_pool.items()
        ]
    rows = "".join(_account(title, account, seconds) for title, account in named if account.total)
    return (
        f'<section id="accounts"><h2>Where the node-{unit} went</h2><div class="scroll"><table>'
        f"<tr><th></th><th></th>{heads}<th>Total</th></tr>{rows}</table></div>"
        '<p class="note">A node is as busy as the larger share that tasks hold, of its cores or of its GPUs. '
        "Failed work includes attempts that were retried, preempted, canceled or cut off. "
        "The queue does not count.</p></section>"
    )


def _account(title: str, account: Account, seconds: int) -> str:
    parts = {part: getattr(account, part) for part in _PARTS}
    bar = "".join(
        f'<i class="{part}" style="width:{100 * value / account.total:.3f}%"></i>'
        for part, value in parts.items()
    )
    cells = "".join(
        f'<td data-seconds="{value:.3f}">{phrases.number(value / seconds)}'
        f"<small>{_percent(value, account.total)}</small></td>"
        for value in parts.values()
    )
    total = f'<td data-seconds="{account.total:.3f}">{phrases.number(account.total / seconds)}</td>'
    return f'<tr><th>{title}</th><td class="wide"><div class="bar">{bar}</div></td>{cells}{total}</tr>'


def _advice(observer: Observer) -> str:
    found = advice.advise(observer.census(), observer.config)
    items = [f"<li>{_text(advice.sentence(each))}</li>" for each in found[:_NOTES_SHOWN]]
    if len(found) > len(items):
        items.append(f"<li>and {len(found) - len(items):,} more; <code>inspect --json</code> has all.</li>")
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _failures(observer: Observer, tried: Sequence[AttemptSpan]) -> Iterator[str]:
    state = observer.state
    for pipeline in [pipeline for pipeline in state.pipelines.values() if pipeline.cause][:_NAMES_SHOWN]:
        assert pipeline.cause is not None
        headline, trace = pipeline.cause.message, pipeline.cause.details
        body = f"<pre>{_text(trace)}</pre>" if trace else ""
        yield _group("failed", f"pipeline {pipeline.name}", headline, body, unfolded=True)
    groups = summary.alike(state)
    for number, tasks in enumerate(groups[:_GROUPS_SHOWN]):
        first = tasks[0]
        assert first.cause is not None
        label = f"{len(tasks):,} {first.state.lower()}"
        body = _names(tasks) + (_output(observer, first) if first.state == FAILED and first.attempts else "")
        yield _group(
            first.state.lower(), label, phrases.cause(first.cause), body, number < 3 and "<pre>" in body
        )
    if rest := sum(map(len, groups[_GROUPS_SHOWN:])):
        yield f'<p class="note">And {count(rest, "task")} with other causes.</p>'
    yield from _retried_attempts(tried)


def _retried_attempts(tried: Sequence[AttemptSpan]) -> Iterator[str]:
    """Yields the groups of attempts that failed and were made again.

    They cost node-hours too, and their tasks no longer show it.
    """
    groups: dict[tuple[str, ...], list[tuple[TaskState, Cause]]] = {}
    for each in tried:
        task, cause = each.task, each.attempt.end.cause
        if cause and each.is_lost and (each.attempt.number < task.attempts or not task.cause):
            groups.setdefault(summary.gist(task, cause), []).append((task, cause))
    for group in sorted(groups.values(), key=len, reverse=True)[:_NAMES_SHOWN]:
        names = _names(list(dict.fromkeys(task for task, _ in group)))
        yield _group("retried", f"{len(group):,} retried", phrases.cause(group[0][1]), names, unfolded=False)


def _group(kind: str, label: str, message: str, body: str, unfolded: bool) -> str:
    head = f'<span class="tag {kind}">{_text(label)}</span> {_text(shorten(message, 600))}'
    return f"<details{' open' if unfolded else ''}><summary>{head}</summary>{body}</details>"


def _names(tasks: Sequence[TaskState]) -> str:
    buttons = [
        f'<button class="link" data-uid="{escape(task.spec.uid)}">{escape(phrases.line(task.path, 100))}</button>'
        for task in tasks[:_NAMES_SHOWN]
    ]
    more = f" and {len(tasks) - len(buttons):,} more" if len(tasks) > len(buttons) else ""
    return f'<p class="names">{", ".join(buttons)}{more}</p>'


def _output(observer: Observer, task: TaskState) -> str:
    blocks = []
    for stream in reversed(output.streams(observer.session, task)):
        if lines := output.tail(observer.session, task, stream, 12 if stream == "stderr" else 6):
            text = escape("\n".join(shorten(line, 300) for line in lines))
            blocks.append(f'<p class="note">The end of the first one\'s {stream}:</p><pre>{text}</pre>')
    return "".join(blocks)
