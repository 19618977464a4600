"""Implements the worker's end of its connection to the pilot."""

import contextlib
import hmac
import json
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from ensemble.worker import protocol

_CONNECT_SECONDS = 60
_STUCK_BEATS = 30 * protocol.BEATS_TO_LOSE_A_NODE


def connect(contact_file: str) -> tuple[socket.socket, protocol.Contact]:
    """Connects to the pilot that the file names, trying for a minute.

    Returns the connection and the file's content.
    """
    deadline = time.monotonic() + _CONNECT_SECONDS
    pause = 0.1
    while True:
        errors = []
        try:
            with open(contact_file) as stream:
                contact: protocol.Contact = json.load(stream)
            for address in contact["addresses"]:
                try:
                    # As text, even an IP address would load the codec for international names.
                    connection = socket.create_connection((address.encode(), contact["port"]), 10)  # type: ignore[arg-type]
                    return _authenticate(connection, contact), contact
                except OSError as error:
                    errors.append(f"{address}:{contact['port']}: {error}")
        except OSError as error:
            errors.append(str(error))
        if time.monotonic() > deadline:
            raise OSError("; ".join(errors))
        time.sleep(pause := min(2 * pause, 5))


class Link:
    """Carries messages and heartbeats between the worker and the pilot.

    It never blocks. Its methods raise `OSError` once the pilot is gone.
    """

    def __init__(self, connection: socket.socket, beat_seconds: float) -> None:
        self.connection, self._beat_seconds = connection, beat_seconds
        self.unsent = bytearray()
        self._lines = protocol.Lines()
        self._next_tick = time.monotonic() + beat_seconds
        self._missed = self._beats_since_tick = 0
        connection.setblocking(False)
        # In a thread, since a shared file system can hold up the loops of all workers for minutes.
        self._threaded = False
        with contextlib.suppress(RuntimeError):  # The process limit.
            threading.Thread(target=self._keep_beating, daemon=True).start()
            self._threaded = True

    @property
    def pause(self) -> float:
        return self._next_tick - time.monotonic()

    def send(self, messages: Sequence[protocol.News | protocol.Hello | protocol.TakenPorts]) -> None:
        if messages:
            self.unsent += json.dumps(messages).encode() + b"\n"
        if self.unsent:
            with contextlib.suppress(BlockingIOError):
                del self.unsent[: self.connection.send(self.unsent)]

    def receive(self) -> list[Any]:
        try:
            data = self.connection.recv(2**16)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError
        self._missed = 0
        return self._lines.feed(data)

    def tick(self) -> bool:
        """Returns True once a beat, and raises `TimeoutError` if the pilot has been silent for too many.

        Silence is counted in these, so time in which this worker stood still is left out.
        """
        if self.pause > 0:
            return False
        self._next_tick = time.monotonic() + self._beat_seconds
        self._missed += 1
        self._beats_since_tick = 0
        if self._missed > protocol.BEATS_TO_LOSE_THE_PILOT:
            raise TimeoutError
        if not self._threaded:
            protocol.beat(self.connection)
        return True

    def _keep_beating(self) -> None:
        while True:
            time.sleep(self._beat_seconds)
            self._beats_since_tick += 1
            if self._beats_since_tick < _STUCK_BEATS:
                protocol.beat(self.connection)


def _authenticate(connection: socket.socket, contact: protocol.Contact) -> socket.socket:
    secret, own = bytes.fromhex(contact["secret"]), os.urandom(protocol.CHALLENGE_BYTES)
    connection.settimeout(30)
    theirs = _receive(connection, protocol.CHALLENGE_BYTES)
    connection.sendall(own + protocol.proof(secret, "worker", theirs, own))
    if not hmac.compare_digest(
        _receive(connection, protocol.PROOF_BYTES), protocol.proof(secret, "pilot", theirs, own)
    ):
        connection.close()
        raise OSError("what answers there does not know the session's secret")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise OSError("the connection was closed")
        data += more
    return data
