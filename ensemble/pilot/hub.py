"""The pilot's end of the workers' connections."""

import asyncio
import contextlib
import hmac
import json
import logging
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ensemble.session.directory import write_whole
from ensemble.worker import protocol
from ensemble.worker.probe import Probe

HEAD = ""
"""Stands for the node of the worker beside the pilot, which runs the launchers."""
_HANDSHAKE_SECONDS = 30
_log = logging.getLogger(__name__)


class Hub:
    def __init__(
        self,
        nodes: Sequence[str],
        on_ended: Callable[[protocol.Ended], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.probes: dict[str, Probe] = {}
        """By node, of all workers that have joined."""
        self.notes: set[str] = set()
        self.admitting = True
        self._nodes = nodes
        self._by_name = {node.partition(".")[0]: node for node in nodes} | {node: node for node in nodes}
        self._on_ended, self._on_lost = on_ended, on_lost
        self._secret = os.urandom(32)
        self._links: dict[str, asyncio.StreamWriter] = {}
        self._server: asyncio.Server | None = None

    async def open(self, contact_file: Path, remote: bool) -> None:
        address = await asyncio.to_thread(_address_towards, self._nodes) if remote else "127.0.0.1"
        listener = socket.create_server((address or "", 0), backlog=4096)
        self._server = await asyncio.start_server(self._serve, sock=listener, limit=2**28, backlog=4096)
        addresses = [address] if address else _own_addresses()
        contact = protocol.Contact(
            addresses=addresses, port=listener.getsockname()[1], secret=self._secret.hex()
        )
        write_whole(contact_file, json.dumps(contact).encode(), mode=0o600)

    def stop_admitting(self) -> None:
        self.admitting = False
        if self._server:
            self._server.close()

    def has(self, node: str) -> bool:
        return node in self._links

    def send(self, node: str, messages: Sequence[protocol.Start | protocol.Stop | protocol.Welcome]) -> None:
        if link := self._links.get(node):
            link.write(msgspec.json.encode(messages) + b"\n")

    def close(self) -> None:
        """The workers take this as the word to end."""
        self.stop_admitting()
        links, self._links = self._links, {}
        for link in links.values():
            link.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        node = None
        try:
            node = await asyncio.wait_for(self._admit(reader, writer), _HANDSHAKE_SECONDS)
            while node is not None and (line := await reader.readline()).endswith(b"\n"):
                for message in json.loads(line):
                    self._on_ended(message)
        except (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # However a connection ends, its worker is lost.
        finally:
            writer.close()
            if node is not None and self._links.pop(node, None) is not None:
                self._on_lost(node)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str | None:
        own = os.urandom(protocol.CHALLENGE_BYTES)
        writer.write(own)
        theirs = await reader.readexactly(protocol.CHALLENGE_BYTES)
        answer = await reader.readexactly(protocol.PROOF_BYTES)
        if not hmac.compare_digest(answer, protocol.proof(self._secret, "worker", own, theirs)):
            _log.warning("refused %s, which does not know the secret", writer.get_extra_info("peername"))
            return None
        writer.write(protocol.proof(self._secret, "pilot", own, theirs))
        protocol.keep_alive(writer.get_extra_info("socket"))
        hello: Any = json.loads(await reader.readuntil())[0]
        known = (
            self._by_name.get(name) or self._by_name.get(name.partition(".")[0]) for name in hello["names"]
        )
        node = next(filter(None, known), None) if hello["names"] else HEAD
        if node is None or node in self.probes or not self.admitting:
            _log.warning(
                "turned away a worker on %s: it is late, a second one, or on no node of the job",
                hello["names"],
            )
            return None
        self._links[node], self.probes[node] = writer, hello["probe"]
        self.notes.add(hello["note"])
        job = {
            k: v
            for k, v in os.environ.items()
            if k.startswith(protocol.LAUNCHER_PREFIXES) and v.isprintable()
        }
        self.send(node, [protocol.Welcome(op="welcome", environment=job)])
        return node


def _address_towards(nodes: Sequence[str]) -> str | None:
    """This host's address on the network that leads to the job's other nodes."""
    here = socket.gethostname().partition(".")[0]
    others = [node for node in nodes if node.partition(".")[0] != here]
    if not others:
        return "127.0.0.1"
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((others[-1], 9))  # Sends nothing; it only makes the kernel choose a route.
        return str(route.getsockname()[0])
    return None


def _own_addresses() -> list[str]:
    interfaces = psutil.net_if_addrs().values()
    found = [entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET]
    return sorted(found, key=lambda address: address.startswith("127."))
