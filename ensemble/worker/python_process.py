"""Implements the worker's end of one pooled Python process. `ensemble.functions.warm` is the other."""

import contextlib
import os
import time
from collections import deque

from ensemble.worker import files
from ensemble.worker.file_calls import FileCall
from ensemble.worker.protocol import DefinePool, PlaceMessage
from ensemble.worker.python_chunks import Call, Chunks

_TARGETS = (203, 204, 205)

CallResult = tuple[Call, float, tuple[float, int], str, str, bool]
"""A call, with its seconds, usage, outcome and problem, and whether its process has begun the next one."""


class PythonProcess:
    """Holds the pipes to one pooled process, and the calls that it has been sent."""

    def __init__(
        self, tag: int, key: tuple[object, ...], definition: DefinePool, place: PlaceMessage, spare: str
    ) -> None:
        self.tag, self.key, self.place, self.spare = tag, key, place, spare
        self.definition = definition
        self.calls: deque[Call] = deque()
        """The one that it makes, and those that are to follow."""
        self.began = self.since = time.monotonic()
        """When the first of `calls` began; when the process got its chunk, or fell idle."""
        self.chunks = Chunks()
        self.pid = 0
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

    def send_calls(self, calls: list[Call]) -> list[Call]:
        """Sends a chunk of calls to an idle process, and never blocks. Returns those that do not fit the pipe."""
        line, sent = self.chunks.line(self.place["variables"][self.definition["cpus_variable"]], calls)
        self.calls += calls[:sent]
        self.since = time.monotonic()
        os.write(self._new_tokens, bytes(sent))
        os.write(self._orders, line)
        return calls[sent:]

    def recall(self, keep: int = 1) -> list[Call]:
        """Takes back and returns the calls that it has not begun, but for the first `keep`."""
        taken = 0
        if len(self.calls) > keep:
            with contextlib.suppress(BlockingIOError):
                taken = len(os.read(self._tokens, len(self.calls) - keep))
        return [self.calls.pop() for _ in range(taken)][::-1]

    def read(self) -> list[CallResult]:
        """Returns the results that have arrived. The process has gone on after all of them but perhaps the last."""
        try:
            whole, _, self._unread = (self._unread + os.read(self.results, 2**16)).rpartition(b"\n")
        except BlockingIOError:
            return []
        if not whole:
            return []
        results, began = [], self.began
        for line in whole.decode().split("\n"):
            goes_on, text, cpu, peak, outcome, problem = line.split("\t", 5)
            seconds = (ended := float(text)) - began
            began = ended
            usage = float(cpu), int(peak)
            results.append((self.calls.popleft(), max(seconds, 0), usage, outcome, problem, goes_on == "1"))
        self.chunks.note(len(results), max(began - self.began, 0))
        self.began = began
        return results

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


def attempt_of(call: Call) -> int:
    return call.order["setting"][2]


def set_output_aside(outputs: tuple[str, str], is_private: bool, attempt: int) -> None:
    """Renames the output of the attempt before this one."""
    public = list(map(files.public_name, outputs)) if is_private else []
    for path in (*public, *outputs):
        with contextlib.suppress(OSError):
            os.replace(path, f"{path}.attempt-{attempt - 1}")


def show_output(spare: str, outputs: tuple[str, str], is_private: bool, has_ended: bool) -> None:
    """Puts what a process has written into the sandbox of its call. One that has ended loses its own files."""
    for source, target in zip((f"{spare}.out", f"{spare}.err"), outputs, strict=True):
        with contextlib.suppress(OSError):
            if os.stat(source).st_size:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                # A link replaces nothing, should the process have moved the file itself just now.
                (os.replace if has_ended else os.link)(source, target)
                if is_private:
                    files.publish(target)
    if has_ended:
        remove_output(spare)


def remove_output(spare: str) -> None:
    """Removes the files that a process writes to. They are in the session, and in no task's sandbox."""
    for suffix in ("out", "err"):
        with contextlib.suppress(OSError):
            os.unlink(f"{spare}.{suffix}")


def output_of(call: Call, shared: str) -> tuple[tuple[str, str], bool]:
    """Returns the paths of a call's stdout and stderr, and whether they are in a private directory."""
    _, _, _, sandbox, _, _, _, private, _ = call.order["setting"]
    stem = f"{private or sandbox or f'{shared}/{call.uid}'}/{call.uid}"
    return (f"{stem}.out", f"{stem}.err"), bool(private)
