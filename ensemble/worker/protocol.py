"""How a worker and the pilot talk.

Each side sends a random challenge, and answers the other's with a keyed hash. All of that has a fixed
size, so nothing from a stranger is ever parsed. After it, each line is a JSON list of messages.
"""

import hashlib
import hmac
import socket
from typing import Literal, TypedDict

from ensemble.worker.probe import Probe

CHALLENGE_BYTES = 32
PROOF_BYTES = hashlib.sha256().digest_size

# What a launcher tells its ranks. A task that inherited these would take itself for one of the workers.
LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "PALS_", "JSM_", "HYDI_", "MPI_LOCAL", "FLUX_")


def proof(secret: bytes, role: Literal["pilot", "worker"], pilots: bytes, workers: bytes) -> bytes:
    return hmac.digest(secret, role.encode() + pilots + workers, "sha256")


def keep_alive(connection: socket.socket) -> None:
    """A node that crashes closes no connection. With this, the other side gives up on it in two minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        socket.TCP_KEEPIDLE: 30,
        socket.TCP_KEEPINTVL: 10,
        socket.TCP_KEEPCNT: 9,
        socket.TCP_NODELAY: 1,
    }
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Contact(TypedDict):
    addresses: list[str]
    port: int
    secret: str


class Hello(TypedDict):
    op: Literal["hello"]
    names: list[str]
    """What the node may be called; none for the worker that runs launchers beside the pilot."""
    probe: Probe
    note: str
    """From whatever prepared the node before the worker started."""


class Welcome(TypedDict):
    op: Literal["welcome"]
    environment: dict[str, str]
    """The job's own variables with `LAUNCHER_PREFIXES`."""


class Start(TypedDict):
    op: Literal["start"]
    id: str
    sandbox: str
    files: dict[str, str]
    argv: list[str]
    stdout: str
    stderr: str
    report: str
    attempt: int
    """From 1. The output of the one before is kept under another name."""


class Stop(TypedDict):
    op: Literal["stop"]
    id: str


class Ended(TypedDict):
    op: Literal["ended"]
    id: str
    status: int | None
    """Negative for a signal; None if nothing could be started."""
    report: str
    stderr: str
    """After a failure, the end of it; or why nothing could be started."""
