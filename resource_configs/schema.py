"""Defines the schema of a machine file."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Literal

from resource_configs import own_options
from resource_configs.checkers import AfterValidator, BeforeValidator, Limits
from resource_configs.errors import ConfigError, suggest
from resource_configs.idlist import format_ids, parse_ids
from resource_configs.inputs import Field, Input
from resource_configs.mistakes import WrongType, key_error
from resource_configs.topology import CpuNumbering, Gpu, GpuNumbering, Topology, regular_cores
from resource_configs.validation import Amount, Count, Line, Lines, ShellLines, VariableName, as_list

BatchSystemName = Literal["local", "slurm", "lsf", "pbs", "flux"]
LaunchMethodName = Literal["fork", "srun", "mpirun", "jsrun", "jsrun_flags", "pals", "flux", "prun", "ibrun"]
GpuUnit = Literal["tile", "gpu"]

PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]*)\}")
BATCH_SYSTEM_OF: dict[LaunchMethodName, BatchSystemName] = {
    "srun": "slurm",
    "ibrun": "slurm",
    "jsrun": "lsf",
    "jsrun_flags": "lsf",
}
"""Launchers that exist only in the jobs of one batch system."""


def _ids(value: object) -> tuple[int, ...]:
    return parse_ids(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))


def _directive(text: str) -> str:
    if not (text := text.strip()).startswith("-"):
        raise ValueError(f"{text!r} is not an option; start it with its dash, without #SBATCH or the like")
    return text


def _filled_with(*names: str, required: bool = True) -> Callable[[str], str]:
    def check(text: str) -> str:
        used = PLACEHOLDER.findall(text)
        if unknown := [name for name in used if name not in names]:
            raise ValueError(f"there is no placeholder {{{unknown[0]}}}. {suggest(unknown[0], names)}")
        if required and not used:
            raise ValueError(f"{text!r} has no place for the value; put {{{names[0]}}} there")
        return text

    return check


def _replacement(text: str | None) -> str | None:
    if not text:
        return None
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError(f"{text!r} has a quote that is not closed; close it") from None
    return _filled_with("value", required=False)(_directive(text))


def _on_the_node(path: str) -> str:
    if found := PLACEHOLDER.search(path):
        raise ValueError(f"{found[0]} is not filled in here; use a variable of the job, as in /mnt/bb/$USER")
    if not path.startswith(("/", "$")):
        raise ValueError(f"{path!r} is not a full path; start it with / or with a variable")
    return path


def _by_nodes(value: object) -> object:
    if isinstance(value, dict):
        return value
    if not re.fullmatch("[0-9]*[1-9][0-9]*", str(value)):
        raise WrongType(
            f"expected minutes, as in 120, or minutes by nodes, as in {{1: 120, 92: 360}}, not {value!r}"
        )
    return {1: value}


Ids = Annotated[tuple[int, ...], BeforeValidator(_ids)]
Small = Annotated[int, Limits(ge=1, le=4096)]
Directive = Annotated[Line, AfterValidator(_directive)]
"""One line of a batch script's header, without the `#SBATCH` or its like."""
Directives = Annotated[list[Directive], BeforeValidator(as_list)]
ReplacedOptions = dict[Line, Annotated[Line | None, AfterValidator(_replacement)]]
"""By the name of an option that Ensemble adds, what takes its place. No value drops it."""
Scratch = Annotated[Line, AfterValidator(_filled_with("project", "project_lower", "user", required=False))]


