"""Describes how one attempt at a task has ended, and what it used. Stored sessions hold these."""

from typing import Literal

from msgspec import Struct

Outcome = Literal["DONE", "FAILED", "CANCELED"]


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """Holds what an attempt used, as measured on its nodes."""

    cpu_seconds: float
    """Of all its ranks together."""
    peak_mb: float
    """Of its largest process."""
