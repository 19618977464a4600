"""Carries what helpers have to tell while they run tasks. The worker reads that in batches, without waking for each."""

import contextlib
import marshal
import os
import signal
import socket
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

BEGAN, OUTPUT, EXITED, SUCCEEDED, REPORT, LEFT_PROCESSES = range(6)
"""The kinds of notes. `Processes._catch_up` shows their fields."""
MOST_BYTES = 2**16
"""Of one message on a `packet_pair`."""
_RIGHTS_BYTES = socket.CMSG_SPACE(2 * array("i").itemsize)
_BUFFER_BYTES = 2**19
"""Linux doubles this, and counts more than `_NOTE_BYTES` of its own for each message."""
_NOTE_BYTES = 256


def packet_pair() -> tuple[socket.socket, socket.socket]:
    """Returns a sender and a receiver that does not block. Many processes can share each, since messages stay whole."""
    sender, receiver = socket.socketpair(type=socket.SOCK_SEQPACKET)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)  # Or as much as the system allows.
    receiver.setblocking(False)
    return sender, receiver


class Progress:
    """Holds one socket for the notes of all helpers, which inherit this object."""

    def __init__(self) -> None:
        self.sender, self._receiver = packet_pair()
        self._worker = os.getpid()

    def post(self, note: tuple[Any, ...], urgent: bool = False, descriptors: Sequence[int] = ()) -> None:
        """Sends a note from a helper. It wakes the worker only if it is `urgent`, or if the socket is full."""
        data = [marshal.dumps(note)]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        try:
            self.sender.sendmsg(data, rights, socket.MSG_DONTWAIT)
        except BlockingIOError:
            self._wake_worker()
            self.sender.sendmsg(data, rights)
        if urgent:
            self._wake_worker()

    def read(self) -> Iterator[tuple[tuple[Any, ...], Sequence[int]]]:
        """Yields the notes that have come, each with its descriptors."""
        # More than the socket holds, but a task that writes without end must not hold up the loop.
        allowance = 4 * _BUFFER_BYTES
        with contextlib.suppress(BlockingIOError):
            while allowance > 0:
                data, rights, _, _ = self._receiver.recvmsg(MOST_BYTES, _RIGHTS_BYTES)
                allowance -= len(data) + _NOTE_BYTES
                yield marshal.loads(data), array("i", rights[0][2]) if rights else ()
            self._wake_worker()

    def _wake_worker(self) -> None:
        os.kill(self._worker, signal.SIGCHLD)
