"""Defines the interface of a batch system, and the helpers that all of them share."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec.structs import replace

from ensemble.batch import refusals
from ensemble.batch.environment import inherited_environment, without_the_outer_job
from ensemble.exceptions import Refused
from ensemble.model.job import JobHandle, JobRequest
from ensemble.text import printable
from launch_methods.base import Gres
from resource_configs.own_options import header_lines

Ending = Literal["walltime", "canceled", "preempted", "node_lost", "refused"]

SYSTEM_LOG = "batch.log"
"""Beside `pilot.log`: the output file of a system that would overwrite that, or add a long report to its end."""

LOOKS_AFTER_SECONDS = (0, 1, 3, 6)
"""The pauses before each look for a job whose submission has had an uncertain reply."""


class JobStatus(NamedTuple):
    phase: Literal["queued", "running", "ended"]
    words: str = ""
    """The batch system's own: why the job waits, or how it ended."""
    start: str = ""
    """Its estimate of when the job will start."""
    ending: Ending | None = None
    may_never_start: bool = False
    """Whether it waits for a reason that does not pass by itself."""
    has_lost_its_script: bool = False
    """Whether the node that ran its script has failed. The job may keep the others until its walltime."""
    is_suspended: bool = False
    """Whether the batch system has stopped a running job for a while."""
    is_requeued: bool = False
    """Whether it counts as ended but is in the queue: requeued, or held for good. It is to be canceled."""


FORGOTTEN = JobStatus("ended", "no longer listed")
"""The status of a job that the batch system does not know any more, and so cannot say how it ended."""


class OwnJob(NamedTuple):
    """Holds what the batch system says, at one moment, of the job that asks."""

    end: float | None
    """When it will be ended; None if it has no limit."""
    precision: float = 0
    """By how many seconds `end` can differ between two answers, though the limit is the same."""
    ending: Literal["walltime", "preempted", "other"] | None = None
    """Why it is being ended."""
    is_suspended: bool = False
    suspension_mark: str | None = None
    """A text that is empty at first, and changes with each suspension. None where the system keeps none."""
    has_grace: bool = False
    """Whether it is preempted, and may go on until `end`."""


class Preemption(NamedTuple):
    """Describes how a job is ended that has to make way for another. The notice is a TERM to each of its steps."""

    signals_all: bool
    """Whether that reaches all processes of a step, or only the first of each rank."""
    kill_seconds: float
    """The least time from the end of the grace time to KILL."""


class DryRun(NamedTuple):
    """The site's answer to a job that was only tried."""

    verdict: Literal["taken", "refused", "unclear"]
    """It is unclear if the command has not failed, and yet the system itself has not confirmed the job."""
    words: str


class NodeKind(NamedTuple):
    """Describes a node as the batch system counts it."""

    sockets: int
    cores_per_socket: int
    threads_per_core: int
    gpus: int
    memory_mb: int
    gpu_types: tuple[str, ...] = ()
    """Slurm's name for each GPU, such as `gpu:a100`."""
    sockets_are_caches: bool = False
    """Whether the `sockets` are L3 regions, as under Slurm's `l3cache_as_socket`."""


class NodeGrant(NamedTuple):
    """Describes the job's part of one node. None is all of it."""

    kind: NodeKind | None = None
    cores: tuple[int, ...] | None = None
    gpus: tuple[int, ...] | None = None
    memory_mb: int | None = None
    gres: Gres = ()
    """What a Slurm step has to ask for in order to hold `gpus`."""
    gpus_are_implied: bool = False
    """Whether the job has them only because it is exclusive."""
    step_decides: bool = True
    """False where a step that is told of no GPUs can open them all the same."""


@dataclass(frozen=True)
class Allocation:
    nodes: Mapping[str, NodeGrant]
    """The compute nodes, in the batch system's order."""
    deadline: float | None = None
    faulted: Mapping[str, str] = field(default_factory=dict)
    """The job's nodes that are left out of `nodes` since they have failed, with the batch system's words."""
    script_node: str = ""
    """The node that runs the job's script. Only a system with `can_shrink` has to tell it."""
    preemption: Preemption | None = None
    """None if the job cannot be preempted, or gets no notice that can be told from a cancellation."""
    started: float | None = None
    """When the job got its nodes. A system that `takes_min_minutes` tells it."""


class BatchError(Exception):
    """The batch system gave no usable answer, in the words of the message."""


class JobRefused(Refused):
    """The site has refused a job for certain, in these `words`. After any other `Refused`, it may be queued."""

    def __init__(self, message: str, words: str = "", is_at_limit: bool = False) -> None:
        super().__init__(message)
        self.words = words
        self.is_at_limit = is_at_limit
        """Whether the user only has as many jobs as the site allows, so that it will be taken later."""


