"""Defines what every launch method takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from launch_methods.layout import Layout, NodeRun, Slot
from launch_methods.rank_variables import name_of
from launch_methods.recipe import Recipe
from launch_methods.report import SUFFIX
from launch_methods.shell import join
from resource_configs.own_options import Replacements, call_words
from resource_configs.topology import GpuNumbering, Topology

BASH = "/bin/bash"

Gres = tuple[tuple[str, int], ...]
"""Slurm's generic resources on one node, each with its count, as in `(("gpu:a100", 4),)`."""


class Settings(Struct, frozen=True, omit_defaults=True):
    """Says how a run starts its ranks: the machine file's choices, with the user's on top."""

    method: str
    command: str | None = None
    """The launcher's program, where it does not have its usual name."""
    options: tuple[str, ...] = ()
    mpi: str | None = None
    gpu_variable: str | None = None
    gpu_numbering: GpuNumbering = "node"
    pin: bool = True
    """False where the hardware is pretended."""
    local_scratch: str = ""
    """A directory on each node's own disk; `$NAME` expands there. Empty, or not there: `${TMPDIR:-/tmp}`."""
    node_local_mpi: bool | str | None = None
    """Whether a node's worker starts the MPI tasks that fit it, or the mpirun to do so with. None: if that is safe."""
    replace_options: Replacements = ()
    network: str | None = None
    """`slingshot`, whose cards serve only a few launches at once, or None."""


@dataclass(frozen=True)
class Site:
    """Describes the job that tasks are launched in: its nodes, its directories and its launch settings."""

    settings: Settings
    nodes: Mapping[str, Topology]
    """The job's nodes in the batch system's order, each with the part of it that the job has."""
    shared: str
    """The directory that all tasks share."""
    origin: str
    """The directory that the user's relative paths start from."""
    batch_system: str = "local"
    service: str = ""
    """The directory of the launcher's running `Service`, if it has one."""
    gres: Mapping[str, Gres] = field(default_factory=dict)
    """By node, what a Slurm step asks for there. Empty where Slurm hands out no GPUs to the job."""
    step_lists_gpus: bool = False
    """Whether Slurm tells a step which of its node's GPUs it holds."""
    addresses: Mapping[str, str] = field(default_factory=dict)
    """How the nodes are reached whose names do not resolve."""
    left_out: Sequence[str] = ()
    """The job's nodes that are not among `nodes`, since no worker started there."""
    brokers: Mapping[str, int] = field(default_factory=dict)
    """By node, the rank of its Flux broker. Empty where that is the node's position."""
    job: int = 0
    """Its number in its session, whose other jobs may be writing to `shared` too. 0 in a plan."""
    notice_reach: Literal["", "first", "all"] = ""
    """Which processes of each step get the TERM that gives notice of a preemption. Empty if none can come."""

    def own_options(self, *options: str | tuple[str, ...]) -> list[str]:
        """Returns the arguments for options that Ensemble adds to a call, after the machine file's changes."""
        return call_words(options, self.settings.replace_options)

    @cached_property
    def positions(self) -> Mapping[str, int]:
        """Maps each node to its place in the batch system's order."""
        return {node: position for position, node in enumerate(self.nodes)}


@dataclass(frozen=True)
class LaunchRequest:
    """Describes one attempt at one task."""

    uid: str
    sandbox: str
    recipe: Recipe
    layout: Layout
    variables: Mapping[str, str] = field(default_factory=dict)
    """Exported to every rank as they are."""
    directory: str = ""
    """Where its files are, if not in the sandbox."""
    elsewhere: Mapping[str, str] = field(default_factory=dict)
    """By suffix, the paths of files that are in neither."""
    workdir: str = ""
    """Where its steps and its command run, if not in the sandbox."""
    is_guarded: bool = False
    """Whether each rank runs under the guard of `preemption`."""

    def file(self, suffix: str) -> str:
        """Returns the path of one of the task's files. Files carry the uid, since tasks may share a sandbox."""
        return self.elsewhere.get(suffix) or f"{self.directory or self.sandbox}/{self.uid}.{suffix}"

    @property
    def title(self) -> str:
        """Returns what the task is called in the comments of its scripts."""
        return self.variables.get(name_of("path"), self.uid)

    @property
    def attempt(self) -> str:
        return self.variables.get(name_of("attempt"), "1")

    @property
    def report(self) -> str:
        """Returns the path of this attempt's report file.

        Each attempt has its own: a rank of the last may still write, on a node that has stopped answering.
        """
        attempt = self.attempt
        return self.file(SUFFIX if attempt == "1" or self.elsewhere else f"{SUFFIX}.attempt-{attempt}")

    @property
    def rank_failed(self) -> str:
        """Returns the path of the file that a failed rank leaves. See `LaunchMethod.may_let_ranks_wait`."""
        return f"{self.report}.failed"

    @property
    def rank_command(self) -> tuple[str, ...]:
        guard = (BASH, self.file("guard.sh")) if self.is_guarded else ()
        return *guard, BASH, self.file("rank.sh")


@dataclass(frozen=True)
class LauncherCall:
    """Describes one call of a launcher. `launch.call_lines` turns it into shell text."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """Path to text; to be written before the call."""
    before: Sequence[str] = ()
    """Shell lines that run first, for what is known only then."""
    runner: str = "exec"
    """What runs `argv`: a function from `before`, where the launcher needs help with signals or statuses."""


@dataclass(frozen=True)
class Service:
    """Describes a daemon that a launcher needs for the length of a job."""

    call: LauncherCall
    """Stays in the foreground. A TERM to its process group ends the daemon on all nodes."""
    ready: str
    """The file that appears once the daemon takes tasks."""
    starter: LauncherCall | None = None
    """The launcher call within `call` that starts the daemon on the nodes, if there is one."""


class RankGrant(NamedTuple):
    """What a launcher opens to one rank. The wrapper narrows it to the rank's slot."""

    gpus: Sequence[int]
    cpus: Sequence[int] = ()
    """Core by core, as planned. Needed only where the launcher picks cores."""


