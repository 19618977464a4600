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

from .calling import Caller
from .streams import Stream

ORDERS, TOKENS, RESULTS = 203, 204, 205
"""Descriptors; `ensemble.worker.python_process` has the other ends."""
_OF_THE_CALL = ("path", "uid", "attempt", "sandbox")
"""The facts of `launch_methods.rank_variables` that change with each call."""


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
            cpus, calls = json.loads(line)
            os.environ[names["cpus"][0]] = cpus
            goes_on = _take_token()
            for call in calls:
                if not goes_on:
                    break
                goes_on = server.make(*call)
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
        self._cpu_seconds = 0.0

    def make(
        self,
        uid: str,
        path: str,
        attempt: int,
        sandbox: str,
        context: str,
        function: str,
        arguments: str,
        directory: str,
        private: str,
        after: str = "",
    ) -> bool:
        """Makes one call, and reports it. Returns whether it has taken the next call's token."""
        variables, began = os.environ, time.monotonic()
        of_path, of_uid, of_attempt, of_sandbox = self._names
        variables[of_path], variables[of_uid] = path, uid
        if after:
            variables[self._of_after] = after
        variables[of_attempt] = str(attempt)
        variables[of_sandbox] = sandbox if directory else self._shared
        if directory and directory != sandbox:
            with contextlib.suppress(OSError):  # The call may not need it, and otherwise says what is wrong.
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
        whence = os.SEEK_CUR if ended - began < 0.001 else os.SEEK_END
        for stream in self._streams:
            if os.lseek(stream.descriptor, 0, whence):
                stream.hand_over(sandbox, private, uid)
        used = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before = self._cpu_seconds
        self._cpu_seconds = used[0] + used[1] + children[0] + children[1]
        goes_on = not problem and _take_token()
        line = f"{goes_on:d}\t{ended:.6f}\t{self._cpu_seconds - before:.3f}\t{used[2] >> 10}\t{packed}\t{problem}\n"
        data = line.encode(errors="backslashreplace")
        while data:
            data = data[os.write(RESULTS, data) :]
        return goes_on
