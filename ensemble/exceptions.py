"""Defines the errors that a script can catch. One that it does not catch is shown as a message, not a traceback."""

import os
import sys
from types import TracebackType

from ensemble.terminal import Messages

__all__ = [
    "CallFailed", "EnTKError", "EnTKMissingError", "EnTKTypeError", "EnTKValueError", "InputError", "Interrupted",
]  # fmt: skip

EXIT_INCOMPLETE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_CONNECTION_LOST = 255
_WAITS = ("result", "exception", "results", "shutdown", "__exit__")


class EnTKError(Exception):
    """The run could not be carried out."""


class CallFailed(EnTKError):
    """A function did not return, and raised nothing that could be sent back.

    `kind`, `rank` and `node` are those of the task's cause, as `ensemble inspect` shows them.
    """

    def __init__(
        self, message: str, kind: str = "", rank: int | None = None, node: str | None = None
    ) -> None:
        super().__init__(message)
        self.kind, self.rank, self.node = kind, rank, node


class InputError(Exception):
    """Something was refused before any job was submitted. The message has the place, cause and remedy."""

    def __init__(self, *parts: object, **named: object) -> None:
        # Scripts raise these too, with EnTK's arguments: `EnTKTypeError(expected_type=int, actual_type=str)`.
        words = [*map(str, parts), *(f"{key.replace('_', ' ')}: {value}" for key, value in named.items())]
        super().__init__(", ".join(words))

    def __str__(self) -> str:
        return str(self.args[0])


class EnTKTypeError(InputError, TypeError):
    pass


class EnTKValueError(InputError, ValueError):
    pass


class EnTKMissingError(InputError, AttributeError):
    pass


class Refused(InputError, EnTKError):
    """`run()` has found the input unusable. It is also an `EnTKError`, which EnTK scripts expect there."""


class UnknownField(InputError, KeyError, AttributeError):
    """A field of this name does not exist. EnTK raises a KeyError; `hasattr` and `copy` need an AttributeError."""


class UnknownTag(UnknownField, EnTKError):
    pass


class Interrupted(KeyboardInterrupt, EnTKError):
    """The user has pressed Ctrl-C; its two bases are what old and new EnTK raise.

    By the time this is raised, the job has been canceled.
    """


def exit_status(error: InputError | EnTKError) -> int:
    return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_INCOMPLETE


def report_without_traceback() -> None:
    """Installs the hook that prints Ensemble's uncaught errors as messages."""
    if not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook()


class _Hook:
    """An `excepthook` that prints Ensemble's errors without a traceback and passes all others on."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, InputError | EnTKError):
            if not (_comes_of_ctrl_c(error) and _was_in_this_package(trace)):
                self._previous(kind, error, trace)
                return
            Messages(sys.stderr).write("Interrupted.\n")
            error = Interrupted()
        if not isinstance(error, Interrupted):
            Messages(sys.stderr).write(f"error: {_users_line(trace)}{error}\n")
        if hasattr(sys, "ps1") or sys.flags.inspect:
            return
        # The interpreter takes the exit status from a SystemExit that the hook raises.
        raise SystemExit(EXIT_INTERRUPTED if isinstance(error, Interrupted) else exit_status(error))


def _comes_of_ctrl_c(error: BaseException) -> bool:
    """Returns whether an error is a `KeyboardInterrupt`, or what an import or a new class has made of one."""
    return any(isinstance(each, KeyboardInterrupt) for each in (error, error.__cause__))


def _was_in_this_package(trace: TracebackType | None) -> bool:
    """Returns whether a traceback leads into this package, apart from the part that starts EnTK's scripts.

    A wait for an `Executor`'s results does not count: it is interrupted as with any other executor.
    """
    while trace:
        package = str(trace.tb_frame.f_globals.get("__package__"))
        if package.partition(".")[0] == "ensemble" and package != "ensemble.entk":
            return trace.tb_frame.f_code.co_name not in _WAITS
        trace = trace.tb_next
    return False


def _users_line(trace: TracebackType | None) -> str:
    """Returns the last line of the user's own code before it called into this package."""
    place = ""
    while trace and trace.tb_frame.f_globals.get("__package__") != "ensemble":
        if str(trace.tb_frame.f_globals.get("__package__")).startswith("ensemble."):
            break
        file = trace.tb_frame.f_code.co_filename
        place = f"{file.removeprefix(os.getcwd() + os.sep)}:{trace.tb_lineno}: "
        trace = trace.tb_next
    return place