class NodeSpec(Input):
    """Describes a compute node. Cores are counted from 0 across the node, reserved ones included."""

    sockets: Annotated[int, Limits(ge=1, le=64)] = 1
    cores_per_socket: Small
    threads_per_core: Annotated[int, Limits(ge=1, le=8)] = 1
    cpu_numbering: CpuNumbering = "strided"
    numa_per_socket: Small = 1
    cores_per_cache: Small | None = None
    reserved_cores: Ids = ()
    memory_mb: Amount = 0
    scratch_mb: Amount = 0
    """The size of the machine's `local_scratch`."""
    gpu_cores: list[Ids] = Field(default_factory=list)
    """For each GPU in turn, the cores nearest to it."""
    tiles_per_gpu: Annotated[int, Limits(ge=1, le=64)] = 1

    def check_consistency(self) -> None:
        cores = set(range(self.sockets * self.cores_per_socket))
        has = f"the node has cores 0-{len(cores) - 1} (count cores here, not hardware threads)"
        if self.cores_per_socket % self.numa_per_socket:
            raise key_error("numa_per_socket", f"it must divide cores_per_socket, {self.cores_per_socket}")
        cores_per_numa = self.cores_per_socket // self.numa_per_socket
        if cores_per_numa % (self.cores_per_cache or 1):
            raise key_error("cores_per_cache", f"it must divide the {cores_per_numa} cores of a NUMA domain")
        if missing := set(self.reserved_cores) - cores:
            raise key_error("reserved_cores", f"it names {format_ids(missing)}, but {has}")
        if cores <= set(self.reserved_cores):
            raise key_error("reserved_cores", "it names every core; leave some for tasks")
        for gpu, near in enumerate(self.gpu_cores):
            if missing := set(near) - cores:
                raise key_error("gpu_cores", f"GPU {gpu} is near {format_ids(missing)}, but {has}", gpu)
            if set(near) <= set(self.reserved_cores):
                raise key_error("gpu_cores", f"GPU {gpu} is near no usable core; name at least one", gpu)
        if self.tiles_per_gpu > 1 and not self.gpu_cores:
            raise key_error(
                "tiles_per_gpu", "the node has no GPUs; list them under gpu_cores, or remove this"
            )

    def topology(self, in_tiles: bool = True) -> Topology:
        """Returns the node with all its hardware threads. Tile t of GPU g has the id g * tiles_per_gpu + t."""
        cores = regular_cores(
            self.sockets,
            self.cores_per_socket,
            self.threads_per_core,
            numbering=self.cpu_numbering,
            numa_per_socket=self.numa_per_socket,
            cores_per_cache=self.cores_per_cache,
        )
        tiles = self.tiles_per_gpu if in_tiles else 1
        gpus = tuple(
            Gpu(device * tiles + tile, near, device)
            for device, near in enumerate(self.gpu_cores)
            for tile in range(tiles)
        )
        return Topology(cores, gpus, self.reserved_cores, self.memory_mb, self.scratch_mb)


class GpuSpec(Input):
    variable: VariableName | None = None
    """The variable that selects GPUs. Left out, it follows the GPUs that are found."""
    numbering: GpuNumbering = "node"
    mps: Literal["none", "daemon", "gpumps"] = "none"
    """What ranks that share a GPU need: nothing, NVIDIA's daemon on each node, or LSF's `gpumps` flag."""


class QueueSpec(Input):
    """Gives a queue's limits on the size and the walltime of a job, and on a user's jobs."""

    min_nodes: Count = 1
    max_nodes: Count | None = None
    min_minutes: Count = 1
    max_minutes: Annotated[dict[Count, Count], BeforeValidator(_by_nodes)] = Field(default_factory=dict)
    """One limit, or for each of several job sizes, the limit from that many nodes up."""
    max_submitted: Amount = 0
    """How many jobs a user may have in it, waiting or running. 0 is no known limit."""
    max_running: Amount = 0
    """How many of those may run at once."""
    allows_chains: bool = True
    """Whether the site's rules let one job follow another by itself."""
    options: Directives = Field(default_factory=list)
    """What selects this queue, where `batch.queue_option` does not."""

    def check_consistency(self) -> None:
        if self.max_nodes and self.max_nodes < self.min_nodes:
            raise key_error("max_nodes", f"it is less than min_nodes, {self.min_nodes}; correct one of them")
        if min(self.max_minutes, default=0) > self.min_nodes:
            raise key_error("max_minutes", f"it has no limit for {self.min_nodes} nodes; add that size")
        if (least := min(self.max_minutes.values(), default=self.min_minutes)) < self.min_minutes:
            raise key_error("min_minutes", f"it is more than max_minutes, {least}; correct one of them")
        if 0 < self.max_submitted < self.max_running:
            message = f"it is more than max_submitted, {self.max_submitted}, which counts running jobs too"
            raise key_error("max_running", f"{message}; correct one of them")

    def takes(self, nodes: int) -> bool:
        return self.min_nodes <= nodes <= (self.max_nodes or nodes)

    def minutes_for(self, nodes: int) -> int | None:
        sizes = [size for size in self.max_minutes if size <= nodes]
        return self.max_minutes[max(sizes)] if sizes else None


