"""The worker's loop: `worker CONTACT_FILE head|node`. It ends, with its tasks, when the pilot is gone."""

import hmac
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from ensemble.worker import family, protocol
from ensemble.worker.probe import probe
from ensemble.worker.processes import GRACE_SECONDS, Processes

_CONNECT_SECONDS = 60
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(arguments: Sequence[str]) -> int:
    family.adopt_orphans()
    try:
        connection = _connect(arguments[0])
    except OSError as error:
        print(f"the worker on {socket.gethostname()} cannot reach the pilot: {error}", file=sys.stderr)
        return 1
    worker = _Worker(connection)
    try:
        worker.serve([] if arguments[1] == "head" else _node_names())
    except OSError:
        pass  # The pilot is gone.
    finally:
        worker.end_tasks()
    return 0


def _node_names() -> list[str]:
    given = os.environ.get("ENSEMBLE_NODE") or os.environ.get("SLURMD_NODENAME")
    return [*([given] if given else []), socket.gethostname()]


def _connect(contact_file: str) -> socket.socket:
    deadline = time.monotonic() + _CONNECT_SECONDS
    pause = 0.1
    while True:
        errors = []
        try:
            with open(contact_file) as stream:
                contact: protocol.Contact = json.load(stream)
            for address in contact["addresses"]:
                try:
                    return _prove(socket.create_connection((address, contact["port"]), 10), contact)
                except OSError as error:
                    errors.append(f"{address}:{contact['port']}: {error}")
        except OSError as error:
            errors.append(str(error))
        if time.monotonic() > deadline:
            raise OSError("; ".join(errors))
        time.sleep(pause := min(2 * pause, 5))


def _prove(connection: socket.socket, contact: protocol.Contact) -> socket.socket:
    secret, own = bytes.fromhex(contact["secret"]), os.urandom(protocol.CHALLENGE_BYTES)
    connection.settimeout(30)
    theirs = _receive(connection, protocol.CHALLENGE_BYTES)
    connection.sendall(own + protocol.proof(secret, "worker", theirs, own))
    if not hmac.compare_digest(
        _receive(connection, protocol.PROOF_BYTES), protocol.proof(secret, "pilot", theirs, own)
    ):
        connection.close()
        raise OSError("what answers there does not know the session's secret")
    connection.settimeout(None)
    protocol.keep_alive(connection)
    return connection


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise OSError("the connection was closed")
        data += more
    return data


class _Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._processes = Processes()
        self._unread = bytearray()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Batch systems warn with USR2 and ALRM; what follows from that is the pilot's decision.
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def serve(self, names: list[str]) -> None:
        note = os.environ.pop("ENSEMBLE_WORKER_NOTE", "")
        self._send([protocol.Hello(op="hello", names=names, probe=probe(), note=note)])
        link = self._connection.fileno()
        while True:
            ready = select.select([link, self._signals], [], [], self._processes.enforce())[0]
            caught = os.read(self._signals, 65536) if self._signals in ready else b""
            ended = list(self._processes.reap())
            if link in ready:
                if not (data := self._connection.recv(2**20)):
                    return
                self._unread += data
                if b"\n" in data:
                    *lines, self._unread = self._unread.split(b"\n")
                    ended += [
                        end for line in lines for message in json.loads(line) if (end := self._obey(message))
                    ]
            if ended:
                self._send(ended)
            if any(number in caught for number in _ENDING_SIGNALS):
                return

    def end_tasks(self) -> None:
        self._processes.stop()
        deadline = time.monotonic() + GRACE_SECONDS + 1
        while self._processes and time.monotonic() < deadline:
            if select.select([self._signals], [], [], self._processes.enforce())[0]:
                os.read(self._signals, 65536)
            list(self._processes.reap())
        family.end_all()

    def _obey(self, message: Any) -> protocol.Ended | None:
        if message["op"] == "start":
            return self._processes.start(message)
        if message["op"] == "stop":
            self._processes.stop(message["id"])
        elif message["op"] == "welcome":
            own = {k: v for k, v in os.environ.items() if not k.startswith(protocol.LAUNCHER_PREFIXES)}
            self._processes.environment = own | message["environment"]
        return None

    def _send(self, messages: Sequence[protocol.Hello | protocol.Ended]) -> None:
        self._connection.sendall(json.dumps(messages).encode() + b"\n")
