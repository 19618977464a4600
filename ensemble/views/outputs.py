"""Reads the end of what failed attempts have written, and tells failures apart by the line that names the error."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import Attempt
from ensemble.model.cause import Cause
from ensemble.session import output
from ensemble.session.directory import Session
from ensemble.session.tail import last_lines
from ensemble.text import shorten
from launch_methods.report import OWN_PREFIX
from resource_configs.regexes import regex

T = TypeVar("T")

_LINES = 12
_ERROR = regex(r"error|fatal|exception|abort|fail|panic|cannot|can't|not found|no such|invalid", re.I)
_WARNING = regex(r"warning", re.I)
_PARTICULARS = regex(r"\S*/\S*|0x[0-9a-f]+|[-+]?\d[\d.]*(?:[ed][-+]?\d+)?", re.I)
# What launchers and MPI libraries add after any failure. The cause has taken from it what there is to know.
_BOILERPLATE = regex(
    r"^-{70,}\n(MPI_ABORT was invoked|Primary job +terminated|(mpirun|prterun)\S* (has exited|detected|noticed))"
    r"(.*\n)*?(-{70,}\n|\Z)"
    r"|^(srun: (cluster conf|Job step aborted|launch/slurm|Terminating|error: \S+ tasks? \d)|Terminated$"
    r"|\[\S+:\d+\] (\S+ ORTE_ERROR_LOG: .*show_help|PMIX ERROR: UNREACHABLE|\d+ more process|Set MCA parameter)"
    r"|slurmstepd\S* error: +(\*\*\* STEP|mpi/pmix)).*\n",
    re.MULTILINE,
)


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


def read(
    session: Session, task: TaskState, attempt: Attempt, moved: Callable[[str], str | Path] = str
) -> Output:
    """Returns the end of an attempt's output. `moved` gives a file's place, if the sandbox has been moved aside."""
    sandbox, names, streams = task.sandbox(str(session.shared)), output.streams(session, task), []
    for stream in reversed(names):
        path, prefix = output.source(session, task, attempt, stream)
        tail = output.tail_of(path if prefix else str(moved(path)), prefix, 60)
        if lines := _program_output(tail, sandbox, _LINES):
            name = stream if len(names) > 1 else "stdout and stderr"
            streams.append((name, "\n".join(shorten(line, 300) for line in lines)))
    return Output(tuple(streams))


def sample(groups: Iterable[Sequence[T]], most: int) -> Iterator[T]:
    """Yields the failures whose output is worth reading, since each takes two reads on a parallel file system.

    The groups take turns, so that a thousand failures of one kind leave room for the others. A large group is
    sampled over its whole length, since the two ends of a sweep tend to fail for different reasons.
    """

    def spread(group: Sequence[T]) -> Iterator[T]:
        size = min(len(group), most)
        return (group[step * len(group) // size] for step in range(size))

    turns = chain.from_iterable(zip_longest(*map(spread, groups)))
    return islice((each for each in turns if each is not None), most)


def split(
    group: Iterable[T], facts: Callable[[T], tuple[TaskState, Cause | None, Output | None]]
) -> list[tuple[list[T], Output | None]]:
    """Splits failures of one exit status by what the programs have said. Those not read are a part too.

    Each part comes with the output of its first. Any other cause says enough by itself, so its group stays whole.
    """
    parts: dict[str | None, tuple[list[T], Output | None]] = {}
    for failure in group:
        task, cause, said = facts(failure)
        gist = said.gist(task) if said and is_only_a_status(cause) else None
        parts.setdefault(gist, ([], said))[0].append(failure)
    return list(parts.values())


def is_only_a_status(cause: Cause | None) -> bool:
    return cause is not None and cause.kind == "exit"


def own_output(path: str, lines: int) -> list[str]:
    """Returns the last lines of an output file, without what the wrapper and the launcher have added."""
    return _program_output(last_lines(path, 60), os.path.dirname(path), lines)


def _program_output(tail: list[str], sandbox: str, lines: int) -> list[str]:
    """Returns the last lines before the wrapper's report of the failure; after it comes only the launcher's."""
    end = next((i for i, line in enumerate(tail) if line.startswith(OWN_PREFIX)), len(tail))
    text = _BOILERPLATE.sub("", "".join(f"{line}\n" for line in tail[:end]))
    return text.replace(f"{sandbox}/", "").splitlines()[-lines:]
