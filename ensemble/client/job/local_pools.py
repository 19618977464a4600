"""Divides this computer among pools, so that no two pilots pin ranks to the same CPUs or hand out the same GPUs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.client.job import localhost
from ensemble.client.job.localhost import Localhost
from ensemble.model.shape import Shape
from ensemble.worker.probe import Probe
from ensemble.workflow.resource import ResourceDescription
from resource_configs.topology import Topology


class Part(NamedTuple):
    """Holds one pool's part of this computer."""

    host: Localhost
    max_jobs: int


def divide(
    pools: Mapping[str, ResourceDescription],
    shapes: Mapping[str, Collection[Shape]],
    probe: Probe,
    described: Topology | None,
) -> tuple[dict[str, Part], list[str]]:
    """Returns each pool's part, and warnings. `shapes` has those of the tasks that may go to each.

    A pool gets what it asks for, or else an even share that holds its largest task. The rest is pretended.
    """
    first = next(iter(pools.values()))

    def computer(cpus: int | None = None, gpus: int | None = None) -> Localhost:
        size = {"nodes": None, "cpus": cpus, "gpus": gpus, "memory": 0}
        return localhost.describe(first.model_copy(update=size), probe, described)

    for wanted in pools.values():
        localhost.describe(wanted, probe, described)  # For its refusals.
    real = computer().topology
    threads = real.threads_per_core
    cpus = _shares(
        len(real.usable_cpus),
        {name: wanted.cpus for name, wanted in pools.items()},
        {name: [threads * int(shape.cores(threads, False)) for shape in shapes[name]] for name in pools},
        step=threads,
    )
    users = [name for name in pools if any(shape.gpus for shape in shapes[name])] or list(pools)
    gpus = _shares(
        len(real.gpus),
        {name: (wanted.gpus or 0) if name not in users else wanted.gpus for name, wanted in pools.items()},
        {name: [shape.devices for shape in shapes[name]] for name in pools},
    )
    memory = _shares(
        real.memory_mb,
        {name: wanted.memory or None for name, wanted in pools.items()},
        {name: [shape.memory_mb for shape in shapes[name]] for name in pools},
    )
    cpus = {name: max(1, number) for name, number in cpus.items()}
    whole = computer(sum(cpus.values()), sum(gpus.values()))
    warnings = [whole.warning] if whole.warning else []
    parts, node = {}, whole.topology
    for name, wanted in pools.items():
        own = whole.topology.with_cpus(node.usable_cpus[: cpus[name]])
        own = replace(own, gpus=node.gpus[: gpus[name]], memory_mb=memory[name])
        node = replace(node.with_cpus(node.usable_cpus[cpus[name] :]), gpus=node.gpus[gpus[name] :])
        jobs, subject = wanted.max_jobs, f"pool '{name}'" if name else "run"
        if jobs > 1 and own.gpus and real.gpus:
            jobs = 1
            warnings.append(
                f"The {subject} has one job at a time here, since a second would get the same GPUs."
            )
        elif jobs > 1 and whole.pin:
            warnings.append(f"The jobs of the {subject} share its CPUs here, so their ranks run unpinned.")
        parts[name] = Part(whole._replace(topology=own, pin=whole.pin and jobs == 1, warning=None), jobs)
    return parts, warnings


def _shares(
    total: int, asked: Mapping[str, int | None], needs: Mapping[str, Collection[int]], step: int = 1
) -> dict[str, int]:
    """Returns what each pool gets: what it has `asked` for, or a share of the rest in whole `step`s.

    A share is raised to the pool's largest need, of those that the `total` can meet.
    """
    shares = {name: amount for name, amount in asked.items() if amount is not None}
    least = {
        name: max((n for n in needs[name] if n <= total), default=0) for name in asked if name not in shares
    }
    for position, name in enumerate(sorted(least, key=lambda name: -least[name])):
        left = max(0, total - sum(shares.values())) // step
        shares[name] = max(least[name], -(-left // (len(least) - position)) * step)
    return shares
