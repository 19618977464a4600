"""Drives the pilot's real core. Every simulation goes through this one class."""

from ensemble.journal.records import RECORD_TYPES
from ensemble.pilot.core.decisions import PilotCore


class CoreDriver:
    """Does for a core what the pilot's controller does: its records are written, and then the rest is carried out.

    `write` takes the records of one step, and `perform` its other actions.
    """

    def __init__(self, state, policy, write, perform, kind=PilotCore):
        self.core = kind(state, policy)
        self._write, self._perform = write, perform

    def step(self, now, news):
        """Tells the core what has happened, and returns all that it has answered."""
        actions = self.core.step(now, news)
        self._write([action for action in actions if type(action) in RECORD_TYPES])
        self._perform([action for action in actions if type(action) not in RECORD_TYPES])
        return actions
