"""Lets `ensemble plan` learn what a script would submit."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ensemble.client.incremental.choices import Choices
from ensemble.client.job.request import RunRequest
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session

if TYPE_CHECKING:
    from ensemble.client.incremental.edit import Edit


class Compared(NamedTuple):
    """Holds what an incremental run would do in its session. That is None if it would be the first."""

    session: Session | None
    state: SessionState
    edit: "Edit"


on_run: Callable[[RunRequest | Compared], None] | None = None
"""`ensemble plan` sets this to see a script's run in place of submitting it."""
choices = Choices()
"""The options of an incremental run that `ensemble plan` has been given."""
