"""The schema of a machine file."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from resource_configs.idlist import format_ids, parse_ids
from resource_configs.topology import CpuNumbering, Gpu, GpuNumbering, Topology, regular_cores
from resource_configs.validation import Amount, Input, Line, Lines, ShellLines, VariableName, key_error


def _ids(value: object) -> tuple[int, ...]:
    return parse_ids(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))


Ids = Annotated[tuple[int, ...], BeforeValidator(_ids)]
Small = Annotated[int, Field(ge=1, le=4096)]
BatchSystemName = Literal["local", "slurm"]
LaunchMethodName = Literal["fork", "srun", "mpirun"]


class NodeSpec(Input):
    """A compute node. Cores are counted from 0 across the node, reserved ones included."""

    sockets: Annotated[int, Field(ge=1, le=64)] = 1
    cores_per_socket: Small
    threads_per_core: Annotated[int, Field(ge=1, le=8)] = 1
    cpu_numbering: CpuNumbering = "strided"
    numa_per_socket: Small = 1
    cores_per_cache: Small | None = None
    reserved_cores: Ids = ()
    memory_mb: Amount = 0
    gpu_cores: list[Ids] = Field(default_factory=list)
    """For each GPU in turn, the cores nearest to it."""

    @model_validator(mode="after")
    def _check_consistency(self) -> "NodeSpec":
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
                raise key_error("gpu_cores", f"GPU {gpu} is near {format_ids(missing)}, but {has}")
            if set(near) <= set(self.reserved_cores):
                raise key_error("gpu_cores", f"GPU {gpu} is near no usable core; name at least one")
        return self

    def topology(self) -> Topology:
        cores = regular_cores(
            self.sockets,
            self.cores_per_socket,
            self.threads_per_core,
            numbering=self.cpu_numbering,
            numa_per_socket=self.numa_per_socket,
            cores_per_cache=self.cores_per_cache,
        )
        gpus = tuple(Gpu(gpu, near, gpu) for gpu, near in enumerate(self.gpu_cores))
        return Topology(cores, gpus, self.reserved_cores, self.memory_mb)


class GpuSpec(Input):
    variable: VariableName | None = None
    """The variable that selects GPUs. Left out, it follows the GPUs that are found."""
    numbering: GpuNumbering = "node"


class BatchSpec(Input):
    system: BatchSystemName
    queue: Line | None = None
    poll_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 30
    """The pause that questions to the batch system grow to."""


class LaunchSpec(Input):
    method: LaunchMethodName
    command: Line | None = None
    options: Lines = Field(default_factory=list)
    mpi: Line | None = None


class Machine(Input):
    name: Line
    description: str = ""
    batch: BatchSpec
    launch: LaunchSpec
    node: NodeSpec | None = None
    """Left out, the batch system describes the nodes."""
    smt: Small | None = None
    """The SMT level of a job that names none. Left out, all hardware threads."""
    gpus: GpuSpec = Field(default_factory=GpuSpec)
    share_cores: bool = False
    scratch: Line | None = None
    setup: ShellLines = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_consistency(self) -> "Machine":
        if self.node and self.smt and self.smt > self.node.threads_per_core:
            raise key_error("smt", f"it is more than node.threads_per_core, {self.node.threads_per_core}")
        return self
