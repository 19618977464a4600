"""Describes where a session's work has come from.

Stored sessions hold this, so fields may only be added.
"""

from msgspec import Struct


class Commit(Struct, frozen=True):
    """Gives the state of the git repository that a workflow lies in."""

    commit: str
    dirty: bool | None
    """Whether a tracked file differed from that commit. None if git took too long to tell."""


class Provenance(Struct, frozen=True, omit_defaults=True):
    """Says how one submission was made: a `run`, a `resume`, a `submit` or a script's run."""

    command: tuple[str, ...]
    directory: str
    version: str
    modules: tuple[str, ...] = ()
    git: Commit | None = None
    file: str | None = None
    """The YAML file, the script or the list of commands, if there was one."""
    text: str | None = None
