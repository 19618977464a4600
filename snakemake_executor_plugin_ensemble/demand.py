"""Works out what a job needs, from its threads and from the resources that Snakemake's Slurm plug-in reads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil
from typing import Any, NamedTuple

from ensemble.exceptions import Refused
from snakemake_executor_plugin_ensemble import launcher, mpi, rules
from snakemake_executor_plugin_ensemble.launcher import Call
from snakemake_executor_plugin_ensemble.rules import Job

_GRES = re.compile(r"gpu(?::(?!\d+$)[\w.-]+)?(?::(\d+))?")
_GPU_OPTION = re.compile(r"--(gres(?=[= ]gpu)|gpus-per-node|gpus)[= ](\S+)")
_BATCH_OPTIONS = {
    "constraint": "--constraint", "qos": "--qos", "slurm_qos": "--qos", "reservation": "--reservation",
    "clusters": "--clusters", "cluster": "--clusters", "slurm_cluster": "--clusters",
}  # fmt: skip


class SlurmPlace(NamedTuple):
    """Says which kind of batch job a rule would get from Slurm. The fields are keys of a resource description."""

    queue: str = ""
    project: str = ""
    batch_options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Demand:
    """Describes what one job needs. `threads`, `gpus` and `memory_mb` are those of each rank."""

    ranks: int = 1
    threads: int = 1
    gpus: Fraction = Fraction(0)
    memory_mb: int = 0
    ranks_per_node: int | None = None
    minutes: int = 0
    is_mpi: bool = False
    launchers: frozenset[str] = frozenset()
    """As the rule names them."""
    plugins: frozenset[str] = frozenset()
    """Those that it gives to srun's `--mpi`."""
    pool: str = ""
    place: SlurmPlace = SlurmPlace()  # noqa: RUF009
    unused: tuple[str, ...] = ()
    """The resources that it sets in vain."""


