"""What every batch system takes and gives."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ensemble.exceptions import Refused
from ensemble.session.config import JobRequest
from ensemble.text import printable


class Status(NamedTuple):
    phase: Literal["queued", "running", "ended"]
    words: str = ""
    """The batch system's own: why the job waits, or how it ended."""
    start: str = ""
    """Its estimate of when the job will start."""
    ending: Literal["walltime", "canceled", "node_lost"] | None = None


class NodeKind(NamedTuple):
    """A node as the batch system counts it."""

    sockets: int
    cores_per_socket: int
    threads_per_core: int
    gpus: int
    memory_mb: int


class Grant(NamedTuple):
    """The job's part of one node. None is all of it."""

    kind: NodeKind | None = None
    cores: tuple[int, ...] | None = None
    gpus: tuple[int, ...] | None = None
    memory_mb: int | None = None


@dataclass(frozen=True)
class Allocation:
    nodes: Mapping[str, Grant]
    """The compute nodes, in the batch system's order."""
    deadline: float | None = None


class BatchError(Exception):
    """The batch system gave no usable answer, in the words of the message."""


class BatchSystem:
    name: ClassVar[str]
    title: ClassVar[str]
    """What users call it."""
    program: ClassVar[str]
    """The one that submits."""

    def header(self, request: JobRequest, log: Path) -> list[str]:
        """The batch script's first lines. The job must be neither requeued nor ended with a lost node."""
        raise NotImplementedError

    def submit(self, request: JobRequest, script: Path, log: Path) -> str:
        """The job's id. Raises `Refused`, with the system's own words, if there is no job."""
        raise NotImplementedError

    def status(self, job: str) -> Status | None:
        """None if there was no usable reply; ask again later."""
        raise NotImplementedError

    def cancel(self, job: str) -> None:
        """A job that has ended already is no error. Raises `BatchError` if the job may still be there."""
        raise NotImplementedError

    def current_job(self) -> str | None:
        """The live job that this process is part of. Variables that an old job left do not count."""
        raise NotImplementedError

    def allocation(self, launch_node: bool) -> Allocation:
        """What the current job was granted, without its `launch_node` if it has one. Raises `BatchError`."""
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        """This process's environment, without what would mislead the system's commands or the job."""
        return dict(os.environ)

    def ask(self, argv: Sequence[str], seconds: float = 60, stdin: str = "") -> "Reply":
        try:
            done = subprocess.run(
                argv,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=self.environment(),
                timeout=seconds,
                check=False,
                # Ctrl-C must not end a submission before its job's id is known.
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            return Reply(None, "", f"{argv[0]} gave no answer in {seconds:.0f} s")
        except OSError as error:
            return Reply(127, "", f"{argv[0]}: {error.strerror}")
        return Reply(done.returncode, done.stdout, done.stderr)

    def refusal(self, reply: "Reply") -> Refused:
        if reply.status is None:
            return Refused(f"{reply.words}. A job may have been queued all the same: check, and cancel it.")
        quoted = "".join(f"    {line}\n" for line in reply.words.splitlines())
        return Refused(
            f"{self.title} refused the job:\n{quoted}"
            "Check `project`, `queue`, `walltime` and the number of nodes in the resource description."
        )


class Reply(NamedTuple):
    status: int | None
    """None after a timeout."""
    out: str
    err: str

    @property
    def words(self) -> str:
        lines = [line for line in (self.out + "\n" + self.err).splitlines() if line.strip()]
        return printable("\n".join(lines[-12:])) or f"exit status {self.status}, and no message"
