"""Describes one attempt at a task: where it ran, how it ended, and what it used."""

from msgspec import Struct

from ensemble.model.cause import Cause
from ensemble.model.results import Results
from ensemble.model.shape import Shape
from ensemble.model.states import State
from launch_methods.layout import Layout


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """Holds what an attempt used, as measured on its nodes."""

    cpu_seconds: float
    """Of all its ranks together."""
    peak_mb: float
    """Of its largest process."""


class SeenFile(Struct, frozen=True, array_like=True, gc=False):
    """Describes an input that the node has found to be other than it was submitted."""

    path: str
    submitted_ns: int
    """The `modified_ns` of the `InputFile` that it was compared with."""
    digest: str | None
    """As the attempt began. None if it was written while the attempt ran."""


class AttemptEnd(Struct, frozen=True, omit_defaults=True, gc=False):
    """Holds how an attempt has ended. A task that ends without one has only the `cause`.

    Stored sessions hold these, so fields may only be added.
    """

    exit_code: int | None = None
    cause: Cause | None = None
    """None if it succeeded."""
    usage: Usage | None = None
    outcome: str = ""
    """What its function has returned or raised, packed, if a pooled process has run it."""
    observed: Layout | None = None
    """Where the ranks were, if the launcher chose their places."""
    unpinned: bool = False
    examined: float = 0
    """The seconds that it held its place after its command, while its files were looked at; 0 if few."""
    results: Results | None = None
    """Only if its command has succeeded, and its task has `results`."""
    files: tuple[SeenFile, ...] = ()


NO_END = AttemptEnd()
"""Says nothing, as of an attempt that still runs."""


class Attempt(Struct, frozen=True, gc=False):
    """Holds one run of a task's command."""

    number: int
    """A task's attempts are counted from 1, through all jobs."""
    job: int
    """The number of the job that ran it."""
    shape: Shape
    """What the task asked for then. It may have been repaired since."""
    layout: Layout
    """What the scheduler set aside for it."""
    state: State
    started: float
    ended: float | None
    """When it gave its place back, and never before `started`. Its outputs may have been staged later."""
    end: AttemptEnd
    excused: bool = False
    """Whether it was repeated for a fault that was not the task's, at no cost to its `retries`."""
