"""Draws a node in the terminal. It is plain ASCII, and colour only repeats what the labels say."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import ceil
from string import ascii_uppercase
from typing import NamedTuple, TextIO

from ensemble.text import count, printable
from ensemble.views.planned import TaskOnNode
from resource_configs.idlist import format_ids
from resource_configs.topology import Core, Gpu, Topology

WIDTH = 80
_IDLE, _RESERVED = ".", "x"
# Black on light backgrounds, which reads on dark and light terminals alike.
_COLOURS = (117, 215, 120, 218, 229, 147, 87, 210, 186, 183, 151, 223)
_TASKS_NAMED = 6


class _Rank(NamedTuple):
    label: str
    task: int
    rank: int
    colour: int


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def describe(node: Topology) -> str:
    """Describes the node in a few words."""
    reserved = len(node.cores) - len(node.usable_cores)
    parts = [count(len(node.usable_cores), "core") + (f" (and {reserved} reserved)" if reserved else "")]
    cards = len({gpu.device for gpu in node.gpus})
    if cards:
        tiles = f" in {len(node.gpus)} tiles" if cards < len(node.gpus) else ""
        parts.append(count(cards, "GPU") + tiles)
    if node.memory_mb:
        parts.append(f"{node.memory_mb:,} MB")
    return ", ".join(parts)


def key(with_ranks: bool = True) -> str:
    """Returns the legend that explains a picture's symbols."""
    if not with_ranks:
        return f"One mark per core: {_IDLE} open to tasks, {_RESERVED} reserved."
    return (
        "Each core and GPU shows the rank that has it; B2 is rank 2 of task B.\n"
        f"'{_IDLE}' is idle, '{_RESERVED}' is reserved for the system, '+' is shared with more ranks."
    )


def draw(node: Topology, tasks: Sequence[TaskOnNode] = (), colour: bool = False) -> list[str]:
    """Returns the lines of a node's picture. Without tasks, each GPU is shown with its near cores."""
    return _Picture(node, tasks, colour).lines()


class _Picture:
    """Lays out a node's cores and GPUs by socket and NUMA domain, each labelled with the ranks that use it."""

    def __init__(self, node: Topology, tasks: Sequence[TaskOnNode], colour: bool) -> None:
        self._node, self._tasks, self._colour = node, tasks, colour
        self._on_core: dict[int, list[_Rank]] = {}
        self._on_gpu: dict[int, list[_Rank]] = {}
        core_of = {cpu: core.index for core in node.cores for cpu in core.cpus}
        users = 0
        for task, on_node in enumerate(tasks):
            for rank, slot in enumerate(on_node.slots, on_node.first_rank):
                user = _Rank(self._label(task, str(rank)), task, rank, _COLOURS[users % len(_COLOURS)])
                users += 1
                for core in {core_of[cpu] for cpu in slot.cpus if cpu in core_of}:
                    self._on_core.setdefault(core, []).append(user)
                for gpu in slot.gpus:
                    self._on_gpu.setdefault(gpu, []).append(user)
        self._cell = 1 + max(len(self._core_label(core)) for core in node.cores)
        self._margin = len(f"  cores {node.cores[-1].index}-{node.cores[-1].index}")

    def lines(self) -> list[str]:
        cores = sorted(self._node.cores, key=lambda core: (core.socket, core.numa, core.index))
        domains = [list(group) for _, group in groupby(cores, key=lambda core: (core.socket, core.numa))]
        several = len(domains) > len({core.socket for core in cores})
        gpus, lines = list(self._node.gpus), self._legend()
        for domain in domains:
            lines.append(f" socket {domain[0].socket}" + (f", NUMA {domain[0].numa}" if several else ""))
            lines += self._core_rows(domain)
            own = {core.index for core in domain}
            near = [gpu for gpu in gpus if domain is domains[-1] or not own.isdisjoint(gpu.cores)]
            gpus = [gpu for gpu in gpus if gpu not in near]
            lines += self._gpu_rows(sorted(near, key=lambda gpu: (min(gpu.cores, default=0), gpu.id)))
        return lines

    def _core_rows(self, cores: Sequence[Core]) -> Iterator[str]:
        rows = ceil(len(cores) / max(1, (WIDTH - self._margin) // self._cell))
        each = ceil(len(cores) / rows)
        for start in range(0, len(cores), each):
            row = cores[start : start + each]
            span = f"  cores {row[0].index}-{row[-1].index}" if len(row) > 1 else f"  core {row[0].index}"
            cells = (
                self._paint(self._core_label(c).rjust(self._cell), self._on_core.get(c.index)) for c in row
            )
            yield span.ljust(self._margin) + "".join(cells)

    def _core_label(self, core: Core) -> str:
        if users := self._on_core.get(core.index):
            return users[0].label + ("+" if len(users) > 1 else "")
        return _RESERVED if core.index in self._node.reserved else _IDLE

    def _gpu_rows(self, gpus: Sequence[Gpu]) -> Iterator[str]:
        noun = "tile" if any(gpu.id != gpu.device for gpu in self._node.gpus) else "GPU"
        line, used = "", 0
        for gpu in gpus:
            users = self._on_gpu.get(gpu.id)
            if users:
                inside = self._sharers(users)
            elif self._tasks:
                inside = _IDLE
            else:
                inside = f"near {format_ids(gpu.cores)}"
            width = len(f"  {noun} {gpu.id} [{inside}]")
            if line and used + width > WIDTH:
                yield line
                line, used = "", 0
            line += f"  {noun} {gpu.id} {self._paint(f'[{inside}]', users)}"
            used += width
        if line:
            yield line

    def _sharers(self, users: Sequence[_Rank]) -> str:
        parts = [
            self._label(task, format_ids(user.rank for user in group))
            for task, group in groupby(users, key=lambda user: user.task)
        ]
        text = " ".join(parts)
        return text if len(text) <= 40 else f"{users[0].label} and {len(users) - 1} more"

    def _label(self, task: int, ranks: str) -> str:
        if len(self._tasks) == 1:
            return ranks
        return _letters(task) + (ranks if self._tasks[task].task.spec.shape.ranks > 1 else "")

    def _legend(self) -> list[str]:
        lines = []
        for task, on_node in enumerate(self._tasks[:_TASKS_NAMED]):
            ranks = range(on_node.first_rank, on_node.first_rank + len(on_node.slots))
            which = ""
            if on_node.task.spec.shape.ranks > 1:
                which = f", rank{'s' if len(ranks) > 1 else ''} {format_ids(ranks)}"
            letter = f"{_letters(task)}: " if len(self._tasks) > 1 else ""
            lines.append(f" {letter}{tail(on_node.task.path, WIDTH - 1 - len(letter + which))}{which}")
        if (more := len(self._tasks) - _TASKS_NAMED) > 0:
            lines.append(f" and {count(more, 'more task')}")
        return lines

    def _paint(self, text: str, users: Sequence[_Rank] | None) -> str:
        return f"\x1b[38;5;16;48;5;{users[0].colour}m{text}\x1b[0m" if users and self._colour else text


def tail(path: str, width: int) -> str:
    """Fits a task's path on one line by cutting its start, since its end says the most."""
    text = printable(path).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= width else "..." + text[3 - width :]


def _letters(number: int) -> str:
    """Returns the letters for a number: A to Z, then AA, as a spreadsheet names its columns."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_uppercase[number % 26]