class _Resources:
    """Reads a job's resources. One that is not known yet counts as left out."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {name: value for name, value in values.items() if value}

    def text(self, name: str) -> str:
        # Profiles put a second pair of quotes around text, to keep Snakemake from evaluating it.
        return str(self._values.get(name, "")).strip("'\" ")

    def number(self, name: str) -> int:
        """Returns 0 for a negative one too, by which a Slurm profile takes a setting back."""
        if not re.fullmatch(r"-?\d+", text := self.text(name) or "0"):
            raise ValueError(f"its resource `{name}` is {text!r}. Give a whole number.")
        return max(0, int(text))


def of(job: Job, text: str) -> Demand:
    """Returns the demand of a job with this `rules.shell_text`, or raises `Refused`."""
    try:
        if job.is_group():
            _refuse_mpi_in(job)
        return _demand(job, text)
    except ValueError as error:
        raise Refused(f"{rules.title(job)}: {error}") from None


def _refuse_mpi_in(group: Job) -> None:
    for job in rules.members(group):
        if _demand(job, rules.shell_text(job)).is_mpi:
            raise ValueError(
                f"its rule {job.name} starts MPI ranks, which need a task of their own. Take it out of the group, "
                "and use no pipe or service with it; all jobs share one batch job anyway."
            )


def _demand(job: Job, text: str) -> Demand:
    resources = _Resources(dict(job.resources.items()))
    demand = Demand() if job.is_group() else _ranks(job, resources, text)
    ranks = demand.ranks
    nodes = ceil(ranks / (demand.ranks_per_node or ranks))
    gpus = _gpus(resources, nodes)
    if gpus % ranks and ranks % gpus:
        raise ValueError(
            f"its {gpus} GPUs cannot be divided evenly among its {ranks} ranks. Change `gpu` or `tasks`."
        )
    threads = (
        ceil(resources.number("cpus_per_gpu") * gpus / ranks)
        or (0 if job.is_group() else resources.number("cpus_per_task"))
        or (demand.threads if demand.is_mpi else max(1, job.threads))
    )
    on_a_node = 0 if rules.has_guessed_memory(job) else resources.number("mem_mb")
    per_cpu = max(
        _Resources(dict(each.resources.items())).number("mem_mb_per_cpu") for each in rules.members(job)
    )
    options = {f"{flag}={value}" for name, flag in _BATCH_OPTIONS.items() if (value := resources.text(name))}
    return replace(
        demand,
        threads=threads,
        gpus=Fraction(gpus, ranks),
        memory_mb=per_cpu * threads or on_a_node // (demand.ranks_per_node or ranks),
        minutes=resources.number("runtime"),
        pool=resources.text("ensemble_pool"),
        place=SlurmPlace(
            resources.text("slurm_partition"), resources.text("slurm_account"), tuple(sorted(options))
        ),
        unused=_unused(resources),
    )


def _ranks(job: Job, resources: _Resources, text: str) -> Demand:
    """Returns the part of the demand that says whether the job starts ranks, and how many."""
    per_node, nodes = resources.number("tasks_per_node"), resources.number("nodes")
    stated = (
        resources.number("tasks")
        or per_node * (nodes or 1)
        or resources.number("tasks_per_gpu") * _gpus(resources, nodes or 1)
        or nodes
    )
    named = resources.text("mpi")
    is_in_container = "APPTAINER" in rules.deployments(job)
    if is_in_container and stated < 2:
        return Demand()  # Any mpirun is the container's own.
    calls = mpi.calls_in(text)
    if not calls and not (named and stated > 1):
        return Demand()
    if is_in_container:
        raise ValueError(
            "it would call its launcher inside its container, from where no rank can be started. Remove `container`, "
            "and write `{resources.mpi} -n {resources.tasks} apptainer exec IMAGE PROGRAM`."
        )
    calls = calls or _calls_of_the_resource(named, text)
    ranks = stated or _counted(calls)
    for call in calls:
        launcher.check_ranks(call, ranks)
        if "/" in call.launcher and not rules.is_plain(job, text):
            raise ValueError(
                f"it calls {call.launcher} by its path, where Ensemble cannot stand in for it. Leave the folder out, "
                f"as with --set-resources {job.name}:mpi={call.launcher.rpartition('/')[2]}."
            )
    return Demand(
        ranks=ranks,
        # A rule that only says `mpirun -n {threads}` has counted its ranks as threads.
        threads=max(1, job.threads if stated else job.threads // ranks),
        ranks_per_node=per_node or (ceil(ranks / nodes) if nodes else None),
        is_mpi=True,
        launchers=frozenset(call.launcher for call in calls),
        plugins=frozenset(call.plugin for call in calls if call.plugin),
    )


def _calls_of_the_resource(named: str, text: str) -> list[Call]:
    """Returns the call that a rule will make out of sight, in a script or in Python, if its `mpi` names one."""
    if named in ("1", "True"):
        return []
    if not (calls := mpi.calls_in(f"{named} program")) and (named in text or not text):
        raise ValueError(
            f"its resource `mpi` is {named!r}, which Ensemble cannot stand in for. Set it to srun or mpirun: the "
            "machine's own launcher then starts the ranks."
        )
    return calls


def _counted(calls: Sequence[Call]) -> int:
    """Returns the ranks of a rule that has no resource for them."""
    if not (first := calls[0].ranks or "1").isdecimal() or not int(first):
        raise ValueError(
            f"it calls {calls[0].launcher} with -n {first}. Give the number of ranks as its resource `tasks`."
        )
    return int(first)


def _gpus(resources: _Resources, nodes: int) -> int:
    """Returns the GPUs of the whole job. Slurm's `gres` counts those of each node."""
    if number := resources.number("gpu") or resources.number("nvidia_gpu"):
        return number
    entries, factor = resources.text("gres"), nodes
    if not entries and (option := _GPU_OPTION.search(resources.text("slurm_extra"))):
        entries = option[2] if option[1] == "gres" else f"gpu:{option[2]}"
        factor = 1 if option[1] == "gpus" else nodes
    for entry in entries.split(","):
        if found := _GRES.fullmatch(entry):
            return int(found[1] or 1) * factor
        if entry.startswith("gpu:"):
            raise ValueError(
                f"it asks for the GPUs {entry!r}. Write them as in gres='gpu:2' or 'gpu:a100:2'."
            )
    return 0


def _unused(resources: _Resources) -> tuple[str, ...]:
    gres = resources.text("gres")
    left = {
        "gpu_model": resources.text("gpu_model"),
        "slurm_extra": _GPU_OPTION.sub("", resources.text("slurm_extra")).strip(),
        "gres": gres and not re.fullmatch(r"gpu(:\d+)?", gres),
    }
    return tuple(name for name, value in left.items() if value)
