"""Defines how a worker and the pilot talk.

Each side sends a random challenge, and answers the other's with a keyed hash. All of that has a fixed size, so
nothing from a stranger is ever parsed. After it, each line is a JSON list of messages. A heartbeat is a zero
byte, which JSON never has. It may stand anywhere, so a thread can send it at any time.
"""

import contextlib
import hashlib
import hmac
import json
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ensemble.worker.probe import Probe

if TYPE_CHECKING:
    import socket  # The client reads this module too, and has no use for it.

CHALLENGE_BYTES = 32
PROOF_BYTES = hashlib.sha256().digest_size

GRACE_SECONDS = 5.0
"""From TERM to KILL. A launcher needs the time to end its ranks on other nodes."""
DYING_SECONDS = 25.0
"""From KILL until a process counts as stuck. Freeing a node's memory takes a while."""
PREFETCH_SECONDS = 0.1
"""How long a worker keeps a prefetched task, if no place comes free."""
MEMORY_FILES = (200, 201)
"""The descriptors under which a task finds its script and its report, where those are in memory."""
TIMER_PIPE = 199
"""The descriptor under which a wrapper holds its checkpoint timer's pipe. See `launch_methods.checkpoint`."""
TASK_PORTS = range(20000, 32768)
"""Below those that Linux gives to outgoing connections."""
BEATS_TO_LOSE_A_NODE = 10
BEATS_TO_LOSE_THE_PILOT = 7
"""Fewer, so that a node that is cut off has ended its tasks before they start elsewhere."""
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
"""Batch systems warn with these signals, and a worker outlives them. Any other that could end a task ends it."""

Reach = Literal["", "first", "all"]
"""See `Site.notice_reach` in `launch_methods.base`."""

# What a launcher tells its ranks. A task that inherited these would take itself for one of the workers.
LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "PALS_", "JSM_", "HYDI_", "MPI_LOCAL", "FLUX_")


def proof(secret: bytes, role: Literal["pilot", "worker"], pilots: bytes, workers: bytes) -> bytes:
    return hmac.digest(secret, role.encode() + pilots + workers, "sha256")


def beat(connection: "socket.socket") -> None:
    with contextlib.suppress(OSError):  # A connection that is full or closed has no use for it.
        connection.send(b"\0")


class Lines:
    """Splits the bytes of a connection into messages, and drops the heartbeats."""

    def __init__(self, decode: Callable[[Any], Any] = json.loads) -> None:
        self._decode, self._unread = decode, bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Returns the messages that are now whole."""
        if not self._unread and data.find(b"\n") == len(data) - 1 and data and b"\0" not in data:
            return list(self._decode(data))  # Nearly always.
        self._unread += data.replace(b"\0", b"")
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [message for line in lines for message in self._decode(line)]


class Contact(TypedDict):
    """Describes the file by which workers find the pilot."""

    addresses: list[str]
    port: int
    secret: str
    tag: int
    """The job's; see `process_tags`."""
    ended_jobs: list[int]
    beat_seconds: float
    release: list[str]
    """The command that ends the job; none if the job is the user's own."""


class Hello(TypedDict):
    op: Literal["hello"]
    names: list[str]
    """What the node may be called; none for the worker that runs launchers beside the pilot."""
    probe: Probe
    gpu_variables: dict[str, str]
    note: str
    """From whatever prepared the node before the worker started."""


class Welcome(TypedDict):
    op: Literal["welcome"]
    environment: dict[str, str]
    """The job's own variables with `LAUNCHER_PREFIXES`."""


class Setup(TypedDict):
    """Gives a worker what all its tasks share. It comes before the first task, and again if that changes."""

    op: Literal["setup"]
    variables: dict[str, str]
    """What all tasks of a `Run` get."""
    names: dict[str, tuple[str, ...]]
    """The variables that hold each fact about a rank. See `launch_methods.rank_variables`."""
    node: str
    shared: str
    origin: str
    local_scratch: str
    log: str
    notice_reach: Reach
    reset: str
    """The lines that give bash its default options."""


class PlaceMessage(TypedDict):
    """Gives a single rank's CPUs and variables. See `launch_methods.direct.DirectPlace`."""

    pin: list[int]
    variables: dict[str, str]
    if_pinned: dict[str, str]
    unset: list[str]
    listed: str
    gpu_variable: str
    mask: str
    shell: str


class _InLog(TypedDict, total=False):
    log: tuple[str, str, int, int]
    """In place of `stdout`: the node's log, the prefix of the task's lines, and between which offsets they are."""


Watched = tuple[str, str, int, bool]
"""An input's name and absolute path, its time as it was submitted, and whether the task may be its writer."""


class _Watching(TypedDict, total=False):
    watched: Sequence[Watched]
    looks: Sequence[tuple[str, str]]
    """What those were like before the start. The worker adds this. See `watched_files.py`."""


