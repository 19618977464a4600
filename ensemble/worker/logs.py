"""Writes the node's log, which takes the output of tasks that have no sandbox.

Each line starts with the task's uid, its attempt, and `out|` or `err|`.
"""

import contextlib
import os
import select

from ensemble.worker import files

_PIECE_BYTES = 2**16
_TAIL_BYTES = 8192


def line_prefix(uid: str, attempt: int, stream: str) -> str:
    return f"{uid} {attempt} {stream}| "


class Stream:
    """Holds the state of one task's stdout or stderr."""

    __slots__ = ("descriptor", "prefix", "size", "tail", "unended")

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix.encode()
        self.descriptor: int | None = None
        """Its pipe, while the worker itself reads that."""
        self.unended = self.tail = b""
        self.size = 0


class Log:
    """Takes tasks' output from pipes or from helpers, and appends it line by line to one file."""

    def __init__(self, poll: "select.poll") -> None:
        self.path = ""
        self.lack_of_space = ""
        """The system's words, if there has been no room for the log."""
        self.written = 0
        """The bytes that this worker has added."""
        self._earlier = 0
        """The bytes of earlier jobs."""
        self._poll = poll
        self._file: int | None = None
        self._pipes: dict[int, Stream] = {}

    def follow(self, stream: Stream, descriptor: int) -> None:
        """Reads the stream from this pipe from now on, and closes that in the end."""
        stream.descriptor, self._pipes[descriptor] = descriptor, stream
        self._poll.register(descriptor, select.POLLIN)

    def offsets_since(self, written: int) -> tuple[int, int]:
        """Returns between which offsets the lines are that have come since `written` had that value."""
        return self._earlier + written, self._earlier + self.written

    def on_readable(self, descriptor: int, events: int) -> None:
        if stream := self._pipes.get(descriptor):
            if events & select.POLLIN:
                self.add(stream, os.read(descriptor, _PIECE_BYTES))
            else:
                self._close(stream)

    def add(self, stream: Stream, data: bytes) -> None:
        stream.size += len(data)
        stream.tail = (stream.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        lines, newline, stream.unended = (stream.unended + data).rpartition(b"\n")
        if newline:
            self._write(stream, lines)
        if len(stream.unended) >= _PIECE_BYTES:
            self._write(stream, stream.unended)
            stream.unended = b""

    def finish(self, stream: Stream) -> None:
        """Writes what is left of a stream, and closes its pipe.

        A process that would not die may still hold the other end.
        """
        if stream.descriptor is not None:
            os.set_blocking(stream.descriptor, False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    if not (data := os.read(stream.descriptor, _PIECE_BYTES)):
                        break
                    self.add(stream, data)
        self._close(stream)

    def _close(self, stream: Stream) -> None:
        if stream.unended:
            self._write(stream, stream.unended)
            stream.unended = b""
        if stream.descriptor is not None:
            del self._pipes[stream.descriptor]
            self._poll.unregister(stream.descriptor)
            os.close(stream.descriptor)
            stream.descriptor = None

    def _write(self, stream: Stream, lines: bytes) -> None:
        data = memoryview(stream.prefix + lines.replace(b"\n", b"\n" + stream.prefix) + b"\n")
        try:
            if self._file is None:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                self._earlier = os.lseek(self._file, 0, os.SEEK_END)
            while data:
                size = os.write(self._file, data)
                self.written += size
                data = data[size:]
        except OSError as error:
            if error.errno in files.FULL:
                self.lack_of_space = str(error.strerror)
