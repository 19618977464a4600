"""Writes the node's log, which takes the output of tasks that have no sandbox.

Each line starts with the task's uid, its attempt, and `out|` or `err|`.
"""

import contextlib
import os
import select

_PIECE_BYTES = 2**16
_TAIL_BYTES = 8192


def line_prefix(uid: str, attempt: int, stream: str) -> str:
    return f"{uid} {attempt} {stream}| "


class Pipe:
    __slots__ = ("descriptor", "prefix", "size", "tail", "unended")

    def __init__(self, descriptor: int, prefix: bytes) -> None:
        self.descriptor, self.prefix = descriptor, prefix
        self.unended = self.tail = b""
        self.size = 0


class Log:
    """Reads tasks' output from pipes, and appends it line by line to one file."""

    def __init__(self, poll: "select.poll") -> None:
        self.path = ""
        self.error: OSError | None = None
        self.written = 0
        """The bytes that this worker has added."""
        self._earlier = 0
        """The bytes of earlier jobs."""
        self._poll = poll
        self._file: int | None = None
        self._pipes: dict[int, Pipe] = {}

    def pipe(self, prefix: str) -> tuple[Pipe, int]:
        """Returns a new pipe into the log, with the end that the task writes to."""
        reading, writing = os.pipe2(os.O_CLOEXEC)
        pipe = self._pipes[reading] = Pipe(reading, prefix.encode())
        self._poll.register(reading, select.POLLIN)
        return pipe, writing

    def offsets_since(self, written: int) -> tuple[int, int]:
        """Returns between which offsets the lines are that have come since `written` had that value."""
        return self._earlier + written, self._earlier + self.written

    def on_readable(self, descriptor: int, events: int) -> None:
        if pipe := self._pipes.get(descriptor):
            if events & select.POLLIN:
                self._read(pipe)
            else:
                self._close(pipe)

    def finish(self, pipe: Pipe) -> None:
        """Reads what is left in a pipe, and closes it.

        A process that would not die may still hold the other end.
        """
        if self._pipes.get(pipe.descriptor) is pipe:
            os.set_blocking(pipe.descriptor, False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    if not self._read(pipe):
                        break
            self._close(pipe)

    def _read(self, pipe: Pipe) -> bool:
        if data := os.read(pipe.descriptor, _PIECE_BYTES):
            pipe.size += len(data)
            pipe.tail = (pipe.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            lines, newline, pipe.unended = (pipe.unended + data).rpartition(b"\n")
            if newline:
                self._write(pipe, lines)
            if len(pipe.unended) >= _PIECE_BYTES:
                self._write(pipe, pipe.unended)
                pipe.unended = b""
        return bool(data)

    def _close(self, pipe: Pipe) -> None:
        if pipe.unended:
            self._write(pipe, pipe.unended)
        del self._pipes[pipe.descriptor]
        self._poll.unregister(pipe.descriptor)
        os.close(pipe.descriptor)

    def _write(self, pipe: Pipe, lines: bytes) -> None:
        data = memoryview(pipe.prefix + lines.replace(b"\n", b"\n" + pipe.prefix) + b"\n")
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
            self.error = error
