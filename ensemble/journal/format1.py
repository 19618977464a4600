"""Decodes the lines of a format 1 journal into today's records.

Only the records that have changed since are described here. Nothing writes them any more.
"""

import re
from functools import reduce
from operator import or_
from typing import get_args

import msgspec

from ensemble.journal import records
from ensemble.journal.records import AnyRecord, Record
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.states import State
from launch_methods.layout import Layout

_NODE_LOST = re.compile(r"Node (\S+) was lost; the run goes on without it\.")
"""Format 1 has no record of a lost node but this notice."""


class _AttemptRecord(AnyRecord, frozen=True, kw_only=True):
    """Format 1 has the fields of an attempt's end among those of the record."""

    uid: str
    exit_code: int | None = None
    cause: Cause | None = None
    usage: Usage | None = None
    outcome: str = ""
    observed: Layout | None = None
    unpinned: bool = False
    end: AttemptEnd | None = None
    """Today's records have this in their place."""

    def attempt_end(self) -> AttemptEnd:
        return self.end or AttemptEnd(
            self.exit_code, self.cause, self.usage, self.outcome, self.observed, self.unpinned
        )


class _TaskEnded(_AttemptRecord, frozen=True, tag="TaskEnded"):
    state: State


class _TaskRetried(_AttemptRecord, frozen=True, tag="TaskRetried"):
    excused: bool = False


class _OutputsDue(_AttemptRecord, frozen=True, tag="OutputsDue"):
    pass


_CHANGED = {records.TaskEnded: _TaskEnded, records.TaskRetried: _TaskRetried, records.OutputsDue: _OutputsDue}
_DECODER = msgspec.json.Decoder(reduce(or_, (_CHANGED.get(kind, kind) for kind in get_args(Record))))


def decode(line: bytes) -> list[Record]:
    """Returns the records that a line stands for. Raises `msgspec.DecodeError` for a damaged one."""
    old: Record | _TaskEnded | _TaskRetried | _OutputsDue = _DECODER.decode(line)
    match old:
        case _TaskEnded():
            return [records.TaskEnded(old.time, old.uid, old.state, old.attempt_end())]
        case _TaskRetried():
            return [records.TaskRetried(old.time, old.uid, old.attempt_end(), old.excused)]
        case _OutputsDue():
            return [records.OutputsDue(old.time, old.uid, old.attempt_end())]
        case records.Notice() if lost := _NODE_LOST.fullmatch(old.message):
            return [records.NodeLost(old.time, lost[1])]
    return [old]