class BatchSpec(Input):
    """Describes a machine's batch system: its queues, its header options, and how jobs are submitted."""

    system: BatchSystemName
    queue: Line | None = None
    """The queue of a job that names none."""
    automatic_queues: Lines = Field(default_factory=list)
    """Without `queue`, such a job goes to the first of these that takes it."""
    queues: dict[Line, Annotated[QueueSpec, BeforeValidator(lambda given: given or {})]] = Field(
        default_factory=dict
    )
    other_queues: Literal["alike", "ask"] = "alike"
    """Whether a queue that is not under `queues` has the nodes of this file, or Slurm is asked for them."""
    shared_queues: Lines | None = None
    """The queues in which jobs can share a node. Left out, any may; under Slurm, the partition is asked."""
    queue_option: Annotated[Directive, AfterValidator(_filled_with("queue"))] | None = None
    """Left out, the batch system's usual one, which under Slurm names a partition."""
    project_required: bool = False
    project_option: Annotated[Directive, AfterValidator(_filled_with("project"))] | None = None
    """Left out, the batch system's usual one."""
    gpu_option: Annotated[Directive, AfterValidator(_filled_with("gpus", required=False))] | None = None
    """Asks for a node's GPUs. Left out, `--gres` under Slurm, and nothing elsewhere."""
    local_scratch_options: Directives = Field(default_factory=list)
    """Ask for `local_scratch`, where a job has none otherwise. Only for jobs whose tasks use it."""
    smt_options: dict[Small, Directives] = Field(default_factory=dict)
    """By SMT level. Left out, `--threads-per-core` under Slurm, and nothing elsewhere."""
    options: Directives = Field(default_factory=list)
    """What the site requires."""
    extra_options: Directives = Field(default_factory=list)
    """The user's own, which come last."""
    replace_options: ReplacedOptions = Field(default_factory=dict)
    submit_by: Literal["stdin", "argument"] = "stdin"
    """How `bsub` takes the script."""
    launch_node: bool = False
    """Whether the script runs on a node that takes no tasks. The job's host file lists it first."""
    submit_from_jobs: bool = True
    """Whether a job can submit its successor. If not, the client does."""
    poll_seconds: Annotated[float, Limits(gt=0)] = 30.0
    """The pause that questions to the batch system grow to."""

    def check_consistency(self) -> None:
        for index, name in enumerate(self.automatic_queues):
            if name not in self.queues:
                message = f"'{name}' is not under batch.queues; add it there. {suggest(name, self.queues)}"
                raise key_error("automatic_queues", message, index)
        if self.other_queues == "ask" and self.system not in ("slurm", "local"):
            raise key_error("other_queues", f"{self.system} does not say what its nodes are like; use alike")


class LaunchSpec(Input):
    """Describes a machine's launcher and its limits. A limit of 0 is none."""

    method: LaunchMethodName
    command: Line | None = None
    options: Lines = Field(default_factory=list)
    worker_options: Lines = Field(default_factory=list)
    """For the one call that starts the workers."""
    replace_options: ReplacedOptions = Field(default_factory=dict)
    mpi: Line | None = None
    max_concurrent: Amount = 0
    """Launcher calls that run at one time."""
    max_per_node: Amount = 0
    """Those of them that have a rank on any one node."""
    max_multi_node: Amount | None = None
    """The same, counting only those that span several nodes. Left out, it follows from the `network`."""
    max_steps: Amount = 0
    """Launcher calls in the life of one batch job."""


