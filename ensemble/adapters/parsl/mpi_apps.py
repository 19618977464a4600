"""Runs a `bash_app` with ranks as a program, so that its output and its `outputs` are handled once for all ranks."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from parsl.app import errors
from parsl.app.bash import remote_side_bash_executor
from parsl.utils import get_std_fname_mode

from ensemble import paths
from ensemble.client.executor.pool import Executor
from ensemble.client.python.calls import name_of
from ensemble.exceptions import CallFailed, EnTKTypeError, EnTKValueError
from ensemble.workflow.task import Task

_PREFIX = re.compile(r"\$\{?PARSL_(?:MPI|SRUN|MPIEXEC|APRUN)_PREFIX\b\}?")
_OPERATORS = ";&|<>()\n"


def body_of(app: object) -> Callable[..., object] | None:
    """Returns the user's function if `app` is what Parsl submits for a `bash_app`, and otherwise None."""
    inner = getattr(app, "__wrapped__", None)
    return inner.args[0] if isinstance(inner, partial) and inner.func is remote_side_bash_executor else None


def submit(
    pool: Executor,
    fields: Mapping[str, Any],
    body: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, Any],
) -> Future[int]:
    """Submits the command that `body` returns. The future ends as that of any `bash_app` does."""
    name, outputs = name_of(body), kwargs.get("outputs") or []
    own: dict[str, Any] = {"name": name, "mpi": True, "workdir": str(paths.current_directory())}
    own |= {key: _stream(key, kwargs[key]) for key in ("stdout", "stderr") if kwargs.get(key) is not None}
    if outputs:
        own["creates"] = [os.path.abspath(file) for file in outputs]
    if kwargs.get("walltime"):
        own["timeout"] = kwargs["walltime"]
    task = Task({**own, **fields, "command": command_of(name, body(*args, **kwargs))})
    app: Future[int] = Future()

    def settle(ended: Future[Task]) -> None:
        try:
            ended.result()
        except Exception as error:
            app.set_exception(_in_parsls_terms(error, task, outputs))
        else:
            app.set_result(0)

    pool.submit_task(task).add_done_callback(settle)
    return app


def command_of(name: str, text: object) -> str:
    """Returns what each rank runs: an app's text without Parsl's launcher prefix.

    Parsl runs all else around a prefixed program only once, so text that has more than the program is refused.
    """
    if not isinstance(text, str):
        raise EnTKTypeError(f"{name}: a bash_app has to return its command as text, not {text!r}.")
    if not _PREFIX.search(text):
        return text
    before, program = _PREFIX.split(text.replace("\\\n", "").strip(), maxsplit=1)
    words = shlex.shlex(program, punctuation_chars=_OPERATORS)
    words.whitespace = " \t"
    if before or any(not word.strip(_OPERATORS) for word in words):
        raise EnTKValueError(
            f"{name}: each rank runs the whole command, so it can only be $PARSL_MPI_PREFIX, a program and its "
            "arguments. Give other lines as `pre_launch` or `post_launch` in parsl_resource_specification, "
            "and files for output as the app's `stdout` and `stderr`."
        )
    return program.strip()


def _stream(key: str, target: object) -> str:
    """Returns the path for an app's `stdout` or `stderr`, whose directory Parsl would make."""
    path: str = os.path.abspath(get_std_fname_mode(key, target)[0])
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path


def _in_parsls_terms(error: Exception, task: Task, outputs: Sequence[Any]) -> Exception:
    """Returns the exception that Parsl raises for such a failure, with ours as its cause; or else ours."""
    theirs: Exception
    match error:
        case CallFailed(kind="missing_output"):
            theirs = errors.MissingOutputs(str(error), [file for file in outputs if not os.path.exists(file)])
        case CallFailed(kind="timeout"):
            theirs = errors.AppTimeout(str(error))
        case CallFailed(kind="exit" | "signal" | "not_found") if task.exit_code:
            theirs = errors.BashExitFailure(task.name, task.exit_code)
        case _:
            return error
    theirs.__cause__ = error
    return theirs
