"""Defines the messages that clients put into a session's inbox for the pilot."""

from msgspec import Struct

from ensemble.model.task import PipelineSpec, StageSpec


class _Message(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="request"):
    pass


class Cancel(_Message, frozen=True):
    """Cancels the task `uid`, or without one, the whole session."""

    reason: str
    uid: str | None = None


class Close(_Message, frozen=True):
    """Says that the script will bring no more work."""


class Update(_Message, frozen=True):
    """Holds all that a script has changed at one time, so that the pilot never acts on half of it.

    The keys are the uids of pipelines.
    """

    number: int
    """They count up from 1. The client sends one again until the journal shows it."""
    added: tuple[PipelineSpec, ...] = ()
    revised: dict[str, tuple[StageSpec | str, ...]] = {}
    suspended: dict[str, bool] = {}
    failed: dict[str, str] = {}
    answered: str | None = None
    """The pipeline whose callback has returned."""
    canceled: tuple[str, ...] = ()
    """The uids of tasks."""


Message = Cancel | Close | Update
