"""A first machine file for the cluster that the doctor runs on."""

import contextlib
import os
import re
import shutil
import socket
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ensemble.batch.base import NodeKind
from ensemble.batch.slurm import Slurm
from ensemble.batch.slurm_cluster import SlurmCluster
from ensemble.client.doctor.checks import Doctor
from ensemble.client.doctor.compare import Measured
from ensemble.client.doctor.mends import Change, merged
from ensemble.exceptions import Refused
from ensemble.launching.nodes import GPU_VARIABLES, ProbedNode, nominal
from ensemble.worker.probe import probe
from resource_configs.idlist import format_ids
from resource_configs.schema import NodeSpec
from resource_configs.topology import Topology

_LAUNCHERS = {
    "lsf": (("jsrun", "jsrun"),),
    "pbs": (("pals", "palsd"), ("pals", "palstat")),
    "flux": (("flux", "flux"),),
}
"""By batch system: a launch method, and a program that shows that the site has it."""


def check_is_new(path: Path) -> None:
    """Before the probe, which may wait in a queue."""
    if os.path.lexists(path):
        raise Refused(f"{path} exists, and is never overwritten. Give another name, or remove it.")
    if path.suffix not in (".yaml", ".yml"):
        raise Refused(f"{path}: a machine file's name ends in .yaml, which tells it from a machine's name.")
    if not path.parent.is_dir():
        raise Refused(f"{path}: there is no directory {path.parent}. Make it first.")


