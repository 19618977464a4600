"""Readers for Slurm's replies, and for the options that users give it."""

import os
import re
from collections.abc import Iterable

from ensemble.batch.base import NodeKind

ROW = "ensemble|"
"""Starts each row of the formats that Ensemble asks for, which tells it from a site's banner."""
_MB = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


def rows(text: str, fields: int) -> list[list[str]]:
    """Returns the rows of a reply. The last field may contain the separator."""
    found = (line.partition(ROW)[2].split("|", fields - 1) for line in text.splitlines())
    return [row for row in found if len(row) == fields]


def field(text: str, name: str) -> str:
    """Returns the value of `name` in scontrol's description of a job, a node or a partition."""
    found = re.search(rf"(?:^|\s){name}=(\S*)", text)
    return found[1] if found else ""


def option(directives: Iterable[str], long: str, short: str = "") -> str | None:
    """Returns the value that header lines give an option. As for sbatch, the last one counts."""
    spellings = f"{long}[= ]+" + (f"|{short} *" if short else "")
    found = re.findall(rf"(?:^|\s)(?:{spellings})[\"']?([^\s\"']+)", "\n".join(directives))
    return str(found[-1]) if found else None


def megabytes(text: str) -> int:
    """Returns the size that a memory option names, or 0 if it names none."""
    found = re.fullmatch(r"(\d+)([KMGT]?)B?", text.upper())
    return int(int(found[1]) * _MB[found[2]]) if found else 0


def minutes(limit: str) -> int | None:
    """Returns a time limit in minutes, or None if there is none."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(found[1] or 0) * 1440 + int(found[2] or 0) * 60 + int(found[3]) if found else None


def counts_by_node(text: str) -> list[int]:
    """Returns one number for each node in a list such as `16(x2),8`."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(number) for number, times in found for _ in range(int(times or 1))]


def generic_resources(text: str) -> list[tuple[str, int]]:
    """Returns the names and counts in a list such as `gres/gpu:a100=2,nic` or `gpu:4(S:0-1)`."""
    items = re.sub(r"\([^)]*\)|gres[:/]|:no_consume", "", text).split(",")
    found = (re.fullmatch(r"([A-Za-z][^=]*?)(?:[:=](\d+))?", item) for item in items if item != "N/A")
    return [(each[1], int(each[2] or 1)) for each in found if each]


def is_gpu(name: str) -> bool:
    return name.partition(":")[0] == "gpu"


def node_kind(sockets: str, cores: str, threads: str, memory: str, gres: str) -> NodeKind:
    """Returns the node that sinfo describes with these fields."""
    counts = [int(each.rstrip("+")) for each in (sockets, cores, threads, memory)]
    gpus = [name for name, count in generic_resources(gres) if is_gpu(name) for _ in range(count)]
    # A node whose memory was never configured claims 1 MB.
    memory_mb = counts[3] if counts[3] > 1 else 0
    return NodeKind(counts[0], counts[1], counts[2], len(gpus), memory_mb, tuple(gpus))


def partition_for(options: Iterable[str], queue: str | None = None) -> str | None:
    """Returns the Slurm partition that a job with these options and this `queue` goes to."""
    return option(options, "--partition", "-p") or queue or os.environ.get("SBATCH_PARTITION")