class Examine(_InLog, _Watching):
    """Says what to look at when a task has exited with status 0. See `examination.py`."""

    directory: str
    """What relative names start from."""
    creates: Sequence[str]
    rules: Sequence[tuple[str, str, str]]
    """The fields of each `ResultRule`."""
    digest: str
    """Of the rules. It comes back with the results, since the task may have other rules by then."""
    stdout: str
    patience: float
    """The seconds to wait for a file that is not there."""


ResultValue = bool | int | float | str | tuple[str] | None


class Findings(TypedDict, total=False):
    """Answers `Examine`."""

    missing: list[str]
    """Those of `creates` that are not there. With any, nothing else has been looked at."""
    unseen: bool
    """Whether it stays unknown if they are there."""
    digest: str
    values: list[tuple[str, ResultValue]]
    notes: list[tuple[str, str]]
    """These three are the fields of `Results`."""
    files: list[tuple[str, int, str | None]]
    """The fields of each `SeenFile`."""
    slow: list[str]
    """The patterns that have run out of time."""
    seconds: float
    """How long all this has taken, if that is worth a word."""


class _Examined(TypedDict, total=False):
    examine: Examine
    log_name: str
    """What its lines in the node's log begin with, if that is not its uid."""


class Form(TypedDict):
    """Holds what a task of one rank mostly has in common with the one before."""

    task_class: int
    """Tasks of one task class can take each other's places."""
    shared: str
    stage_path: str
    stage_name: str
    record: bool
    """Whether it has a sandbox, with a script that starts it again."""
    frame: str
    steps: str
    has_more_to_do: bool
    ignores_term: bool
    """These four are empty without a shell. See `launch_methods.lone_rank.Script`."""


class _Redirected(_Examined, total=False):
    redirection: tuple[str, str, bool]
    """`>` or `>>`, the file that takes stdout, and whether stderr goes there too."""


class _RunDetails(_Redirected, total=False):
    form: dict[str, Any]
    """The fields of `Form` that differ from those of the last `Run` on this connection."""
    new_place: PlaceMessage
    """What its `place` stands for, the first time that this worker gets that number."""
    attempt: int
    argv: list[str]
    text: str
    environment: dict[str, str]
    command: str
    sandbox: str
    workdir: str
    private: str
    stdout: str
    stderr: str


class Run(_RunDetails):
    """Starts or prefetches a task of one rank. It leaves out what is as usual: see `run_orders.py`."""

    op: Literal["run"]
    id: int
    uid: str
    name: str
    place: int | None
    """None if it is only prefetched."""


class _WithShell(_Redirected, total=False):
    script: tuple[str, str, str]
    """In place of `argv`: its frame, its steps and its command."""
    has_more_to_do: bool
    ignores_term: bool


class RunCommand(_WithShell):
    """Holds a `Run` with all its details, as it is passed around on the node."""

    op: Literal["run"]
    id: int
    uid: str
    path: str
    name: str
    attempt: int
    argv: list[str]
    text: str
    environment: dict[str, str]
    sandbox: str
    workdir: str
    """Empty if it runs in its sandbox."""
    private: str
    """The directory in the sandbox that has the task's files, if other sessions may use that sandbox too."""
    stdout: str
    stderr: str
    record: bool
    task_class: int
    place: PlaceMessage | None


class DefinePool(TypedDict):
    """Says how the pooled processes of a task class are started. It comes before the first call of that class."""

    op: Literal["define_pool"]
    task_class: int
    argv: list[str]
    environment: dict[str, str]
    node: str
    shared: str
    cpus_variable: str
    gpus_variable: str
    """Those among a place's `variables` that list its CPUs and its GPUs."""
    spares: str
    """The start of the names of their output files."""


CallSetting = tuple[str, str, int, str, str, str, str, str, str]
"""What the calls of one order share, with the fields of `ensemble.functions.warm.Setting`."""


class RunCalls(_Examined):
    """Starts a Python call in a pooled process, or prefetches some that differ only in their arguments."""

    op: Literal["calls"]
    task_class: int
    place: PlaceMessage | None
    setting: CallSetting
    calls: list[tuple[int, str, str]]
    """The tag, the uid and the packed arguments of each. With a `place` or `examine`, there is only one."""


class Evict(TypedDict):
    """Ends the idle processes that have seen one of these GPUs, except those that could serve their next task."""

    op: Literal["evict"]
    gpus: str
    task_class: int | None


class Refresh(TypedDict):
    """Has the node forget what it knows of the names in these directories. It is answered by `Refreshed`."""

    op: Literal["refresh"]
    number: int
    directories: list[str]


