"""Describes why a task or a session has failed or was canceled.

Stored sessions hold these, so fields may only be added.
"""

from typing import Literal

from msgspec import Struct

CauseKind = Literal[
    "exit", "signal", "not_found", "pre_exec", "staging", "out_of_memory", "timeout", "stalled",
    "launcher", "node_lost", "walltime", "pilot", "canceled", "skipped",
]  # fmt: skip


class Cause(Struct, frozen=True):
    kind: CauseKind
    message: str
    rank: int | None = None
    node: str | None = None
