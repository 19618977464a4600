"""Starts the worker beside the pilot. That comes first of all, so that the two load their code at the same time."""

import contextlib
import os
import resource
import subprocess
import sys
from collections.abc import Sequence

_process: "subprocess.Popen[bytes] | None" = None


def start_early(python_arguments: Sequence[str] = ()) -> None:
    """Starts the worker, unless it has been started. By default it runs from the pilot's archive.

    One that is given `python_arguments` stays in this process group, until it leaves that by itself.
    """
    with contextlib.suppress(OSError):  # `connect_to` tries again, when a failure can be told to the user.
        _started(python_arguments)


def tell(message: bytes) -> None:
    """Writes to the worker's stdin. One that has died is found out later, by its exit status."""
    if _process and _process.stdin:
        with contextlib.suppress(OSError):
            _process.stdin.write(message)
            _process.stdin.flush()


def connect_to(contact_file: str) -> "subprocess.Popen[bytes]":
    """Gives the worker the name of the contact file, and returns its process.

    Until now it has waited for this name. If the pilot ends without giving it, the worker ends too.
    """
    process = _started()
    assert process.stdin is not None, "it was started with a pipe"
    with contextlib.suppress(OSError), process.stdin:
        tell(os.fsencode(contact_file))
        # The pilot has raised its limit since, and a launcher may need a descriptor for each node too.
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    return process


def _started(python_arguments: Sequence[str] = ()) -> "subprocess.Popen[bytes]":
    global _process  # noqa: PLW0603  (there is one for each pilot)
    # Not from `snapshot.command`, whose imports are most of what the worker is to get ahead of.
    arguments = python_arguments or ("-I", "-S", sys.argv[0], "worker", "-", "head")
    _process = _process or subprocess.Popen(
        (sys.executable, *arguments), stdin=subprocess.PIPE, start_new_session=not python_arguments
    )
    return _process
