"""Implements the worker's end of one pooled Python process. `ensemble.functions.warm` is the other."""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ensemble.worker import files
from ensemble.worker.file_calls import FileCall
from ensemble.worker.protocol import DefinePool, PlaceMessage, RunCall

_TARGETS = (203, 204, 205)
_UID, _SANDBOX, _PRIVATE = 0, 3, 8


class CallResult(NamedTuple):
    call: RunCall
    seconds: float
    usage: tuple[float, float]
    outcome: str
    problem: str


class PythonProcess:
    """Holds the pipes to one pooled process, and the calls that it has been sent."""

    def __init__(
        self, tag: int, key: tuple[object, ...], definition: DefinePool, place: PlaceMessage, spare: str
    ) -> None:
        self.tag, self.key, self.place, self.spare = tag, key, place, spare
        self.definition = definition
        self.calls: deque[RunCall] = deque()
        """The one that it makes, and those that are to follow."""
        self.began = self.since = time.monotonic()
        """When the first of `calls` began; when the process got its chunk, or fell idle."""
        self.mean_seconds = 1.0
        self.pid = self.calls_made = 0
        self.is_ending = False
        self.showing: FileCall | None = None
        """While a helper links its output to a call's sandbox, it gets no other call, whose output that would be."""
        self.unpinned = ""
        self._unread = b""
        self._all: list[int] = []
        try:
            for _ in _TARGETS:
                self._all += os.pipe2(os.O_CLOEXEC)
        except OSError:
            self.close()
            raise
        theirs, self._orders, self._tokens, self._new_tokens, self.results, their_results = self._all
        self.descriptors = list(zip((theirs, self._tokens, their_results), _TARGETS, strict=True))
        for end in (self._tokens, self.results):
            os.set_blocking(end, False)

    def send_calls(self, calls: list[RunCall]) -> None:
        """Sends a chunk of calls to an idle process. The chunk has to fit the pipe, so that this never blocks."""
        self.calls += calls
        self.since = time.monotonic()
        os.write(self._new_tokens, bytes(len(calls)))
        chunk = [self.place["variables"][self.definition["cpus_variable"]], [call["call"] for call in calls]]
        os.write(self._orders, json.dumps(chunk).encode() + b"\n")

    def recall(self, keep: int = 1) -> list[RunCall]:
        """Takes back and returns the calls that it has not begun, but for the first `keep`."""
        taken = 0
        if len(self.calls) > keep:
            with contextlib.suppress(BlockingIOError):
                taken = len(os.read(self._tokens, len(self.calls) - keep))
        return [self.calls.pop() for _ in range(taken)][::-1]

    def read(self) -> Iterator[tuple[CallResult, bool]]:
        """Yields the results that have arrived, each with whether the process has begun the next of `calls`."""
        try:
            *lines, self._unread = (self._unread + os.read(self.results, 2**20)).split(b"\n")
        except BlockingIOError:
            return
        for line in lines:
            goes_on, ended, cpu, peak, outcome, problem = line.decode().split("\t", 5)
            seconds = max(0, float(ended) - self.began)
            self.began = float(ended)
            if self.calls_made < 2:
                self.mean_seconds = min(seconds, self.mean_seconds)
            else:
                self.mean_seconds = 0.8 * self.mean_seconds + 0.2 * seconds
            self.calls_made += 1
            yield (
                CallResult(self.calls.popleft(), seconds, (float(cpu), int(peak)), outcome, problem),
                goes_on == "1",
            )

    def move_to(self, place: PlaceMessage) -> None:
        """Pins the process to the CPUs of another place.

        Libraries have started threads, and each has a mask of its own.
        """
        if (wanted := set(place["pin"])) and place["pin"] != self.place["pin"]:
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{self.pid}/task"):
                    with contextlib.suppress(OSError):
                        os.sched_setaffinity(int(thread), wanted)
                granted = os.sched_getaffinity(self.pid) == wanted
                self.unpinned = "" if granted else f"planned CPUs {','.join(map(str, place['pin']))}"
        self.place = place

    def close(self) -> None:
        for end in self._all:
            os.close(end)


def size_of(call: RunCall) -> int:
    """Returns at least the bytes that a call takes in a chunk.

    Only the names can hold characters that JSON escapes.
    """
    uid, path, _, sandbox, context, function, arguments, directory, private = call["call"][:9]
    after = "".join(call["call"][9:])
    return (
        len(json.dumps(uid + path + sandbox + directory + private + after))
        + len(context)
        + len(function)
        + len(arguments)
        + 58
    )


def set_output_aside(call: RunCall) -> None:
    """Renames the output of the attempt before this one."""
    outputs = _output_of(call)
    public = list(map(files.public_name, outputs)) if call["call"][_PRIVATE] else []
    for path in (*public, *outputs):
        with contextlib.suppress(OSError):
            os.replace(path, f"{path}.attempt-{call['call'][2] - 1}")


def show_output(spare: str, call: RunCall, has_ended: bool) -> None:
    """Puts what a process has written into the sandbox of its call. One that has ended loses its own files."""
    for source, target in zip((f"{spare}.out", f"{spare}.err"), _output_of(call), strict=True):
        with contextlib.suppress(OSError):
            if os.stat(source).st_size:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                # A link replaces nothing, should the process have moved the file itself just now.
                (os.replace if has_ended else os.link)(source, target)
                if call["call"][_PRIVATE]:
                    files.publish(target)
    if has_ended:
        remove_output(spare)


def remove_output(spare: str) -> None:
    """Removes the files that a process writes to. They are in the session, and in no task's sandbox."""
    for suffix in ("out", "err"):
        with contextlib.suppress(OSError):
            os.unlink(f"{spare}.{suffix}")


def _output_of(call: RunCall) -> tuple[str, str]:
    stem = f"{call['call'][_PRIVATE] or call['call'][_SANDBOX]}/{call['call'][_UID]}"
    return f"{stem}.out", f"{stem}.err"
