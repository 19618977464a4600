"""Starts the processes of a local job while the client is still loading and checking, so that they load meanwhile.

They are a shell, which waits for the job's script, and its child `pilot/preload.py`, which becomes the pilot when that
script comes to start one. They know nothing of the run until then, and end by themselves if the client dies. A job
that cannot use them starts as any other.

This is imported before all else, so it needs only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping

VARIABLE = "_ens_standby"
"""In the job's script, the command that is put before the pilot's."""
_SHELL = """\
"$@" pilot <&{reader} {reader}<&- {writer}>&- &
_ens_pilot=$!
exec {reader}<&-
{variable}=_ens_hand_over
_ens_hand_over() {{
    (printf '%s\\0' "$@" ''; exec /usr/bin/env -0) >&{writer}
    exec {writer}>&-
    until wait $_ens_pilot || ! kill -0 $_ens_pilot 2>/dev/null; do :; done
    wait $_ens_pilot
}}
IFS= read -rd '' _ens_script || exit
set --
. "$_ens_script" </dev/null
"""
_TICK_NANOSECONDS = 10_000_000
"""A file's times can be behind the clock by so much."""


class _Standby:
    def __init__(self) -> None:
        self.started = time.time_ns()
        self.owner, self.environment = os.getpid(), dict(os.environ)
        self.session: str | None = None
        """The directory of the session whose code it is known to have loaded."""
        package = os.path.dirname(os.path.abspath(__file__))
        # Options in place of the variables, which an isolated Python ignores.
        python = [sys.executable, "-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
        python += ["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
        path = map(os.path.abspath, [os.path.dirname(package), *sys.path])
        reader, writer = os.pipe()
        try:
            if reader <= 2:
                raise OSError("the pipe has taken the place of a closed standard stream")
            text = _SHELL.format(reader=reader, writer=writer, variable=VARIABLE)
            self.shell = subprocess.Popen(
                ("/bin/bash", "-c", text, "job", *python, f"{package}/pilot/preload.py", *path),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=(reader, writer),
                start_new_session=True,
            )
        finally:
            os.close(reader)
            os.close(writer)

    def end(self) -> None:
        if self.owner == os.getpid():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.shell.pid, signal.SIGKILL)
            self.shell.communicate()


_waiting: list[_Standby] = []


@contextlib.contextmanager
def kept(is_wanted: bool = True) -> Iterator[None]:
    """Keeps the processes ready during a block, in which a local job is likely to start."""
    # These hold passwords, which must not reach a job.
    has_mirrors = "ENSEMBLE_RABBITMQ_URL" in os.environ or "ENSEMBLE_MONGODB_URL" in os.environ
    if is_wanted and not (_waiting or has_mirrors):
        with contextlib.suppress(OSError):
            _waiting.append(_Standby())
    try:
        yield
    finally:
        dismiss()


def offer_to(session: str, code_changed: int) -> None:
    """Lets a session have them, unless the code that it has just copied may be newer than what they have loaded.

    `code_changed` is the time of the latest change to that code, in nanoseconds.
    """
    for standby in _waiting:
        if code_changed < standby.started - _TICK_NANOSECONDS:
            standby.session = session


def run(script: str, environment: Mapping[str, str]) -> "subprocess.Popen[bytes] | None":
    """Has the shell run a job's script, and returns it. Returns None if there is none that suits the job."""
    if (standby := _take()) is None:
        return None
    is_offered = standby.session is not None and script.startswith(standby.session + "/")
    if is_offered and standby.environment == environment and standby.owner == os.getpid():
        assert standby.shell.stdin is not None, "it was started with a pipe"
        with contextlib.suppress(BrokenPipeError):
            os.write(standby.shell.stdin.fileno(), os.fsencode(script) + b"\0")
            standby.shell.stdin.close()
            return standby.shell
    standby.end()
    return None


def dismiss() -> None:
    """Ends the processes, if no job has taken them."""
    if standby := _take():
        standby.end()


def _take() -> _Standby | None:
    try:
        return _waiting.pop()  # In one step, since a script may start runs in several threads.
    except IndexError:
        return None
