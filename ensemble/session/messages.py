"""Defines what a client can ask of a session."""

from typing import NamedTuple

from msgspec import Struct

from ensemble.model.cause import Cause
from ensemble.model.provenance import Provenance
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec


class _Message(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="request"):
    pass


class Cancel(_Message, frozen=True):
    """Cancels the tasks with these `uids`, or without any, the whole session."""

    reason: str
    uids: tuple[str, ...] | None = None


class Close(_Message, frozen=True):
    """Says that the script will bring no more work."""


class Update(_Message, frozen=True):
    """Holds all that a script has changed at one time, so that the pilot never acts on half of it.

    The keys are the uids of pipelines.
    """

    added: tuple[PipelineSpec, ...] = ()
    revised: dict[str, tuple[StageSpec | str, ...]] = {}
    suspended: dict[str, bool] = {}
    failed: dict[str, Cause] = {}
    answered: str | None = None
    """The pipeline whose callback has returned."""
    canceled: tuple[str, ...] = ()
    """The uids of tasks."""
    groups: dict[str, tuple[str, ...]] = {}


class Submit(_Message, frozen=True):
    """Adds tasks to the session. Whoever applies it gives them their uids."""

    tasks: tuple[TaskSpec, ...]
    groups: dict[str, tuple[str, ...]] = {}
    provenance: Provenance | None = None


Message = Cancel | Close | Update | Submit


class Request(NamedTuple):
    """Holds a message as it is sent. Each sender's are numbered from 1, and answered in that order."""

    sender: str
    number: int
    message: Message