class Machine(Input):
    """Describes a machine: its batch system, its launcher, its nodes and its file systems."""

    name: Line
    description: str = ""
    batch: BatchSpec
    launch: LaunchSpec
    node: NodeSpec | None = None
    """Left out, the batch system describes the nodes."""
    smt: Small | None = None
    """The SMT level of a job that names none. Left out, the highest."""
    smt_levels: Annotated[list[Small], BeforeValidator(as_list)] = Field(default_factory=list)
    """Left out, every level up to the node's threads a core."""
    gpus: GpuSpec = Field(default_factory=GpuSpec)
    network: Literal["slingshot", "other"] | None = None
    """Left out, Slurm is asked where it describes the nodes."""
    share_cores: bool = False
    scratch: Scratch | None = None
    local_scratch: Annotated[Line, AfterValidator(_on_the_node)] | None = None
    """A directory on each node's own disk. `$NAME` expands on the node."""
    setup: ShellLines = Field(default_factory=list)
    unconfirmed: dict[Line, Line] = Field(default_factory=dict)
    """By a key's dotted name, what the file assumes there that the site has not confirmed."""
    _reference: str = ""

    def check_consistency(self) -> None:
        system = self.batch.system
        if not self.node and system not in ("local", "slurm"):
            raise key_error("node", f"{system} does not say what its nodes are like; describe them here")
        for key, levels in (("smt_levels", self.smt_levels), ("smt", [self.smt or 1])):
            if self.node and max(levels, default=1) > (threads := self.node.threads_per_core):
                raise key_error(key, f"{max(levels)} is more than node.threads_per_core, {threads}; lower it")
        if self.smt and self.smt_levels and self.smt not in self.smt_levels:
            raise key_error("smt", f"it is not one of smt_levels; choose {_one_of(self.smt_levels)}")
        needed = BATCH_SYSTEM_OF.get(self.launch.method, system)
        if system not in (needed, "local"):
            message = f"{self.launch.method} works only in {needed} jobs, but batch.system is {system}"
            raise key_error("launch", f"{message}; change one of them", "method")
        if self.gpus.mps == "gpumps" and system not in ("lsf", "local"):
            raise key_error(
                "gpus", f"gpumps is a flag of lsf, but batch.system is {system}; use daemon", "mps"
            )
        self._check_replaced_options()
        self._check_unconfirmed()

    def _check_unconfirmed(self) -> None:
        sections: dict[str, type[Input]] = {
            "node": NodeSpec,
            "gpus": GpuSpec,
            "batch": BatchSpec,
            "launch": LaunchSpec,
        }
        inner = (f"{name}.{key}" for name, section in sections.items() for key in section.known_keys())
        known = [*self.known_keys(), *inner]
        for key in self.unconfirmed:
            if key not in known:
                raise key_error("unconfirmed", f"there is no key '{key}'. {suggest(key, known)}", key)

    def _check_replaced_options(self) -> None:
        in_calls = own_options.IN_CALLS[self.launch.method]
        if self.batch.system == "slurm":
            in_calls += own_options.IN_CALLS["srun"]
        sections = (
            ("batch", self.batch.replace_options, own_options.IN_HEADER[self.batch.system]),
            ("launch", self.launch.replace_options, in_calls),
        )
        for section, replaced, known in sections:
            for name in replaced:
                if name not in known:
                    message = f"Ensemble adds no option '{name}' here. {suggest(name, dict.fromkeys(known))}"
                    raise key_error(section, message, "replace_options", name)

    @property
    def reference(self) -> str:
        """Returns what an `extends:` line calls this machine."""
        return self._reference or self.name

    def known_as(self, reference: str) -> "Machine":
        machine = self.model_copy()
        machine._reference = reference
        return machine

    def for_queue(self, queue: str | None) -> "Machine":
        """Returns the machine without its nodes, if Slurm is to be asked for those of this queue."""
        queue = queue or self.batch.queue
        if self.batch.other_queues == "alike" or not queue or queue in self.batch.queues:
            return self
        gpus = GpuSpec(numbering="launcher")
        return self.model_copy(update={"node": None, "smt": None, "smt_levels": [], "gpus": gpus})

    def with_launch_method(self, method: LaunchMethodName) -> "Machine":
        """Returns the machine with another launcher.

        The options and limits of the machine's own launcher do not hold for another.
        """
        if method == self.launch.method or {method, self.launch.method} == {"jsrun", "jsrun_flags"}:
            return self.model_copy(update={"launch": self.launch.model_copy(update={"method": method})})
        # A launch node limits the user's processes, whichever launcher they belong to.
        most = self.launch.max_concurrent if self.batch.launch_node else 0
        # In a Slurm job every launcher makes steps, and what the site refuses in those it still refuses.
        of_steps = own_options.IN_CALLS["srun"] if self.batch.system == "slurm" else ()
        replaced = {name: text for name, text in self.launch.replace_options.items() if name in of_steps}
        launch = LaunchSpec(method=method, max_concurrent=most, replace_options=replaced)
        return self.model_copy(update={"launch": launch})

    @property
    def max_multi_node(self) -> int:
        """Returns the most launches across nodes that may have a rank on one node; 0 is no limit."""
        if self.launch.max_multi_node is not None:
            return self.launch.max_multi_node
        # A Slingshot card has three pools to give to launches. Flux and PRRTE are one launch for all tasks.
        return 3 if self.network == "slingshot" and self.launch.method not in ("flux", "prun") else 0

    def smt_level(self, smt: int | None = None) -> int | None:
        """Returns the level of a job that asks for `smt`, or None if it is left to the nodes."""
        levels = self.smt_levels or (list(range(1, self.node.threads_per_core + 1)) if self.node else [])
        if smt is None:
            return self.smt or max(levels, default=None)
        if levels and smt not in levels:
            raise ConfigError(f"{self.name} has no SMT level {smt}. Set smt to {_one_of(levels)}.")
        return smt

    def topology(self, smt: int | None = None, gpu_unit: GpuUnit | None = None) -> Topology:
        """Returns a whole node as a job sees it.

        GPUs that have tiles are counted in tiles, unless told otherwise.
        """
        level = self.smt_level(smt)
        if gpu_unit not in (None, "tile", "gpu"):
            raise ConfigError(f"there is no gpu_unit '{gpu_unit}'. Set it to tile or gpu.")
        if gpu_unit == "tile" and not (self.node and self.node.tiles_per_gpu > 1):
            raise ConfigError(f"{self.name} has no GPU tiles. Remove gpu_unit, or set it to gpu.")
        if not (self.node and level):
            raise ConfigError(f"{self.name} does not describe its nodes. Extend it in a file with `node:`.")
        return self.node.topology(in_tiles=gpu_unit != "gpu").at_smt(level)


def _one_of(levels: list[int]) -> str:
    *others, last = sorted(set(levels))
    return f"{', '.join(map(str, others))} or {last}" if others else str(last)
