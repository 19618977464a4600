"""Decodes the lines of a format 1 journal into today's records.

Only the records that have changed since are described here. Nothing writes them any more.
"""

import re

import msgspec
from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.records import AnyRecord, Record
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.states import State
from launch_methods.layout import Layout

_NODE_LOST = re.compile(r"Node (\S+) was lost; the run goes on without it\.")
"""Format 1 has no record of a lost node but this notice."""
_QUOTES_A_LOG = re.compile(r"(.*?)\. The end of (.+):")
_OF_ONE_TASK = ("exit", "signal", "not_found", "pre_exec", "staging", "launcher")
_NUMBERS_AND_PATHS = re.compile(r"/[^\s:]*|\d+")
"""Format 1 has no topic of a cause. Its message without these stands for one."""
_TOPICS = {"Some ranks run unpinned": "unpinned", "A task sets ": "gpus", "A task unsets ": "gpus"}
"""The topics of the notices that begin so."""


class _AttemptRecord(AnyRecord, frozen=True, kw_only=True):
    """Format 1 has the fields of an attempt's end among those of the record."""

    uid: str
    exit_code: int | None = None
    cause: Cause | None = None
    usage: Usage | None = None
    outcome: str = ""
    observed: Layout | None = None
    unpinned: bool = False

    def attempt_end(self) -> AttemptEnd:
        cause = self.cause
        # Not for other kinds: a task's cause has to stay equal to the session's that it repeats.
        if cause and (cause.kind in _OF_ONE_TASK or cause.node):
            cause = replace(cause, topic=_NUMBERS_AND_PATHS.sub("", cause.message))
        return AttemptEnd(self.exit_code, cause, self.usage, self.outcome, self.observed, self.unpinned)


class _TaskEnded(_AttemptRecord, frozen=True, tag="TaskEnded"):
    state: State


class _TaskRetried(_AttemptRecord, frozen=True, tag="TaskRetried"):
    excused: bool = False


class _OutputsDue(_AttemptRecord, frozen=True, tag="OutputsDue"):
    pass


class _UpdateApplied(AnyRecord, frozen=True, tag="UpdateApplied"):
    number: int


class PilotStarted(AnyRecord, frozen=True):
    epoch: int
    host: str
    deadline: float | None = None


class SessionEnded(AnyRecord, frozen=True):
    """Format 1 ends the session with each job, and says whether a further one is to resume it."""

    state: State
    cause: Cause | None = None
    continues: bool = False


Line = Record | PilotStarted | SessionEnded
_Stored = (
    records.SessionOpened | records.PipelineAdded | records.StagesRevised | records.PipelineSuspended
    | records.CallbackDue | records.CallbackReturned | records.PipelineEnded | records.NodesReady
    | records.StageOpened | records.InputsStaged | records.TaskStarted | records.TaskRevised | records.Notice
    | records.SessionResumed | PilotStarted | SessionEnded | _TaskEnded | _TaskRetried | _OutputsDue | _UpdateApplied
)  # fmt: skip
_DECODER: msgspec.json.Decoder[_Stored] = msgspec.json.Decoder(_Stored)


def decode(line: bytes) -> Line:
    """Returns what a line stands for; `format1_jobs` does the rest. Raises `msgspec.DecodeError` if it is no record."""
    old = _DECODER.decode(line)
    match old:
        case _TaskEnded():
            return records.TaskEnded(old.time, old.uid, old.state, old.attempt_end())
        case _TaskRetried():
            return records.TaskRetried(old.time, old.uid, old.attempt_end(), old.excused)
        case _OutputsDue():
            return records.OutputsDue(old.time, old.uid, old.attempt_end())
        case _UpdateApplied():
            return records.RequestAnswered(old.time, "", old.number)
        case records.Notice() if lost := _NODE_LOST.fullmatch(old.message):
            return records.NodeLost(old.time, lost[1])
        case records.Notice():
            topic = next((topic for start, topic in _TOPICS.items() if old.message.startswith(start)), "")
            return replace(old, topic=topic)
        case records.PipelineEnded() | SessionEnded() if old.cause:
            return replace(old, cause=_in_parts(old.cause))
    return old


def _in_parts(cause: Cause) -> Cause:
    """Returns the cause with the traceback or the log that format 1 has in its message as `details`."""
    first, _, details = cause.message.partition("\n")
    if quoted := _QUOTES_A_LOG.fullmatch(first):
        return replace(cause, message=quoted[1], log=quoted[2], details=details)
    return replace(cause, message=first, details=details) if details else cause