class Verdict(NamedTuple):
    """Holds a launcher's report that a rank ended the task, and not the launcher itself."""

    rank: int | None
    signal: int | None = None
    unfinalized: bool = False
    """Whether it left MPI without finalizing it, and perhaps with status 0."""


class LaunchMethod:
    """Describes one launcher's syntax and limits; each launcher is a subclass.

    The scheduler respects the limits; methods do no I/O.
    """

    name: ClassVar[str]
    program: ClassVar[str]
    has_subcommands: ClassVar[bool] = False
    """Whether options follow the program's first argument."""
    rank_variable: ClassVar[str]
    """Only this one is read: the variables of outer launchers are inherited, and wrong."""
    single_node: ClassVar[bool] = False
    ordered_nodes: ClassVar[bool] = False
    """Whether ranks must follow the batch system's order of nodes."""
    uniform_nodes: ClassVar[bool] = False
    """Whether all nodes but the last need the same number of ranks."""
    consecutive_nodes: ClassVar[bool] = False
    """Whether nodes must follow each other in that order, with equal numbers of ranks between the ends."""
    picks_cores: ClassVar[bool] = False
    """Whether the layout gives only counts. Ranks then report where they landed: see `report.observed`."""
    local_rank_variable: ClassVar[str] = ""
    """Needed only with `picks_cores`."""
    started_by_slurm: ClassVar[bool] = False
    """Whether in a Slurm job the ranks run in a step of their own launch, or else beside the batch script."""
    takes_guard: ClassVar[bool] = False
    """Whether its ranks can use the grace time of a preemption, each under a guard: see `preemption`."""
    outlives_notice: ClassVar[bool] = False
    """Whether status 0 still says that they have finished. A launcher whose daemons die can exit with it."""
    gpu_ids_variable: ClassVar[str] = ""
    """Where it lists the node-level ids of a rank's GPUs, if the machine's GPU variable may be renumbered."""
    abort: ClassVar[str] = ""
    """Shell text by which a failed rank ends the others, if the launcher would let them wait."""
    may_let_ranks_wait: ClassVar[bool] = False
    """Whether that has no sure remedy. A failed rank then leaves a file, and the launcher is told to stop."""
    workers_end_together: ClassVar[bool] = False
    """Whether the loss of one node ends all the workers of one call of `workers`."""

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        """Returns the call that starts `request.rank_command` once for each rank, on the rank's node."""
        raise NotImplementedError

    def refusal(self, layout: Layout, site: Site) -> str | None:
        """Returns why this launcher cannot express `layout` and what to do about it, or None if it can."""
        return None

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        """Starts `command` once on each of `nodes`, beside all tasks, with the node's name in `ENSEMBLE_NODE`.

        None where that would keep tasks from starting.
        """
        return None

    def service(self, site: Site, batch_system: str, directory: str) -> Service | None:
        """Returns the daemon to start first, if any.

        `directory` is new, and is `Site.service` in all later calls.
        """
        return None

    def connected(self, site: Site, announcement: str) -> Site:
        """Returns the site with what the daemon has said about it, in the file that shows that it is ready."""
        return site

    def rank_prelude(self, request: LaunchRequest, site: Site) -> list[str]:
        """Returns shell lines that each rank runs first, to make up for what the launcher does not do."""
        return []

    def grants(self, request: LaunchRequest, site: Site, run: NodeRun) -> Sequence[RankGrant]:
        """Returns what the launcher opens to each slot of `run`, on its first node."""
        return [RankGrant([gpu.id for gpu in site.nodes[run.nodes[0]].gpus])] * len(run.slots)

    def verdict(self, stderr: str) -> Verdict | None:
        """Finds in the launcher's output which rank ended the task.

        It is asked when a launch failed and no rank said why. None blames the launcher.
        """
        return None

    def head(self, site: Site) -> list[str]:
        """Returns the launcher's program and the user's options for it."""
        return [site.settings.command or self.program, *site.settings.options]


def one_line_a_rank(layout: Layout) -> str:
    """Returns a host file that names each rank's node, in the ranks' order."""
    return "".join(f"{node}\n" * len(slots) for node, slots in layout.nodes())


def workers_name(site: Site, nodes: Sequence[str]) -> str:
    """Returns the stem of the files for one launch of workers. A job can have several, for different nodes."""
    stem = f".workers-{site.job}" if site.job > 1 else ".workers"
    return stem if len(nodes) == len(site.nodes) else f"{stem}-{nodes[0]}-{len(nodes)}"


def one_rank_a_node(
    method: LaunchMethod, site: Site, command: Sequence[str], nodes: Sequence[str]
) -> LauncherCall:
    """Starts the workers as an ordinary task, for launchers that let tasks overlap."""
    layout = Layout((NodeRun(tuple(nodes), (Slot(()),)),))
    request = LaunchRequest(workers_name(site, nodes), site.shared, Recipe(()), layout)
    script = [
        "#!/bin/bash",
        f"nodes=({join(nodes)})",
        f"{name_of('node')}=${{nodes[${method.rank_variable}]}} exec {join(command)}",
        "",
    ]
    call = method.call(request, site)
    return replace(call, files={**call.files, request.file("rank.sh"): "\n".join(script)})
