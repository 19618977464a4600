"""Renders the answers of `ensemble resources`."""

from collections.abc import Sequence
from textwrap import wrap
from typing import Any

from ensemble.batch.registry import SYSTEMS
from ensemble.text import count, printable
from ensemble.views import picture
from ensemble.views.phrases import paragraphs, table
from ensemble.views.plan import labelled
from resource_configs.idlist import format_ids
from resource_configs.schema import Machine, QueueSpec
from resource_configs.topology import Topology

_SHARING = {
    "none": "",
    "daemon": "; NVIDIA's MPS daemon is started where ranks share one",
    "gpumps": "; -alloc_flags gpumps is set where ranks share one",
}


def as_json(machine: Machine) -> dict[str, Any]:
    return machine.model_dump()


def listing(machines: Sequence[Machine]) -> str:
    rows = [("NAME", "BATCH", "LAUNCHER", "CORES", "GPUS", "SMT")]
    for machine in machines:
        if machine.node:
            node = machine.topology()
            cards = len(machine.node.gpu_cores)
            gpus = f"{cards} ({len(node.gpus)} tiles)" if cards < len(node.gpus) else str(cards)
            hardware = (str(len(node.usable_cores)), gpus, _levels(machine))
        else:
            hardware = ("detected",) * 3
        system = "none" if machine.batch.system == "local" else SYSTEMS[machine.batch.system].title
        rows.append((machine.name, system, machine.launch.method, *hardware))
    hint = "`ensemble resources NAME` shows one in full; NAME may be a machine file's path."
    return "\n".join([*table(rows), "", "CORES are those of a node that tasks can use.", hint])


def details(machine: Machine, node: Topology | None) -> str:
    """Describes one machine in full.

    `node` has all its hardware threads. It is None where only the batch system knows the nodes.
    """
    batch, launch = machine.batch, machine.launch
    rows = [("Machine", machine.name + (f": {machine.description}" if machine.description else ""))]
    rows += [("Node", picture.describe(node) if node else "as Slurm and the pilot's workers describe it")]
    if node:
        first = node.usable_cores[0]
        levels = _levels(machine) if machine.node else str(node.threads_per_core)
        rows += [("SMT", f"{levels}; core {first.index} has the CPU ids {format_ids(first.cpus)}")]
    if machine.node and machine.node.cpu_numbering == "alternating":
        rows += [("CPU ids", "alternate between the NUMA domains; the picture counts cores")]
    if node and node.reserved:
        rows += [("Reserved", f"cores {format_ids(node.reserved)}")]
    if node and node.gpus:
        variable = machine.gpus.variable or "their vendor's variable"
        rows += [("GPUs", f"selected by {variable}{_SHARING[machine.gpus.mps]}")]
    if batch.system == "local":
        rows += [("Batch", "none")]
    else:
        needs = ["a project is required"] if batch.project_required else []
        needs += ["the script runs on a launch node"] if batch.launch_node else []
        needs += [] if batch.submit_from_jobs else ["a job cannot submit another"]
        rows += [("Batch", "; ".join([SYSTEMS[batch.system].title, *needs]))]
    if options := [*batch.options, *batch.extra_options]:
        rows += [("Options", ", ".join(options))]
    for where, replaced in (("Header", batch.replace_options), ("Calls", launch.replace_options)):
        changes = [f"{text} for {name}" if text else f"without {name}" for name, text in replaced.items()]
        rows += [(where, ", ".join(changes))] if changes else []
    caps = (
        (launch.max_concurrent, "at once"),
        (launch.max_per_node, "on a node"),
        (machine.max_multi_node, "across nodes on any one of them"),
        (launch.max_steps, "in one job"),
    )
    limits = ", ".join(f"{count(cap, 'call')} {when}" for cap, when in caps if cap)
    call = " ".join([launch.method, *launch.options, *([f"--mpi={launch.mpi}"] if launch.mpi else [])])
    call += f" (as {launch.command})" if launch.command else ""
    rows += [("Launcher", call + (f"; at most {limits}" if limits else ""))]
    rows += [("Network", "Slingshot")] if machine.network == "slingshot" else []
    rows += [("Scratch", machine.scratch or "none; sessions go to ./sessions")]
    rows += [("Setup", line) for line in machine.setup]
    sections = [labelled(rows), [*picture.draw(node), picture.key(with_ranks=False)] if node else []]
    sections += [_queues(machine)] if batch.queues or batch.queue else []
    sections += [_unconfirmed(machine)] if machine.unconfirmed else []
    return printable(paragraphs(sections))


def _levels(machine: Machine) -> str:
    assert machine.node is not None
    levels = machine.smt_levels or range(1, machine.node.threads_per_core + 1)
    default = machine.smt_level() if len(levels) > 1 else None
    return ", ".join(f"{level}{' (default)' if level == default else ''}" for level in levels)


def _queues(machine: Machine) -> list[str]:
    batch = machine.batch
    rows: list[tuple[str, ...]] = [("QUEUE", "NODES", "LONGEST WALLTIME", "JOBS A USER")]
    queues = {batch.queue: QueueSpec()} | batch.queues if batch.queue else batch.queues
    for name, spec in queues.items():
        sizes = sorted({spec.min_nodes, *filter(spec.takes, spec.max_minutes)})
        title = f"{name} (default)" if name == batch.queue else name
        for least, most in zip(sizes, [*(size - 1 for size in sizes[1:]), spec.max_nodes], strict=True):
            nodes = f"{least:,}"
            if most is None:
                nodes += " or more"
            elif most > least:
                nodes += f"-{most:,}"
            shortest = f"; at least {spec.min_minutes:,} min" if spec.min_minutes > 1 else ""
            rows.append(
                (title, nodes, _minutes(spec.minutes_for(least)) + shortest, _jobs(spec) if title else "")
            )
            title = ""
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    notes = []
    if batch.automatic_queues and not batch.queue:
        notes += [("Default", f"the first that takes the job of {', '.join(batch.automatic_queues)}")]
    if batch.shared_queues:
        notes += [("Shared", f"jobs can share a node in {', '.join(batch.shared_queues)}")]
    if batch.other_queues == "ask":
        notes += [("Others", "their nodes are as Slurm describes them")]
    return [*table(rows), *(labelled(notes) if notes else ())]


def _jobs(spec: QueueSpec) -> str:
    limits = [f"{spec.max_submitted:,}"] if spec.max_submitted else []
    limits += [f"{spec.max_running:,} running"] if spec.max_running else []
    return ", ".join([*limits, *([] if spec.allows_chains else ["no chains"])])


def _unconfirmed(machine: Machine) -> list[str]:
    notes = (
        wrap(f"{key}: {text}", 80, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        for key, text in machine.unconfirmed.items()
    )
    return ["These facts are unconfirmed:", *(line for note in notes for line in note)]


def _minutes(limit: int | None) -> str:
    if limit is None:
        return "not checked"
    return f"{limit:,} min" + (f" ({limit / 60:.3g} h)" if limit >= 60 else "")
