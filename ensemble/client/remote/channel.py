"""Carries messages and files over a pair of descriptors, and notices when the other end has gone silent."""

import contextlib
import json
import os
import queue
import select
import stat
import struct
import threading
from collections.abc import Callable
from typing import BinaryIO, TypeVar

import msgspec

from ensemble.client.remote import trees
from ensemble.client.remote.messages import Data, End, Failure, File, Message, Ping
from ensemble.exceptions import Refused

PING_SECONDS = 5.0
CHUNK_BYTES = 2**18
_TICK_SECONDS = 0.25
_LENGTHS = struct.Struct(">II")
"""Begins a frame: the bytes of its message, which is JSON, and of its payload."""
_LONGEST_MESSAGE = 2**29
_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}
_GARBLED = "something else has written into it"
_Message = TypeVar("_Message", bound=Message)


class ConnectionLost(Exception):
    """The other end cannot be reached any more. The text says how that showed."""


class Channel:
    """Is one end of the connection. Any thread may send; one at a time receives."""

    def __init__(self, reading: int, writing: BinaryIO, patience: float, unread: bytes = b"") -> None:
        """`patience` is the seconds of silence after which the connection is lost. `unread` has been read already."""
        self._reading, self._writing, self._patience = reading, writing, patience
        self._unread = bytearray(unread)
        self._inbox: queue.Queue[tuple[Message, bytes] | None] = queue.Queue(32)
        self._lock, self._lost = threading.Lock(), threading.Event()
        self._why_lost = "it was closed"
        self._failure = ""
        os.set_blocking(writing.fileno(), False)
        for work in (self._listen, self._ping):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Sends a message. Raises `ConnectionLost`, or `Refused` if the other end has reported a failure."""
        # Not by msgspec, which refuses names that are not UTF-8.
        text = json.dumps(msgspec.to_builtins(message)).encode()
        rest = memoryview(_LENGTHS.pack(len(text), len(payload)) + text + payload)
        with self._lock:
            while rest:
                if self._failure:
                    raise Refused(self._failure)
                if self._lost.is_set():
                    raise ConnectionLost(self._why_lost)
                try:
                    rest = rest[os.write(self._writing.fileno(), rest) :]
                except BlockingIOError:
                    select.select([], [self._writing], [], _TICK_SECONDS)
                except OSError:
                    self._lost.set()

    def send_if_possible(self, message: Message, payload: bytes = b"") -> None:
        with contextlib.suppress(ConnectionLost, Refused):
            self.send(message, payload)

    def receive(self) -> tuple[Message, bytes]:
        """Returns the next message and its payload. It raises as `send` does."""
        while True:
            # In short waits, since a signal that reaches another thread would not end a long one.
            with contextlib.suppress(queue.Empty):
                item = self._inbox.get(timeout=_TICK_SECONDS)
                break
        if item is None:
            self._inbox.put(None)
            raise ConnectionLost(self._why_lost)
        if isinstance(item[0], Failure):
            raise Refused(item[0].text)
        return item

    def expect(self, kind: type[_Message]) -> _Message:
        message, _ = self.receive()
        if not isinstance(message, kind):
            raise ConnectionLost(_GARBLED)
        return message

    def ask(self, request: Message, answer: type[_Message]) -> _Message:
        self.send(request)
        return self.expect(answer)

    def send_file(self, name: str, path: str, stamp: str = "") -> str:
        """Sends a regular file. Returns what has kept it from being read whole, which the other end is told too.

        With a `stamp`, it is a problem if the file has another. Without, one that grows is sent as it was at first.
        """
        problem, has_begun = "", False
        try:
            # Or the opening of a named pipe would wait for a writer.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
                if not stat.S_ISREG((status := os.fstat(stream.fileno())).st_mode):
                    raise OSError(0, "it is no plain file")
                self.send(File(name, status.st_mode & 0o777, status.st_mtime_ns))
                has_begun, left = True, status.st_size
                while left and (chunk := stream.read(min(left, CHUNK_BYTES))):
                    self.send(Data(), chunk)
                    left -= len(chunk)
                if left or stamp not in ("", trees.stamp_of(os.fstat(stream.fileno()))):
                    problem = "it has changed while it was read"
        except OSError as error:
            problem = error.strerror or str(error)
        if not has_begun:
            self.send(File(name))
        self.send(End(problem))
        return problem

    def send_bytes(self, name: str, data: bytes) -> None:
        self.send(File(name))
        for start in range(0, len(data), CHUNK_BYTES):
            self.send(Data(), data[start : start + CHUNK_BYTES])
        self.send(End())

    def receive_content(self, write: Callable[[bytes], object]) -> str:
        """Hands on the data that follow a `File`, and returns the sender's problem with it, if any."""
        while True:
            message, payload = self.receive()
            if isinstance(message, End):
                return message.problem
            if not isinstance(message, Data):
                raise ConnectionLost(_GARBLED)
            write(payload)

    def close(self) -> None:
        """Tells the other end that nothing more will come."""
        self._lost.set()
        with self._lock:
            self._writing.close()

    def _ping(self) -> None:
        while not self._lost.wait(PING_SECONDS):
            self.send_if_possible(Ping())

    def _listen(self) -> None:
        try:
            while True:
                message, payload = self._next_frame()
                if isinstance(message, Failure):
                    self._failure = message.text
                if not isinstance(message, Ping):
                    self._inbox.put((message, payload))
        except ConnectionLost as error:
            self._why_lost = str(error)
        finally:
            self._lost.set()
            self._inbox.put(None)

    def _next_frame(self) -> tuple[Message, bytes]:
        of_text, of_payload = _LENGTHS.unpack(self._take(_LENGTHS.size))
        if of_text > _LONGEST_MESSAGE or of_payload > 4 * CHUNK_BYTES:
            raise ConnectionLost(_GARBLED)
        try:
            fields = json.loads(self._take(of_text))
            return msgspec.convert(fields, _KINDS[fields["message"]]), self._take(of_payload)
        except (ValueError, LookupError, TypeError, msgspec.ValidationError):
            raise ConnectionLost(_GARBLED) from None

    def _take(self, size: int) -> bytes:
        # Silence is counted in ticks. By a clock, a process that was stopped for a while would blame the other end.
        silent = 0.0
        while len(self._unread) < size:
            try:
                if not select.select([self._reading], [], [], _TICK_SECONDS)[0]:
                    if (silent := silent + _TICK_SECONDS) >= self._patience:
                        raise ConnectionLost(f"nothing has come for {self._patience:g} s")
                elif data := os.read(self._reading, CHUNK_BYTES):
                    self._unread += data
                    silent = 0
                else:
                    raise ConnectionLost("it was closed")
            except BlockingIOError:
                continue
            except OSError as error:
                raise ConnectionLost(error.strerror) from None
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken
