"""Runs helpers: forked copies of the worker, which do for it whatever can wait for a file system.

A call on a stalled file system does not return, and the worker's loop has to go on. A thread would not do:
Python holds its global lock while it starts a process, the working directory and open files are shared by all
threads, and a thread cannot be killed.
"""

import gc
import os
import pickle
import select
import signal
import socket
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ensemble.worker import process_tree
from ensemble.worker.affinity import Affinity
from ensemble.worker.protocol import PlaceMessage

_IDLE_SECONDS = 2
# The C library never frees a variable that has been set, and each start sets some.
_MOST_REQUESTS = 2000
_MOST_DESCRIPTORS = 8
_RIGHTS_BYTES = socket.CMSG_SPACE(_MOST_DESCRIPTORS * array("i").itemsize)
_HEADER_BYTES = 8
# Python ignores some of these, as may the user's shell. A program inherits that, but not a handler.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)


class Helper:
    """Holds the worker's end of one helper."""

    place: PlaceMessage | None = None
    """That of the last task that it has started."""
    requests: int = 0
    on_answer: Callable[[Any], None] | None = None

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid, self.channel, self.affinity = pid, channel, Affinity(pid)


class Helpers:
    """Keeps the helpers of one worker.

    Each works on one request at a time, and ends when it has been idle for a while.
    """

    def __init__(self, poll: "select.poll", start: Callable[..., object], kept: Sequence[int] = ()) -> None:
        """Helpers inherit `start`, with all that it refers to, so a request need not carry that.

        Of the worker's descriptors, they have only the `kept` ones.
        """
        self._poll, self._start, self._kept = poll, start, kept
        self._by_pid: dict[int, Helper] = {}
        self._by_descriptor: dict[int, Helper] = {}
        self._idle: dict[Helper, float] = {}
        """Since when, the longest idle first."""

    def __contains__(self, pid: int) -> bool:
        return pid in self._by_pid

    @property
    def pause(self) -> float | None:
        return _IDLE_SECONDS if self._idle else None

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def take(self, cpus: Sequence[int] = ()) -> Helper:
        """Returns an idle helper, if possible one that is on these CPUs already, or else a new one."""
        if not self._idle:
            return self.fork()
        matching = (helper for helper in reversed(self._idle) if helper.affinity.wanted == cpus)
        helper = next(matching, None) or next(reversed(self._idle))
        del self._idle[helper]
        return helper

    def fork(self) -> Helper:
        """Returns a new helper. Raises OSError if there is no room for one."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if not pid:
                _serve(theirs.detach(), self._start, self._kept)
        helper = self._by_pid[pid] = self._by_descriptor[ours.fileno()] = Helper(pid, ours)
        self._poll.register(ours, select.POLLIN)
        return helper

    def ask(
        self,
        helper: Helper,
        function: Callable[..., object] | None,
        arguments: Sequence[object],
        on_answer: Callable[[Any], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        """Has the helper call a module's function, or with None, `start`. Copies of `descriptors` come last.

        `on_answer` gets the result; or None, if the helper has died or has turned into another program.
        """
        try:
            _send(helper.channel, (function, arguments), descriptors)
        except OSError:
            self.kill(helper)
            raise
        helper.requests += 1
        helper.on_answer = on_answer

    def count_request(self, pid: int) -> None:
        """Notes that a helper has gone on to another task by itself."""
        self._by_pid[pid].requests += 1

    def on_readable(self, descriptor: int) -> None:
        """Takes an answer, if this descriptor is a helper's."""
        if (helper := self._by_descriptor.get(descriptor)) is None:
            return
        try:
            answer, _ = _receive(helper.channel)
        except (EOFError, OSError):
            self._hang_up(helper)
            return
        on_answer, helper.on_answer = helper.on_answer, None
        if helper.requests < _MOST_REQUESTS:
            self._idle[helper] = time.monotonic()
        else:
            self._hang_up(helper)
        if isinstance(answer, Exception):
            raise RuntimeError("a helper of the worker has met an error") from answer
        if on_answer:
            on_answer(answer)

    def dismiss(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Ends the helpers that have been idle for so long."""
        latest = time.monotonic() - idle_seconds
        while self._idle and self._idle[helper := next(iter(self._idle))] <= latest:
            self._hang_up(helper)

    def use_up(self) -> None:
        """Sees to it that none of the present helpers gets another request."""
        self.dismiss(idle_seconds=0)
        for helper in self._by_pid.values():
            helper.requests = _MOST_REQUESTS

    def kill(self, helper: Helper) -> None:
        """Ends a helper whose answer is no longer wanted."""
        helper.on_answer = None
        self._hang_up(helper)
        process_tree.send([helper.pid], signal.SIGKILL)

    def forget(self, pid: int) -> None:
        """Drops a process that has been reaped or given up, if it was a helper."""
        if helper := self._by_pid.pop(pid, None):
            self._hang_up(helper)

    def _hang_up(self, helper: Helper) -> None:
        if self._by_descriptor.pop(helper.channel.fileno(), None):
            self._idle.pop(helper, None)
            self._poll.unregister(helper.channel)
            helper.channel.close()
            if helper.on_answer:
                helper.on_answer(None)


def _serve(descriptor: int, start: Callable[..., object], kept: Sequence[int]) -> NoReturn:
    """Answers requests until the worker hangs up, and then exits. This is all that a helper does."""
    try:
        channel = _detach_from_worker(descriptor, kept)
        while True:
            (function, arguments), descriptors = _receive(channel)
            try:
                answer = (function or start)(*arguments, *descriptors)
            except Exception as error:
                answer = error
            _send(channel, answer)
    finally:
        os._exit(0)


def _detach_from_worker(descriptor: int, kept: Sequence[int]) -> socket.socket:
    """Leaves the worker's session and closes its files. Returns the channel, under a low number."""
    signal.set_wakeup_fd(-1)
    for number in _RESET_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    gc.freeze()  # A collection would copy every page that it shares with the worker.
    # Without a new C library, `os.closerange` makes a system call for each number up to the limit.
    for each in map(int, os.listdir("/proc/self/fd")):
        if each > 2 and each != descriptor and each not in kept:
            with suppress(OSError):
                os.close(each)
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    channel = socket.socket(fileno=os.dup(descriptor))
    os.close(descriptor)
    return channel


def _send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    body = pickle.dumps(message)
    data = len(body).to_bytes(_HEADER_BYTES, "little") + body
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
    if (sent := channel.sendmsg([data], rights)) < len(data):
        channel.sendall(data[sent:])


def _receive(channel: socket.socket) -> tuple[Any, Sequence[int]]:
    descriptors = array("i")
    first, rights, _, _ = channel.recvmsg(2**14, _RIGHTS_BYTES, socket.MSG_CMSG_CLOEXEC)
    for _, _, numbers in rights:
        descriptors.frombytes(numbers)
    data = bytearray(first)
    while len(data) < _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES], "little"):
        if not (more := channel.recv(2**16)):
            raise EOFError
        data += more
    return pickle.loads(data[_HEADER_BYTES:]), descriptors
