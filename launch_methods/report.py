"""Reads a task's report file, which has one line for each thing that went wrong or differently from the plan.

A healthy task has none, unless its launcher picks cores: then each rank adds a `placed` line.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from launch_methods.layout import Layout, Slot
from resource_configs.idlist import parse_ids

SUFFIX = "report"
STEPS = frozenset({"no_gpu", "pre_launch", "pre_exec", "command", "exit", "post_exec", "post_launch"})
"""The kinds of line that mean failure. `exit` is a command whose own text left the shell."""

OWN_PREFIX = "ensemble: "
"""Begins each line that the wrapper writes to a task's stderr. It shows where the program's own output ends."""
FAILURE_MARK = "failed with status"
"""Is in the line by which the wrapper marks, among the launcher's lines, the moment at which a step has failed."""


class Entry(NamedTuple):
    kind: str
    """One of `STEPS`, or a remark: `unpinned`, `gpus`, `skipped`, `misplaced` or `placed`.

    `raised` is from a function. `cut_short` comes before the line of a step that ended the shell with
    status 0, and says by which command.
    """
    rank: int | None
    node: str | None
    status: int
    detail: str
    topic: str = ""
    """Only of `raised`: the step of the call, with the type of the exception."""


def parse(text: str) -> list[Entry]:
    """Returns a report's entries in the order written.

    Ranks on different nodes can garble a line; such a line is left out.
    """
    entries = []
    for line in text.split("\n"):
        fields = line.split("\t")
        topic = fields.pop() if len(fields) == 6 and fields[0] == "raised" else ""
        if len(fields) == 5 and (fields[1] or "0").isdecimal() and fields[3].isdecimal():
            kind, rank, node, status, detail = fields
            entries.append(Entry(kind, int(rank) if rank else None, node or None, int(status), detail, topic))
    return entries


def observed(entries: Iterable[Entry], planned: Layout) -> Layout | None:
    """Returns where the ranks landed, or None until every rank has said so. A rank's last line counts."""
    places = {entry.rank: entry for entry in entries if entry.kind == "placed"}
    nodes: list[tuple[str, list[Slot]]] = []
    for rank in planned.ranks():
        entry = places.get(rank.rank)
        match = re.fullmatch(r"cpus=(\S*) gpus=(\S*)", entry.detail) if entry else None
        if not (entry and entry.node and match):
            return None
        try:
            cpus = parse_ids(match[1])
        except ValueError:
            return None
        # A launcher may name GPUs by UUID, which says nothing of their ids.
        gpus = tuple(int(gpu) for gpu in match[2].split(",") if gpu.isdecimal())
        if not nodes or nodes[-1][0] != entry.node:
            nodes.append((entry.node, []))
        nodes[-1][1].append(Slot(cpus, gpus, rank.slot.group))
    return Layout.from_nodes((node, tuple(slots)) for node, slots in nodes)
