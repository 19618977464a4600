"""Runs a user's script as far as its first `AppManager.run()`."""

import importlib
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

from ensemble.client import plan_hook
from ensemble.client.incremental.choices import Choices
from ensemble.client.job.request import RunRequest
from ensemble.exceptions import InputError, Refused

_T = TypeVar("_T")


class _Stop(SystemExit):
    """Passes through a script's `except Exception`, and ends one of its threads without a traceback."""


def is_script(file: Path) -> bool:
    if file.suffix in (".py", ".yaml", ".yml") or not os.path.isfile(file):
        return file.suffix == ".py"
    try:
        with file.open("rb") as stream:
            first = stream.readline(200)
    except OSError:
        return False
    return first.startswith(b"#!") and b"python" in first


def take_stdout() -> TextIO:
    """Returns the real stdout. What the script, its children and its exit handlers print goes to stderr."""
    sys.stdout.flush()
    kept = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
    os.dup2(2, 1)
    return kept


def at_first_run(
    file: Path,
    arguments: Sequence[str],
    choices: Choices,
    use: Callable[[RunRequest | plan_hook.Compared], _T],
) -> _T:
    """Calls `use` in place of `run()`, while the script's directory, variables and files are as it left them.

    The hook stays for the life of the process: a thread or an exit handler may call `run()` later.
    """
    results: list[_T] = []
    errors: list[BaseException] = []

    def on_run(request: RunRequest | plan_hook.Compared) -> None:
        try:
            if not (results or errors):
                results.append(use(request))
        except (Exception, KeyboardInterrupt) as error:
            errors.append(error)  # The script might catch it, and hide it.
        raise _Stop

    if not os.path.isfile(file):
        raise Refused(f"{file}: there is no such file. Check the path.")
    plan_hook.on_run, plan_hook.choices = on_run, choices
    # Python prints whatever an exit handler raises, even SystemExit.
    report = sys.unraisablehook
    sys.unraisablehook = lambda raised: None if raised.exc_type is _Stop else report(raised)
    ending = _run(file, arguments)
    if errors:
        raise errors[0]
    if results:
        return results[0]
    raise Refused(ending)


def _run(file: Path, arguments: Sequence[str]) -> str:
    """Returns how the script ended, as a message for the case that it has not called `run()`."""
    if importlib.util.find_spec("ensemble.entk"):
        importlib.import_module("ensemble.entk").install()
    path = str(file.absolute())
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(file.resolve().parent))
    sys.argv = [str(file), *arguments]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (0, None):
            how = f"with status {stop.code}" if isinstance(stop.code, int) else f"with '{stop.code}'"
            return (
                f"{file}: the script exited {how} before it called AppManager.run(). "
                f"If it needs arguments, put them last: ensemble plan {file} -- ARGUMENTS"
            )
    except Exception as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path
        ]
        place = f"{file}:{lines[-1]}" if lines else str(file)
        if isinstance(error, InputError):
            return f"{place}: {error}"
        return (
            f"{place}: the script raised {type(error).__name__} before it called AppManager.run(): {error}\n"
            "Repair that first: a plan runs the script up to that call."
        )
    finally:
        if sys.stdout and not sys.stdout.closed:
            sys.stdout.flush()
    return (
        f"{file}: the script ended without calling AppManager.run(), so there is nothing to plan. "
        f"If it needs arguments to get there, put them last: ensemble plan {file} -- ARGUMENTS"
    )