class Start(_Examined):
    """Starts a task under its wrapper, with or without a launcher."""

    op: Literal["start"]
    id: int
    """The attempt's tag, here and in all other messages."""
    uid: str
    sandbox: str
    private: str
    """The directory in the sandbox that has the task's files, if other sessions may use that sandbox too."""
    files: dict[str, str]
    script: str
    """The wrapper, if it is to be kept in memory."""
    temporary: str
    """The directory of the files, if it is to go with the task."""
    argv: list[str]
    stdout: str
    stderr: str
    """Empty for the node's log."""
    report: str
    attempt: int
    """From 1. The output of the one before is kept under another name."""
    launcher: bool
    rank_failed: str
    """The file that a failed rank leaves, if the launcher cannot be trusted to end the others."""
    ignores_term: bool
    """Whether its wrapper has its processes ignore TERM, of which they would otherwise die."""


class Stop(TypedDict):
    op: Literal["stop"]
    id: int


class Preempted(TypedDict):
    """The job is preempted. The worker starts nothing more, and lets its tasks run until they are stopped."""

    op: Literal["preempted"]
    warn: list[int]
    """The attempts whose ranks are to get their checkpoint signal now."""
    stop_seconds: float
    """The most time between TERM and KILL that the job's own end leaves for a task that is then stopped."""


class Leave(TypedDict):
    """Has the worker end its tasks and itself: its TERM was no notice of a preemption, or its node is given back."""

    op: Literal["leave"]


class AwaitBegin(TypedDict):
    """Asks for `Began`, if the task's first process is slow to begin."""

    op: Literal["await_begin"]
    id: int


class WatchActivity(TypedDict):
    """Asks for `Active`, until the attempt has ended here or been cleaned up."""

    op: Literal["watch"]
    id: int
    every: float
    files: list[str]
    cpu: Literal["all", "ranks", "none"]


class Expect(TypedDict):
    """A launcher is about to start ranks on the node."""

    op: Literal["expect"]
    id: int


class Measure(TypedDict):
    """Asks for the `usage` of a launched task's ranks, to come with `CleanedUp`."""

    op: Literal["measure"]
    id: int


class CleanUp(TypedDict):
    """Asks for the end of what a task's ranks have left on the node, once its launcher has ended."""

    op: Literal["clean_up"]
    id: int
    killed: bool
    """Whether a rank may have been killed for its memory."""
    seconds: float
    """Since the attempt started."""


class _Extras(TypedDict, total=False):
    usage: tuple[float, float]
    """CPU seconds, and the MB of the largest process."""
    successor: int
    """The prefetched task that has taken its place, after so many `seconds`."""
    seconds: float
    outcome: str
    """What a call has returned or raised."""
    oom: bool
    interrupted: bool
    """Whether the worker or a preemption's TERM had told it to stop, so that its status says nothing of its work."""
    spared: bool
    """Whether a preemption's TERM has come, and has not disturbed its processes on this node."""
    stuck: bool
    """Whether one of its processes has outlived SIGKILL."""
    full: str
    """The system's words, if the sandbox has no room."""
    findings: Findings


class Ended(_Extras):
    op: Literal["ended"]
    id: int
    status: int | None
    """Negative for a signal; None if nothing could be started."""
    report: str
    stderr: str
    """After a failure or a launcher, the end of it; or why nothing could be started."""


class CleanedUp(_Extras):
    """Answers `CleanUp`."""

    op: Literal["cleaned_up"]
    id: int


class Returned(TypedDict):
    """Gives back a prefetched task that has not been started."""

    op: Literal["returned"]
    id: int


class Active(TypedDict):
    op: Literal["active"]
    id: int


class Began(TypedDict):
    """Answers `AwaitBegin`."""

    op: Literal["began"]
    id: int


class Signaled(TypedDict):
    """Something has signaled the worker's processes. Unless it is one of `WARNINGS`, no more news follows."""

    op: Literal["signaled"]
    number: int
    waits: bool
    """Whether the worker waits for `Preempted`, after which the news goes on, or for `Leave`."""


class Crowded(TypedDict):
    """Tasks wait on the node for the limit on processes. Said once."""

    op: Literal["crowded"]
    running: int


class TakenPorts(TypedDict):
    """Lists those of `TASK_PORTS` that are in use on the node, whenever that has changed."""

    op: Literal["ports"]
    taken: list[int]


class Refreshed(TypedDict):
    op: Literal["refreshed"]
    number: int


Order = (
    Welcome
    | Setup
    | Run
    | DefinePool
    | RunCalls
    | Evict
    | Refresh
    | Start
    | Stop
    | Preempted
    | Leave
    | AwaitBegin
    | WatchActivity
    | Measure
    | Expect
    | CleanUp
)
News = Ended | Returned | CleanedUp | Active | Began | Signaled | Crowded | Refreshed
