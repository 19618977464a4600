"""Starts the worker beside the pilot. That comes first of all, so that the two load their code at the same time."""

import contextlib
import os
import resource
import subprocess
import sys
from functools import cache


def start_early() -> None:
    with contextlib.suppress(OSError):  # `connect_to` tries again, when a failure can be told to the user.
        _process()


def connect_to(contact_file: str) -> "subprocess.Popen[bytes]":
    """Gives the worker the name of the contact file, and returns its process.

    Until now it has waited for this name. If the pilot ends without giving it, the worker ends too.
    """
    process = _process()
    assert process.stdin is not None, "it was started with a pipe"
    # One that has died is found out by its exit status.
    with contextlib.suppress(OSError), process.stdin:
        process.stdin.write(os.fsencode(contact_file))
        # The pilot has raised its limit since, and a launcher may need a descriptor for each node too.
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    return process


@cache
def _process() -> "subprocess.Popen[bytes]":
    # Not from `snapshot.command`, whose imports are most of what the worker is to get ahead of.
    python_and_archive = sys.orig_argv[: sys.orig_argv.index(sys.argv[0]) + 1]
    return subprocess.Popen(
        (sys.executable, *python_and_archive[1:], "worker", "-", "head"),
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
