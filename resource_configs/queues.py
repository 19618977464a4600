"""Chooses a job's queue, and refuses a job that the queue would refuse or silently drop."""

import json
import re
from itertools import chain
from typing import NamedTuple

from resource_configs.errors import ConfigError
from resource_configs.schema import Machine, QueueSpec

_USUAL_OPTION = {
    "slurm": "--partition={queue}",
    "lsf": "-q {queue}",
    "pbs": "-q {queue}",
    "flux": "--queue={queue}",
}
_PLAIN = re.compile(r"[\w./][\w./+-]*")


class Queue(NamedTuple):
    name: str | None
    """None where the choice is left to the batch system."""
    directives: tuple[str, ...]


class _Excess(NamedTuple):
    cause: str
    remedy: str
    override: str


def choose_queue(machine: Machine, queue: str | None, nodes: int, minutes: int | None) -> Queue:
    """Returns a job's queue with the header lines that select it.

    A queue that the machine file does not list is passed on unchecked.
    """
    batch = machine.batch
    name = queue or batch.queue or _automatic(machine, nodes, minutes)
    if name is None or batch.system == "local":
        return Queue(None, ())
    if not re.fullmatch(r"\w[\w.,@:+-]*", name):
        raise ConfigError(f"{name!r} cannot name a queue. Give the name alone, without spaces or options.")
    spec = batch.queues.get(name, QueueSpec())
    if excess := _excess(spec, nodes, minutes):
        raise ConfigError(_refusal(machine, name, excess, nodes, minutes))
    option = batch.queue_option or _USUAL_OPTION[batch.system]
    return Queue(name, tuple(spec.options) or (option.replace("{queue}", name),))


def _automatic(machine: Machine, nodes: int, minutes: int | None) -> str | None:
    """Returns the first queue that takes the job, or else the one whose refusal helps most."""
    queues = {name: machine.batch.queues[name] for name in machine.batch.automatic_queues}
    accepting = (name for name, spec in queues.items() if not _excess(spec, nodes, minutes))

    # Too short a job is refused by the queue that it would go to if it were long enough.
    if_longer = (
        name
        for name, spec in queues.items()
        if minutes and not _excess(spec, nodes, max(minutes, spec.min_minutes))
    )

    def closeness(name: str) -> int:
        return (queues[name].minutes_for(nodes) or 0) if queues[name].takes(nodes) else 0

    return next(chain(accepting, if_longer), None) or max(queues, key=closeness, default=None)


def _excess(spec: QueueSpec, nodes: int, minutes: int | None) -> _Excess | None:
    """Returns the first of the queue's limits that the job breaks, or None if the queue takes it."""
    if nodes < spec.min_nodes:
        cause = f"takes jobs of at least {_nodes(spec.min_nodes)}, and this one has {nodes}"
        # A table of limits by job size has to cover the new least size too.
        gap = f", max_minutes: {{{nodes}: {spec.minutes_for(spec.min_nodes)}}}"
        covered = min(spec.max_minutes, default=0) <= nodes
        return _Excess(cause, "Ask for more nodes", f"min_nodes: {nodes}{'' if covered else gap}")
    if spec.max_nodes and nodes > spec.max_nodes:
        cause = f"takes jobs of at most {_nodes(spec.max_nodes)}, and this one has {nodes}"
        return _Excess(cause, "Ask for fewer nodes", f"max_nodes: {nodes}")
    if minutes and minutes < spec.min_minutes:
        cause = f"takes jobs of at least {spec.min_minutes} minutes, and this one asks for {minutes}"
        return _Excess(cause, f"Raise walltime to {spec.min_minutes}", f"min_minutes: {minutes}")
    if minutes and (limit := spec.minutes_for(nodes)) and minutes > limit:
        cause = (
            f"allows a job of {_nodes(nodes)} a walltime of {limit} minutes, and this one asks for {minutes}"
        )
        larger = (size for size in sorted(spec.max_minutes) if size > nodes)
        size = next((size for size in larger if not _excess(spec, size, minutes)), None)
        remedy = f"Lower walltime to {limit}" + (f", or ask for {size} nodes" if size else "")
        return _Excess(cause, remedy, f"max_minutes: {minutes}")
    return None


def _refusal(machine: Machine, name: str, excess: _Excess, nodes: int, minutes: int | None) -> str:
    others = [other for other, spec in machine.batch.queues.items() if not _excess(spec, nodes, minutes)]
    elsewhere = f", or set queue to {' or '.join(others)}" if others else ""
    return (
        f"the queue '{name}' of {machine.name} {excess.cause}. {excess.remedy}{elsewhere}. "
        "If the site has changed this limit, override it: save these lines as my-machine.yaml, "
        "and give that file as the resource.\n"
        f"    extends: {_yaml(machine.reference)}\n"
        f"    batch: {{queues: {{{_yaml(name)}: {{{excess.override}}}}}}}"
    )


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def _yaml(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=False)
