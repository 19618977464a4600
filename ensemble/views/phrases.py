"""Builds the phrases that several views share."""

import os
import time
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from shlex import quote

from ensemble import paths, terminal
from ensemble.batch.base import JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.records import Notice
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.model.states import CANCELED, DONE, FAILED, PENDING, RUNNING, WAITING
from ensemble.session import store
from ensemble.session.config import NO_IDLE_TIMEOUT, Config
from ensemble.session.directory import Session
from ensemble.text import count, duration, printable, shorten
from launch_methods.layout import Layout
from resource_configs.idlist import format_ids

_TOPICS_WITH_AN_EXAMPLE = ("unpinned", "gpus")


def warnings(state: SessionState, but: Container[str] = ()) -> list[str]:
    """Returns the session's warnings, each once, `but` for those of some topics.

    Every job of a session gives them anew, some with another rank for their example.
    """
    firsts: dict[str, str] = {}
    for notice in state.notices:
        if notice.topic not in but:
            firsts.setdefault(gist_of(notice), notice.message)
    return list(firsts.values())


def gist_of(notice: Notice) -> str:
    """Returns what is the same for the warnings that say the same."""
    return notice.topic if notice.topic in _TOPICS_WITH_AN_EXAMPLE else notice.message


def counts(state: SessionState, took: str = "") -> str:
    """Returns how the tasks stand. `took` goes right after the last count."""
    done = f"{state.counts[DONE]:,} of {count(len(state.tasks), 'task')} done"
    return ", ".join([", ".join([done, *counts_not_done(state)]) + took, *failed_callback(state)])


def failed_callback(state: SessionState) -> list[str]:
    """Returns what has failed in a session whose counts and cause do not explain that. It is at most one phrase."""
    if state.state != FAILED or state.cause or state.counts[FAILED]:
        return []
    causes = [pipeline.cause for pipeline in state.pipelines.values() if pipeline.cause]
    more = f" (and {count(len(causes) - 1, 'more pipeline')} failed)" if len(causes) > 1 else ""
    return [f"but {line(first.message.rstrip('.'), 160)}{more}" for first in causes[:1]]


def counts_not_done(state: SessionState) -> list[str]:
    names = (FAILED, CANCELED, RUNNING, WAITING, PENDING)
    return [f"{state.counts[name]:,} {name.lower()}" for name in names if state.counts[name]]


def cause(cause: Cause) -> str:
    place = [f"rank {cause.rank}"] if cause.rank is not None else []
    place += [f"on {cause.node}"] if cause.node else []
    return f"[{', '.join(filter(None, [cause.kind, ' '.join(place)]))}] {cause.full_message}"


def cause_as_json(cause: Cause | None) -> dict[str, object] | None:
    if cause is None:
        return None
    return {"kind": cause.kind, "message": cause.full_message, "rank": cause.rank, "node": cause.node}


def job(job: JobHandle) -> str:
    return f"{SYSTEMS[job.system].title} job {job.id}"


def request(config: Config, nodes: int = 0) -> str:
    size = count(nodes or config.job.nodes, "shared node" if config.job.part else "node")
    return f"{size} of {config.resource}, {config.job.minutes} min"


def queue(status: JobStatus) -> str:
    reason = f" ({status.words})" if status.words else ""
    return f"Waiting in the queue{reason}" + (f"; estimated start {status.start}." if status.start else ".")


def handle(session: Session) -> str:
    """Returns the shortest word by which a command that is typed here finds the session."""
    by_name = (store.home() / session.name).resolve() == session.directory.resolve()
    return quote(session.name if by_name else str(session.directory))


def command(name: str, session: Session) -> str:
    """Returns the command of this name for a session, as the reader has to type it."""
    return f"{terminal.program} {name} {handle(session)}"


def idle(session: Session, state: SessionState, seconds: float) -> str:
    """Does as `kept_open`, once all work has ended."""
    return kept_open(session, seconds, f"The {'session' if state.pools else 'job'} is idle, and waits")


def kept_open(session: Session, seconds: float, start: str = "When all has ended, the job waits") -> str:
    """Says that a job waits so long for further work, and how to add some or end it."""
    span = f"up to {duration(seconds)}" if seconds < NO_IDLE_TIMEOUT / 2 else "as long as it may run"
    return (
        f"{start} {span} for more work.\n"
        f"  To add some: {command('submit', session)} -- COMMAND\n"
        f"  To end it:   {command('cancel', session)}"
    )


def short_path(path: str | Path) -> str:
    return str(path).removeprefix(f"{paths.current_directory()}{os.sep}")


def number(value: float) -> str:
    """Formats a number with as many decimals as a reader can use."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1 if value >= 1 else 2):g}"


def amount(value: float, noun: str) -> str:
    return f"{number(value)} {noun}{'' if number(value) == '1' else 's'}"


def cores_and_gpus(cores: float, gpus: float | None) -> str:
    return amount(cores, "core") + ("" if gpus is None else f" and {amount(gpus, 'GPU')}")


def nodes(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) < 4 else count(len(names), "node")


def clock(moment: float) -> str:
    """Formats a time of day, with the date unless that is today's."""
    then = time.localtime(moment)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M:%S", then)


def line(text: str, width: int) -> str:
    """Fits a name or a message on one line of a table."""
    return shorten(printable(text[: width + 1]).replace("\n", "\\n").replace("\t", "\\t"), width)


def ends(text: str, width: int) -> str:
    """Fits a message on one line. A long one loses its middle: the cause tends to follow a path."""
    if len(text) > width:
        text = f"{text[: width // 2 - 3]}...{text[-(width // 2) :]}"
    return line(text, 2 * width)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]


def filled_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Does as `table`, without the columns that have only their heading."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return table(list(zip(*columns, strict=True)))


def paragraphs(sections: Iterable[Sequence[str]]) -> str:
    """Joins each section's lines, with a blank line between those sections that have any."""
    return "\n\n".join("\n".join(section) for section in sections if section)


def where(layout: Layout) -> str:
    names = [node for run in layout.runs for node in run.nodes]
    if layout.size > 1:
        return f"{layout.size:,} ranks on {nodes(names)}"
    slot = layout.runs[0].slots[0]
    return f"{names[0]}, CPU {format_ids(slot.cpus)}" + (
        f", GPU {format_ids(slot.gpus)}" if slot.gpus else ""
    )
