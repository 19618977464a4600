"""Describes where attempts ran, for the timeline and for the drawing of a node."""

from collections.abc import Iterable, Mapping
from typing import Any

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.views.job_nodes import NodeType
from ensemble.views.report.drawing.arrangement import Place
from ensemble.views.report.drawing.gpu_shares import GpuShares, Piece
from ensemble.views.report.drawing.numbering import Numbers
from ensemble.views.spans import AttemptSpan, JobSpan
from launch_methods.layout import Slot
from resource_configs.idlist import format_ids

_Pieces = tuple[tuple[Piece, ...], ...]
"""What a task has of each of a node's GPUs. It is empty if it shares none."""


class Placements:
    def __init__(self, places: Mapping[JobSpan, Place]) -> None:
        self.kinds: Numbers[NodeType] = Numbers()
        self._patterns: Numbers[tuple[NodeType, Shape, tuple[Slot, ...], _Pieces]] = Numbers()
        self._rows = {
            job: {name: row for row, name in enumerate(job.nodes, place.row)} for job, place in places.items()
        }
        self._shares = GpuShares()

    def of(self, span: AttemptSpan) -> list[int]:
        """Encodes where an attempt ran, in rank order: a first row, how many follow it, their pattern; and so on.

        A job's attempts have to come in the order of their starts.
        """
        flat: list[int] = []
        attempt, nodes, row_of = span.attempt, span.job.nodes, self._rows[span.job]
        shares = any(rank.gpus % WHOLE_GPU for rank in attempt.shape.groups)
        for run in (attempt.end.observed or attempt.layout).runs:
            last = None
            for name in filter(nodes.__contains__, run.nodes):
                here = nodes[name], self._pieces(span, name, run.slots) if shares else ()
                if here == last and row_of[name] == flat[-3] + flat[-2]:
                    flat[-2] += 1
                else:
                    last = here
                    flat += (row_of[name], 1, self._patterns[here[0], attempt.shape, run.slots, here[1]])
        return flat

    def as_json(self) -> dict[str, Any]:
        patterns = [{"kind": self.kinds[key[0]], **_pattern(*key)} for key in self._patterns]
        return {"patterns": patterns, "kinds": [_kind(kind) for kind in self.kinds]}

    def _pieces(self, span: AttemptSpan, node: str, slots: tuple[Slot, ...]) -> _Pieces:
        held = span.job.nodes[node].holding(span.attempt.shape, slots).exactly.gpus
        return tuple(
            self._shares.take((span.job, node, gpu), share, span.started, span.ended) if share else ()
            for gpu, share in enumerate(held)
        )


def _kind(kind: NodeType) -> dict[str, Any]:
    topology = kind.topology
    domains: dict[tuple[int, int], dict[str, Any]] = {}
    domain_of = {core.index: (core.socket, core.numa) for core in topology.cores}
    several = len(set(domain_of.values())) > len({core.socket for core in topology.cores})
    for socket, numa in sorted(set(domain_of.values())):
        title = f"socket {socket}" + (f", NUMA {numa}" if several else "")
        domains[socket, numa] = {"title": title, "cores": [], "gpus": []}
    for index, domain in domain_of.items():
        domains[domain]["cores"].append(index)
    for gpu in kind.hardware.gpus:
        near = next((domain_of[core] for core in gpu.cores if core in domain_of), next(iter(domains)))
        domains[near]["gpus"].append(gpu.id)
    tiles = any(gpu.id != gpu.device for gpu in topology.gpus)
    return {
        "cores": kind.cores,
        "gpus": kind.gpus,
        "gpuNoun": "tile" if tiles else "GPU",
        "reserved": topology.reserved,
        "domains": list(domains.values()),
    }


def _pattern(kind: NodeType, shape: Shape, slots: tuple[Slot, ...], pieces: _Pieces) -> dict[str, Any]:
    """Describes what a task's slots hold of one kind of node."""
    holding, core_of = kind.holding(shape, slots), kind.core_index
    cpus = [cpu for core in kind.hardware.cores for cpu in core.cpus]
    pieces = pieces or tuple(((0, share),) if share else () for share in holding.exactly.gpus)
    of_cores = ((at, at + 1) for at, cpu in enumerate(cpus) if holding.exactly.cpus >> cpu & 1)
    of_gpus = (
        (at * WHOLE_GPU + low, at * WHOLE_GPU + high) for at, own in enumerate(pieces) for low, high in own
    )
    return {
        "cores": holding.cores,
        "gpus": holding.gpus,
        "coreBands": _bands(of_cores, len(cpus)),
        "gpuBands": _bands(of_gpus, len(pieces) * WHOLE_GPU),
        "ranks": [
            [sorted({core_of[cpu] for cpu in slot.cpus if cpu in core_of}), slot.gpus, format_ids(slot.cpus)]
            for slot in slots
        ],
    }


def _bands(parts: Iterable[tuple[int, int]], whole: int) -> list[float]:
    """Returns the top and the bottom of each part of a node's row, one after the other. Parts that touch are one."""
    flat: list[int] = []
    for top, bottom in parts:
        if flat and flat[-1] == top:
            flat[-1] = bottom
        else:
            flat += (top, bottom)
    return [round(border / whole, 5) for border in flat]
