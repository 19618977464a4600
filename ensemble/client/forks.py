"""Keeps a child that the script has forked away from its parent's run.

The child has copies of the run's objects and locks, but none of its threads. So whatever it waited for would never
come, and whatever it sent would be sent twice.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ensemble.exceptions import EnTKError


class Starter:
    """Remembers which process has started a run of an `Executor` or an `AppManager`, as `what` names it."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._pid: int | None = None

    def claim(self) -> None:
        self._pid = os.getpid()

    @property
    def is_another_process(self) -> bool:
        return self._pid is not None and self._pid != os.getpid()

    def refuse_another_process(self) -> None:
        if self.is_another_process:
            raise EnTKError(
                f"this {self._what} was started by process {self._pid}, and a forked child cannot use it. "
                f"Use it in the parent, or make a new {self._what} in the child."
            )


@contextlib.contextmanager
def children_end_here() -> Iterator[None]:
    """Runs a script's callback. A child that it forks exits as it leaves the block, and never gets back to the run."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != pid:
            _exit(error)
        raise
    if os.getpid() != pid:
        _exit(SystemExit())


def _exit(error: BaseException) -> NoReturn:
    """Ends this process with the status and the message that Python gives for an uncaught `error`."""
    status = 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif error.code is None or isinstance(error.code, int):
            status = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 0xFF)
