"""Runs a pooled process, which makes one call after another for its node's worker.

The worker writes a chunk of calls as one line, and a token for each. A call is made only once its token has
been taken, so the worker can take back the rest of a chunk at any time, by taking their tokens itself.

The `runner` that is written into a session imports this module by its name.
"""

import contextlib
import json
import os
import resource
import time
from typing import NamedTuple

from .calling import Caller
from .streams import Stream

ORDERS, TOKENS, RESULTS = 203, 204, 205
"""Descriptors; `ensemble.worker.python_process` has the other ends."""
_OF_THE_CALL = ("path", "uid", "attempt", "sandbox")
"""The facts of `launch_methods.rank_variables` that change with each call."""
_SHORT_SECONDS = 0.001


class Setting(NamedTuple):
    """Holds what several calls of a chunk share."""

    stage: str
    name: str
    """Empty if each goes by its uid."""
    attempt: int
    sandbox: str
    """Empty if each has the usual one."""
    context: str
    function: str
    directory: str
    """Where they run, unless that is their script's directory."""
    private: str
    after: str


def main(session: str) -> int:
    for descriptor in (ORDERS, TOKENS, RESULTS):
        os.set_inheritable(descriptor, False)
    names = json.loads(os.environ.pop("ENSEMBLE_NAMES"))
    # Setting a variable takes time, so only each fact's first name is kept up. The others would go stale.
    for stale in ("PWD", *names["name"], *(name for fact in _OF_THE_CALL for name in names[fact][1:])):
        os.environ.pop(stale, None)
    server = _Server(session, os.environ.pop("ENSEMBLE_SPARE"), names)
    with open(ORDERS, "rb") as orders:
        for line in orders:
            cpus, groups = json.loads(line)
            os.environ[names["cpus"][0]] = cpus
            goes_on = _take_token()
            for setting, calls in groups:
                goes_on = goes_on and server.make(Setting(*setting), calls)
    return 0


def _take_token() -> bool:
    try:
        return bool(os.read(TOKENS, 1))
    except BlockingIOError:
        return False


class _Server:
    """Makes the calls of one pooled process, and writes a line to the worker for each."""

    def __init__(self, session: str, spare: str, names: dict[str, list[str]]) -> None:
        self._names, self._of_after = [names[fact][0] for fact in _OF_THE_CALL], names["after"][0]
        self._shared = os.environ[names["shared"][0]]
        self._caller, self._pid = Caller(session, self._shared), os.getpid()
        self._streams = Stream(1, "stdout", f"{spare}.out"), Stream(2, "stderr", f"{spare}.err")
        self._cpu_seconds = self._measured_at = 0.0
        self._peak_mb = 0

    def make(self, setting: Setting, calls: list[list[str]]) -> bool:
        """Makes and reports calls, of which the first has its token. Returns whether it has taken a further one."""
        stage, name, attempt, own_sandbox, context, function, directory, private, after = setting
        variables, (of_path, of_uid, of_attempt, of_sandbox) = os.environ, self._names
        variables[of_attempt] = str(attempt)
        variables[of_sandbox] = self._shared
        for uid, arguments in calls:
            began = time.monotonic()
            variables[of_path], variables[of_uid] = f"{stage}/{name or uid}", uid
            sandbox = own_sandbox or f"{self._shared}/{uid}"
            if after:
                variables[self._of_after] = after
            if directory:
                variables[of_sandbox] = sandbox
                if directory != sandbox:
                    with contextlib.suppress(
                        OSError
                    ):  # The call may not need it, or else says what is wrong.
                        os.makedirs(sandbox, exist_ok=True)
            packed, problem = self._caller.call(context, function, arguments, directory)
            if after:
                variables.pop(self._of_after, None)
            for stream in self._streams:
                stream.restore()
            if os.getpid() != self._pid:
                os._exit(0)  # The function has forked, and the child has returned too.
            ended = time.monotonic()
            # A child that opens /dev/stderr has an offset of its own. Asking for the size may be a trip to a server.
            whence = os.SEEK_CUR if ended - began < _SHORT_SECONDS else os.SEEK_END
            for stream in self._streams:
                if os.lseek(stream.descriptor, 0, whence):
                    stream.hand_over(sandbox, private, uid)
            # CPU time is reported in whole milliseconds, so asking for it more often would tell nothing.
            cpu_seconds = self._measure(ended) if ended >= self._measured_at + _SHORT_SECONDS else "0"
            goes_on = not problem and _take_token()
            line = f"{'1' if goes_on else '0'}\t{ended:.6f}\t{cpu_seconds}\t{self._peak_mb}\t{packed}\t{problem}\n"
            # At once, so that a crash of the next call cannot take this result with it.
            data = line.encode(errors="backslashreplace")
            while data:
                data = data[os.write(RESULTS, data) :]
            if not goes_on:
                return False
        return True

    def _measure(self, now: float) -> str:
        """Returns the CPU seconds since it was last called, and notes the peak of memory."""
        used = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._cpu_seconds = self._cpu_seconds, used[0] + used[1] + children[0] + children[1]
        self._measured_at, self._peak_mb = now, used[2] >> 10
        return f"{self._cpu_seconds - before:.3f}"