class BatchSystem:
    """Each batch system derives from this class, which submits, watches and cancels jobs through its commands.

    Inside a job it also tells what that job was granted.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    """What users call it."""
    program: ClassVar[str]
    """The one that submits."""
    prefix: ClassVar[str] = ""
    """What starts a line of the script's header."""
    canceler: ClassVar[tuple[str, ...]] = ()
    """The command that ends the job whose id follows."""
    gone: ClassVar[str] = ""
    """A pattern of what that says about a job that has ended, or is ending."""
    at_limit: ClassVar[str] = r"(?!)"
    """A pattern of its refusal to a user who has as many jobs as the site allows."""
    has_dry_run: ClassVar[bool] = False
    takes_min_nodes: ClassVar[bool] = False
    takes_min_minutes: ClassVar[bool] = False
    can_shrink: ClassVar[bool] = False
    shares_several_nodes: ClassVar[bool] = False
    """Whether a job can have parts of several nodes. That takes a system that says which part it has of each."""
    preamble: ClassVar[tuple[str, ...]] = ()
    """Shell lines that undo what the system does to the submitter's environment."""

    def header(self, request: JobRequest, log: Path) -> list[str]:
        """Returns the batch script's first lines."""
        return ["#!/bin/bash", *(f"{self.prefix} {option}" for option in self.all_options(request, log))]

    def all_options(self, request: JobRequest, log: Path) -> list[str]:
        """Returns the options in the header, after the machine file's changes."""
        return [*header_lines(self.options(request, log), request.replace_options), *request.directives]

    def options(self, request: JobRequest, log: Path) -> list[str]:
        """Returns the header options of every job. It must be neither requeued nor ended with a lost node."""
        raise NotImplementedError

    def submit(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        """Queues the job, behind `request.after` if the system still knows that one.

        Raises `JobRefused`, with the system's own words, if there is no job. Raises a plain `Refused` if there may
        be one all the same, which `find` then shows.
        """
        if request.after and not self._has_ended(request):
            try:
                return self.hand_in(request, script, log)
            except JobRefused as refusal:
                # It may have ended meanwhile, and some systems refuse to wait for a job that they have forgotten.
                if refusal.is_at_limit or not self._has_ended(request):
                    raise
        return self.hand_in(replace(request, after=""), script, log)

    def _has_ended(self, request: JobRequest) -> bool:
        status = self.status(self.earlier_job(request))
        return status is not None and status.phase == "ended"

    def earlier_job(self, request: JobRequest) -> JobHandle:
        """Returns the handle of `request.after`."""
        return JobHandle(self.name, request.after)

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        """Makes one try of `submit`. `request.after` goes on the command line, so that the next can do without."""
        raise NotImplementedError

    def dry_run(self, request: JobRequest, log: Path) -> DryRun:
        """Returns whether the site would take the job. Nothing is queued. Only with `has_dry_run`."""
        raise NotImplementedError

    def status(self, job: JobHandle) -> JobStatus | None:
        """Returns the job's status, or None if there was no usable reply; ask again later."""
        raise NotImplementedError

    def find(self, request: JobRequest) -> JobHandle | None:
        """Returns the user's queued or running job that has the request's mark, if any. Raises `BatchError`.

        It is None where jobs carry no mark. Such a job finds its end in the journal, and exits as it starts.
        """
        return None

    def shrink(self, job: JobHandle, kept: Sequence[str]) -> Mapping[str, str]:
        """Gives back all nodes of a running job but these, and so kills what it runs there. Only with `can_shrink`.

        The node that runs the job's script has to be kept. Returns the new values of the job's variables that
        describe its nodes, for launchers that start later. Raises `BatchError`.
        """
        raise NotImplementedError

    def cancel_command(self, job: JobHandle) -> list[str]:
        """Returns the command that ends the job, or nothing where there is no such command."""
        return [*self.canceler, job.id] if self.canceler else []

    def cancel(self, job: JobHandle) -> None:
        """Ends the job. One that has ended already is no error. Raises `BatchError` if the job may still be there."""
        reply = self.ask(self.cancel_command(job))
        if reply.status != 0 and not re.search(self.gone, reply.text):
            raise BatchError(reply.words)

    def prevent_restart(self, job: JobHandle) -> None:
        """Cancels the job that asks, as its last act, if the site is going to requeue it."""

    def ending_in(self, log: str, job: str) -> Ending | None:
        """Returns why the system ended the job, where it writes that into the job's output."""
        return None

    def current_job(self) -> str | None:
        """Returns the live job that this process is part of. Variables that an old job left do not count."""
        raise NotImplementedError

    def handle_of(self, job: str) -> JobHandle:
        """Returns the handle of the `current_job`."""
        return JobHandle(self.name, job)

    def is_inside(self, job: str, host_variable: str) -> bool:
        """Returns whether this process is on a host of `job` while that runs.

        It serves `current_job` where a job has a host file, whose path is in `host_variable`.
        """
        try:
            hosts = host_file(host_variable)
        except BatchError:
            return False
        if not runs_on(hosts):
            return False
        # The file goes when its job ends, so it is evidence enough while the system does not answer.
        status = self.status(JobHandle(self.name, job))
        return status is None or status.phase == "running"

    def allocation(self, launch_node: bool) -> Allocation:
        """Returns what the current job was granted, without its `launch_node` if it has one. Raises `BatchError`."""
        raise NotImplementedError

    def own_job(self, now: float) -> OwnJob | None:
        """Asks about the current job. Returns None without a usable reply. A time left is counted from `now`."""
        return None

    def environment(self, setup: Sequence[str] | None = None) -> dict[str, str]:
        """Returns this process's environment, without what would mislead the system's commands or the job.

        `setup` is given for a submission, and is that of the new job.
        """
        return without_the_outer_job(inherited_environment(setup))

    def ask(
        self,
        argv: Sequence[str],
        seconds: float = 60,
        stdin: str = "",
        directory: Path | None = None,
        variables: Mapping[str, str | None] | None = None,
        setup: Sequence[str] | None = None,
    ) -> "Reply":
        """Runs one of the system's commands, and returns its reply.

        `variables` change the `environment`; None removes one.
        """
        changed = {**self.environment(setup), **(variables or {})}
        if directory:
            changed["PWD"] = str(directory)
        try:
            done = subprocess.run(
                argv,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=directory,
                env={name: value for name, value in changed.items() if value is not None},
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

    def queued_without_id(self, reply: "Reply", request: JobRequest, log: Path) -> JobHandle:
        """Returns the job that a submission has queued, though its `reply` has no id. Raises the `refusal`."""
        for pause in LOOKS_AFTER_SECONDS if reply.is_uncertain and request.mark else ():
            time.sleep(pause)
            with contextlib.suppress(BatchError):
                if found := self.find(request):
                    return found
        raise self.refusal(reply, request, log)

    def refusal(self, reply: "Reply", request: JobRequest, log: Path) -> Refused:
        """Returns the error for a submission that has given no job."""
        quoted = "".join(f"    {line}\n" for line in reply.words.splitlines())
        if reply.is_uncertain:
            return Refused(
                f"{self.title} did not say that it took the job:\n{quoted}A job named {request.name} may have "
                "been queued all the same. It would run nothing: look for it, and cancel it."
            )
        if re.search(self.at_limit, reply.text):
            return JobRefused(
                f"{self.title} refused the job:\n{quoted}{refusals.AT_LIMIT}", reply.words, is_at_limit=True
            )
        advice = refusals.advice(reply.words, self.all_options(request, log), request)
        return JobRefused(f"{self.title} refused the job:\n{quoted}{advice}", reply.words)


class Reply(NamedTuple):
    """Holds the exit status and the output of one of a batch system's commands."""

    status: int | None
    """None after a timeout."""
    out: str
    err: str

    @property
    def text(self) -> str:
        return f"{self.out}\n{self.err}"

    @property
    def is_uncertain(self) -> bool:
        """Returns whether the request may have been carried out, though the reply does not say so."""
        return self.status in (0, None) or bool(re.search(r"(?i)timed out|zero bytes were", self.text))

    @property
    def words(self) -> str:
        lines = [line for line in self.text.splitlines() if line.strip()]
        return printable("\n".join(lines[-12:])) or f"exit status {self.status}, and no message"


def json_with(key: str, text: str) -> dict[str, Any]:
    """Returns the first JSON object that has `key`, whatever stands around it. Empty if there is none."""
    decoder = json.JSONDecoder(strict=False)
    for start in re.finditer(r'\{\s*"', text):
        with contextlib.suppress(ValueError):
            if key in (found := decoder.raw_decode(text, start.start())[0]):
                return dict(found)
    return {}


def host_file(variable: str) -> list[str]:
    """Returns the lines of the job's host file. Raises `BatchError`."""
    if not (path := os.environ.get(variable)):
        raise BatchError(f"{variable} is not set")
    try:
        hosts = Path(path).read_text(errors="replace").split()
    except OSError as error:
        raise BatchError(f"cannot read the job's host file {path}: {error.strerror}") from None
    if not hosts:
        raise BatchError(f"the job's host file {path} is empty")
    return hosts


def runs_on(hosts: Iterable[str]) -> bool:
    """Returns whether this process is on one of these hosts, with or without their domain."""
    here = os.uname().nodename.partition(".")[0]
    return any(host.partition(".")[0] == here for host in hosts)