def write(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise Refused(f"{path}: cannot write it: {error.strerror}. Give another path.") from None


def extending(doctor: Doctor, measured: Measured | None, changes: Sequence[Change] = ()) -> str:
    """The doctor's machine, with what has been found out about it, and with the `changes` that mend it."""
    machine, wanted = doctor.machine, doctor.wanted
    parts = [_section({"extends": machine.reference})]
    launch = {"method": wanted.launch_method, "command": wanted.launcher_command, "mpi": doctor.plugin}
    mend = merged(changes)
    batch = mend.pop("batch", {})
    if launch := {key: value for key, value in launch.items() if value} | mend.pop("launch", {}):
        why = "srun's MPI plugin: pmix for Open MPI, pmi2 for MPICH." if "mpi" in launch else ""
        parts.append(_section({"launch": launch}, why))
    parts += [_section(mend)] if mend else []
    if doctor.is_local:
        node = _node(ProbedNode.of(probe()))
        parts.append(
            _section({"node": node}, "This computer. Enable this to describe it by hand.", active=False)
        )
    elif machine.node is None:
        parts += _slurm(wanted.queue or machine.batch.queue, measured, batch)
    else:
        batch |= {"queue": wanted.queue} if wanted.queue else {}
        parts += [_section({"batch": batch})] if batch else []
        parts += [_measured(measured, active=False)] if measured else []
    return _file(parts, with_scratch=not (machine.scratch or doctor.is_local))


def from_nothing(system: str, doctor: Doctor) -> str:
    """For a batch system that does not describe its nodes, so that this host has to stand for them."""
    seen, wanted = ProbedNode.of(probe()), doctor.wanted
    found = next((method for method, program in _LAUNCHERS[system] if shutil.which(program)), "mpirun")
    method = wanted.launch_method or found
    batch = {"system": system} | ({"queue": wanted.queue} if wanted.queue else {})
    why = (
        f"This is {socket.gethostname()}, and compute nodes may differ. Correct it from `lscpu` and "
        "`nvidia-smi topo -m` in a job."
    )
    parts = [
        _section({"batch": batch | ({"launch_node": True} if method.startswith("jsrun") else {})}),
        _section({"launch": {"method": method}}),
        _section({"node": _node(seen)}, why),
        *([_section({"gpus": {"variable": GPU_VARIABLES[seen.vendor]}})] if seen.vendor else []),
    ]
    return _file(parts, with_scratch=True)


def _slurm(queue: str | None, measured: Measured | None, batch: Change) -> list[str]:
    slurm, cluster = Slurm(), SlurmCluster()
    own = cluster.partition(queue)
    queue, kinds = own.name, own.kinds
    queues = {}
    # Marked, since a site's wrapper may print a banner around the names.
    for name in re.findall(r"partition=(\S+)", slurm.ask(["sinfo", "-h", "-o", "partition=%R"]).out):
        with contextlib.suppress(Refused):  # One without nodes.
            other = cluster.partition(name)
            queues[name] = {"max_nodes": other.size} | (
                {"max_minutes": other.minutes} if other.minutes else {}
            )
    parts = [
        _section(
            {"batch": {**batch, "queue": queue, "queues": queues}}, "The partitions, with their limits today."
        )
    ]
    kind = kinds.most_common(1)[0][0]
    if measured and len(kinds) == 1 and _agrees(measured.seen, kind):
        return [*parts, _measured(measured, active=True, memory_mb=kind.memory_mb)]
    why = (
        f"Slurm's counts for '{queue}'. CPU numbering, NUMA domains and the GPUs' cores are guesses, so this "
        "is left out, and the pilot reads the real ones in each job. With `node`, a plan needs no Slurm."
    )
    node = _counts(nominal(kind)) | _devices(nominal(kind))
    return [*parts, _section({"node": node}, why, active=False)]


def _agrees(seen: ProbedNode, kind: NodeKind) -> bool:
    """Whether the measured node is Slurm's, all of it is visible, and a `node` section can say it exactly."""
    real = seen.topology
    counted = (len(real.cores), real.threads_per_core, len(real.gpus))
    expected = (kind.sockets * kind.cores_per_socket, kind.threads_per_core, kind.gpus)
    return counted == expected and _exactly(real) is not None


def _measured(measured: Measured, active: bool, memory_mb: int = 0) -> str:
    node = _node(measured.seen) | ({"memory_mb": memory_mb} if memory_mb else {})
    return _section(
        {"node": node}, f"Measured on {measured.node}. Add reserved_cores if the site has any.", active
    )


def _node(seen: ProbedNode) -> dict[str, Any]:
    return (_exactly(seen.topology) or _counts(seen.topology)) | _devices(seen.topology)


def _counts(node: Topology) -> dict[str, Any]:
    sockets = len({core.socket for core in node.cores})
    return {
        "sockets": sockets,
        "cores_per_socket": len(node.cores) // sockets,
        "threads_per_core": min(len(core.cpus) for core in node.cores),
    }


def _devices(node: Topology) -> dict[str, Any]:
    gpus = {"gpu_cores": [format_ids(gpu.cores) for gpu in node.gpus]} if node.gpus else {}
    return ({"memory_mb": node.memory_mb} if node.memory_mb else {}) | gpus


def _exactly(node: Topology) -> dict[str, Any] | None:
    """The keys that give this node's CPU ids, NUMA domains and caches; None if it is too irregular for them."""
    counts = _counts(node)
    domains, caches = (len({(c.numa, c.cache * by_cache) for c in node.cores}) for by_cache in (0, 1))
    counts["numa_per_socket"] = max(1, domains // counts["sockets"])
    counts |= {"cores_per_cache": len(node.cores) // caches} if caches > domains else {}
    for numbering in ("strided", "adjacent", "alternating"):
        keys = counts | {"cpu_numbering": numbering}
        try:
            if _structure(NodeSpec.model_validate(keys).topology()) == _structure(node):
                return keys
        except ValueError:
            break
    return None


def _structure(node: Topology) -> list[tuple[tuple[int, ...], int]]:
    """Each core's CPUs, and the first core of its NUMA domain: the kernel's own ids may have gaps."""
    first: dict[int, int] = {}
    return [(core.cpus, first.setdefault(core.numa, core.index)) for core in node.cores]


def _file(parts: list[str], with_scratch: bool) -> str:
    if with_scratch:
        variable = next(
            (name for name in ("SCRATCH", "WORK") if os.path.isdir(os.environ.get(name, ""))), None
        )
        why = "Where sessions go. The compute nodes must be able to write there."
        parts.append(
            _section({"scratch": f"${variable}" if variable else "/scratch/{user}"}, why, bool(variable))
        )
    parts.append(
        _section({"setup": ["module load openmpi"]}, "Shell lines that every job runs first.", active=False)
    )
    title = "# Written by `ensemble doctor`. Give this file's path as the `resource` of a run."
    return "\n\n".join([title, *parts]) + "\n"


def _section(data: dict[str, Any], why: str = "", active: bool = True) -> str:
    lines = yaml.safe_dump(data, sort_keys=False, width=1000).splitlines()
    comments = textwrap.wrap(why, 100, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([*comments, *(line if active else f"#{line}" for line in lines)])
