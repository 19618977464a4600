"""Reads the end of what failed attempts have written, and picks out the line that says what went wrong."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.session import output, replaced
from ensemble.text import shorten
from ensemble.views import summary
from ensemble.views.observer import Observer
from ensemble.views.spans import AttemptSpan

_LINES = 12
_ERROR = re.compile(r"error|fatal|exception|abort|fail|panic|cannot|can't|not found|no such|invalid", re.I)
_WARNING = re.compile(r"warning", re.I)
_PARTICULARS = re.compile(r"\S*/\S*|0x[0-9a-f]+|[-+]?\d[\d.]*(?:[ed][-+]?\d+)?", re.I)


class Output(NamedTuple):
    """Holds the last lines of each stream that has any, by the name that people are given."""

    streams: tuple[tuple[str, str], ...]

    @property
    def error_line(self) -> str:
        """Returns the last line that reads like an error, or else the last that is no warning, stderr's first."""
        lines = [
            line
            for _, text in self.streams
            for line in reversed(text.splitlines())
            if not _WARNING.search(line)
        ]
        return next(filter(_ERROR.search, lines), lines[0] if lines else "").strip()

    def gist(self, task: TaskState) -> str:
        """Returns the `error_line` without what differs among the copies of a sweep."""
        line = self.error_line
        for word in filter(None, (task.spec.name, *(value for _, value in task.spec.values))):
            if word in line and not _PARTICULARS.fullmatch(word):
                line = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", "0", line)
        return " ".join(_PARTICULARS.sub("0", line).split())


def read(observer: Observer, attempts: Iterable[AttemptSpan]) -> dict[AttemptSpan, Output]:
    session, state = observer.session, observer.state
    moved = {each.task: each for each in state.replaced if each.number <= state.moved_aside_count}
    found = {}
    for span in attempts:
        result, streams = moved.get(span.task), []
        sandbox = span.task.sandbox(str(session.shared))
        names = output.streams(session, span.task)
        for stream in reversed(names):
            path, prefix = output.source(session, span.task, span.attempt, stream)
            if result and not prefix:
                path = str(replaced.place_of(session, result, path))
            if lines := summary.program_output(output.tail_of(path, prefix, 60), sandbox, _LINES):
                name = stream if len(names) > 1 else "stdout and stderr"
                streams.append((name, "\n".join(shorten(line, 300) for line in lines)))
        found[span] = Output(tuple(streams))
    return found
