"""A task's report file: one line for each thing that went wrong. A healthy task has none."""

from typing import NamedTuple

SUFFIX = "report"
STEPS = frozenset({"pre_launch", "pre_exec", "command", "exit", "post_exec", "post_launch"})
"""The kinds of line that mean failure. `exit` is a command whose own text left the shell."""


class Entry(NamedTuple):
    kind: str
    """One of `STEPS`, or a remark: `unpinned`, `gpus` or `misplaced`."""
    rank: int | None
    node: str | None
    status: int
    detail: str


def parse(text: str) -> list[Entry]:
    """In the order written. Ranks on different nodes can garble a line; such a line is left out."""
    entries = []
    for line in text.split("\n"):
        fields = line.split("\t")
        if len(fields) == 5 and (fields[1] or "0").isdecimal() and fields[3].isdecimal():
            kind, rank, node, status, detail = fields
            entries.append(Entry(kind, int(rank) if rank else None, node or None, int(status), detail))
    return entries
