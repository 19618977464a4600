"""Lists the kinds of cause. They stand apart from `Cause`, so that the command line can name them without msgspec."""

from typing import Literal

CauseKind = Literal[
    "exit", "signal", "not_found", "pre_exec", "staging", "out_of_memory", "timeout", "stalled",
    "launcher", "node_lost", "walltime", "preempted", "pilot", "canceled", "skipped", "missing_output",
]  # fmt: skip
