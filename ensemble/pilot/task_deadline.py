"""Tells the tasks when the pilot will stop them: in a variable as they start, and in a file while they run."""

import contextlib
from pathlib import Path

from ensemble.journal.disk import DISK
from launch_methods import environment

_LEAST_CHANGE_SECONDS = 2


class TaskDeadline:
    """Keeps `ENSEMBLE_DEADLINE` and the file that `ENSEMBLE_DEADLINE_FILE` names up to date."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._deadline: float | None = None
        self._text: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        return environment.variables(deadline=self._text or "", deadline_file=str(self._file))

    def update(self, deadline: float | None) -> bool:
        """Takes the deadline by the computer's clock, which is the tasks'. Returns whether it has changed."""
        if deadline and self._deadline and abs(deadline - self._deadline) < _LEAST_CHANGE_SECONDS:
            return False
        text = f"{deadline:.0f}" if deadline else ""
        if text == self._text:
            return False
        self._deadline, self._text = deadline, text
        with contextlib.suppress(OSError):  # A full disk ends the session, with its own cause.
            DISK.write_whole(self._file, f"{text}\n".encode())
        return True
