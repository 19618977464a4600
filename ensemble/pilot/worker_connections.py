"""Implements the pilot's end of the workers' connections."""

import asyncio
import contextlib
import hmac
import json
import logging
import os
import select
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ensemble.journal.disk import DISK
from ensemble.pilot import worker_news
from ensemble.worker import protocol
from ensemble.worker.probe import Probe

HEAD = ""
"""Stands for the node of the worker beside the pilot, which runs the launchers."""
TIMEOUT_VARIABLE = "ENSEMBLE_NODE_TIMEOUT"
_TIMEOUT_SECONDS = 60.0
# Time enough for a worker to end what an earlier pilot has left.
_HANDSHAKE_SECONDS = 30 + protocol.DYING_SECONDS
_MOST_BYTES_A_READ = 2**16
"""For more, each read would have the system map memory."""
_BEATING_SWITCH_SECONDS = 0.0001
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger(__name__)


def node_timeout() -> float:
    """Returns the seconds of silence after which a node is lost."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 86_400:
            return float(text)
    _log.warning("%s=%s is ignored: it has to be seconds, from 1 to 86400", TIMEOUT_VARIABLE, text)
    return _TIMEOUT_SECONDS


Arrivals = Sequence[tuple[str, Sequence[worker_news.News]]]
"""What workers have sent at about one time, each with its node."""


@dataclass(slots=True)
class _Link:
    node: str
    connection: socket.socket
    lines: protocol.Lines
    unsent: bytearray = field(default_factory=bytearray)
    missed: int = 0


class WorkerConnections:
    """Admits one worker a node, passes messages both ways, and reports a worker that hangs up or falls silent.

    The loop watches all admitted connections as one descriptor. A stream for each would cost more than all else
    that the pilot does for a task.
    """

    def __init__(
        self,
        nodes: Sequence[str],
        on_news: Callable[[Arrivals], None],
        on_lost: Callable[[str], None],
        is_suspended: Callable[[], bool] = lambda: False,
    ) -> None:
        self.probes: dict[str, Probe] = {}
        """By node, of all workers that have joined."""
        self.gpu_variables: dict[str, dict[str, str]] = {}
        self.addresses: dict[str, str] = {}
        self.notes: set[str] = set()
        self.admitting = True
        self.timeout = node_timeout()
        self.beat_seconds = self.timeout / protocol.BEATS_TO_LOSE_A_NODE
        self.nodes = nodes
        self._by_name = {node.partition(".")[0]: node for node in nodes} | {node: node for node in nodes}
        self._on_news, self._on_lost, self._is_suspended = on_news, on_lost, is_suspended
        self._secret = os.urandom(32)
        self._links: dict[str, _Link] = {}
        self._by_descriptor: dict[int, _Link] = {}
        self._epoll = select.epoll()
        self._listener: socket.socket | None = None
        self._jobs: set[asyncio.Task[None]] = set()
        self._closed = threading.Event()
        self._job_variables = {
            k: v
            for k, v in os.environ.items()
            if k.startswith(protocol.LAUNCHER_PREFIXES) and v.isprintable()
        }

    async def open(
        self,
        contact_file: Path,
        remote: bool,
        tag: int = 0,
        ended_jobs: Sequence[int] = (),
        release: Sequence[str] = (),
    ) -> None:
        """Begins to listen, and writes the contact file by which workers find the pilot."""
        address = await asyncio.to_thread(_address_towards, self.nodes) if remote else "127.0.0.1"
        self._listener = listener = socket.create_server((address or "", 0), backlog=4096)
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)
        asyncio.get_running_loop().add_reader(self._epoll, self._exchange)
        # In a thread, so that workers do not give up on a pilot that waits for the file system.
        threading.Thread(target=self._keep_beating, daemon=True).start()
        self._count_silence()
        contact = protocol.Contact(
            addresses=[address] if address else _own_addresses(),
            port=listener.getsockname()[1],
            secret=self._secret.hex(),
            tag=tag,
            ended_jobs=list(ended_jobs),
            beat_seconds=self.beat_seconds,
            release=list(release),
        )
        DISK.write_whole(contact_file, json.dumps(contact).encode(), mode=0o600)

    def stop_admitting(self) -> None:
        self.admitting = False
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def has(self, node: str) -> bool:
        return node in self._links

    @property
    def size(self) -> int:
        return len(self._links)

    def send(self, node: str, messages: Sequence[protocol.Order]) -> None:
        """Sends at once as much as the connection takes, and the rest when it can."""
        if (link := self._links.get(node)) is None:
            return
        data = _encode(messages) + b"\n"
        if link.unsent:
            link.unsent += data
        elif (size := _send(link.connection, data)) < len(data):
            link.unsent += data[size:]
            self._epoll.modify(link.connection, select.EPOLLIN | select.EPOLLOUT)

    def change_job_variables(self, changed: Mapping[str, str]) -> None:
        """Changes the batch system's variables for the tasks that start after each worker's next `Setup`."""
        self._job_variables.update(changed)
        for node in self._links:
            self.send(node, [protocol.Welcome(op="welcome", environment=self._job_variables)])

    def drop(self, node: str) -> None:
        """Closes a node's connection. Its worker, if that lives, ends its tasks and itself."""
        if link := self._links.pop(node, None):
            del self._by_descriptor[link.connection.fileno()]
            self._epoll.unregister(link.connection)
            link.connection.close()
            # Until admission ends a node has no tasks, and may get another worker.
            if node == HEAD or not self.admitting:
                self._on_lost(node)

    def expect_again(self, node: str) -> None:
        """Forgets the node's worker, since another is being started."""
        self.drop(node)
        self.probes.pop(node, None)

    def close(self) -> None:
        """Closes all connections, which tells the workers to end."""
        self.stop_admitting()
        self._closed.set()
        asyncio.get_running_loop().remove_reader(self._epoll)
        self._epoll.close()
        links, self._links = self._links, {}
        for link in links.values():
            link.connection.close()

    def _exchange(self) -> None:
        """Serves all connections that are ready, and passes their news on together."""
        arrivals, ended = [], []
        for descriptor, readiness in self._epoll.poll(0):
            link = self._by_descriptor[descriptor]
            if readiness & select.EPOLLOUT:
                del link.unsent[: _send(link.connection, link.unsent)]
                if not link.unsent:
                    self._epoll.modify(descriptor, select.EPOLLIN)
            try:
                data = link.connection.recv(_MOST_BYTES_A_READ)
            except BlockingIOError:
                continue
            except OSError:
                data = b""  # However a connection ends, its worker is lost.
            link.missed = 0
            if not data:
                ended.append(link.node)
            elif news := link.lines.feed(data):
                arrivals.append((link.node, news))
        if arrivals:
            self._on_news(arrivals)
        for node in ended:
            self.drop(node)

    def _keep_beating(self) -> None:
        usual = sys.getswitchinterval()
        while not self._closed.wait(self.beat_seconds):
            # After each beat this thread has to get Python's lock back. A busy loop would keep that for 5 ms, and
            # the last of 10,000 workers would give up on the pilot before its turn.
            sys.setswitchinterval(_BEATING_SWITCH_SECONDS)
            for link in self._links.copy().values():
                protocol.beat(link.connection)
            sys.setswitchinterval(usual)

    def _count_silence(self) -> None:
        """Drops the workers that have missed too many heartbeats.

        It counts in rounds of the loop and not by the clock, so time in which the pilot stood still is left
        out. So is a suspension that has stopped the workers only.
        """
        for node, link in list(self._links.items()):
            link.missed = 0 if self._is_suspended() else link.missed + 1
            if link.missed > protocol.BEATS_TO_LOSE_A_NODE:
                _log.warning("the worker on %s has been silent for %g s", node or "this host", self.timeout)
                self.drop(node)
        if not self._closed.is_set():
            asyncio.get_running_loop().call_later(self.beat_seconds, self._count_silence)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):  # None is left; or no descriptor is, and the worker waits.
            while True:
                job = asyncio.create_task(self._serve(listener.accept()[0]))
                self._jobs.add(job)
                job.add_done_callback(self._served)

    def _served(self, job: asyncio.Task[None]) -> None:
        self._jobs.discard(job)
        if not job.cancelled():
            job.result()  # A fault of the pilot's own goes to the loop's handler.

    async def _serve(self, connection: socket.socket) -> None:
        """Makes the handshake, and keeps the connection if its worker is admitted."""
        link = None
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
                address = connection.getpeername()[0]
                lines = worker_news.NewsLines()
                hello, *news = await asyncio.wait_for(self._greet(connection, lines), _HANDSHAKE_SECONDS)
                if (node := self._node_for(hello)) is not None:
                    self._epoll.register(connection, select.EPOLLIN)
                    link = _Link(node, connection, lines)
        finally:
            if link is None:
                connection.close()
        if link:
            self._admit(link, hello, address)
            if news:
                self._on_news([(link.node, news)])

    async def _greet(self, connection: socket.socket, lines: protocol.Lines) -> list[Any]:
        """Exchanges the proofs, and returns the worker's first messages. Raises `OSError` or `EOFError`."""
        loop, own = asyncio.get_running_loop(), os.urandom(protocol.CHALLENGE_BYTES)
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_sendall(connection, own)
        reply = b""
        while lacking := protocol.CHALLENGE_BYTES + protocol.PROOF_BYTES - len(reply):
            reply += await _receive(connection, lacking)
        theirs, answer = reply[: protocol.CHALLENGE_BYTES], reply[protocol.CHALLENGE_BYTES :]
        if not hmac.compare_digest(answer, protocol.proof(self._secret, "worker", own, theirs)):
            _log.warning("refused %s, which does not know the secret", connection.getpeername())
            raise ConnectionRefusedError
        await loop.sock_sendall(connection, protocol.proof(self._secret, "pilot", own, theirs))
        while not (messages := lines.feed(await _receive(connection, _MOST_BYTES_A_READ))):
            pass
        return messages

    def _node_for(self, hello: protocol.Hello) -> str | None:
        """Returns the worker's node, or None if it is turned away."""
        known = (
            self._by_name.get(name) or self._by_name.get(name.partition(".")[0]) for name in hello["names"]
        )
        node = next(filter(None, known), None) if hello["names"] else HEAD
        if node is None or self.has(node) or not self.admitting:
            _log.warning(
                "turned away a worker on %s: it is late, a second one, or on no node of the job",
                hello["names"],
            )
            return None
        return node

    def _admit(self, link: _Link, hello: protocol.Hello, address: str) -> None:
        node = link.node
        self._links[node] = self._by_descriptor[link.connection.fileno()] = link
        self.probes[node], self.addresses[node] = hello["probe"], address
        self.gpu_variables[node] = hello.get("gpu_variables", {})
        self.notes.add(hello["note"])
        self.send(node, [protocol.Welcome(op="welcome", environment=self._job_variables)])


def _send(connection: socket.socket, data: bytes | bytearray) -> int:
    """Returns how many of the bytes are done with."""
    try:
        return connection.send(data)
    except BlockingIOError:
        return 0
    except OSError:
        # The next read then finds its end, after whatever the worker has still sent.
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        return len(data)


async def _receive(connection: socket.socket, most: int) -> bytes:
    if data := await asyncio.get_running_loop().sock_recv(connection, most):
        return data
    raise EOFError


def _address_towards(nodes: Sequence[str]) -> str | None:
    """Returns this host's address on the network that leads to the job's other nodes."""
    here = socket.gethostname().partition(".")[0]
    others = [node for node in nodes if node.partition(".")[0] != here]
    if not others:
        return "127.0.0.1"
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((others[-1], 9))  # Sends nothing; it only makes the kernel choose a route.
        return str(route.getsockname()[0])
    return None


def _own_addresses() -> list[str]:
    import psutil  # Slow to import, and seldom needed.

    interfaces = psutil.net_if_addrs().values()
    found = [entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET]
    return sorted(found, key=lambda address: address.startswith("127."))
