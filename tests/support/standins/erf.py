"""jsrun's explicit resource files, in the style that names ranks."""

import re
import sys
from typing import NamedTuple

from tests.support.standins.cluster import ids

_LEVELS = {"error", "warn", "allow"}
_PREAMBLE = {
    "cpu_index_using": {"logical", "physical"},
    "launch_distribution": {"packed", "cyclic"},
    "overlapping_rs": _LEVELS,
    **{
        f"{rule}_{kind}": _LEVELS
        for rule in ("oversubscribe", "skip_missing")
        for kind in ("cpu", "gpu", "mem")
    },
}
_LIST = r"\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*"
_VALUES = {"host": r"\d+", "cpu": rf"\{{{_LIST}\}}(?:,\{{{_LIST}\}})*", "gpu": rf"\{{{_LIST}\}}"}


class ResourceSet(NamedTuple):
    node: int
    """Among the compute nodes, from 0."""
    cores: list
    gpus: list
    cpus_by_rank: dict


def parse(text, nodes, hardware):
    if not text.endswith("\n"):
        _refuse("the file does not end with a newline")
    preamble, sets = {}, []
    for line in filter(None, (line.split("#")[0].replace(" ", "") for line in text.splitlines())):
        key, _, value = line.partition(":")
        if body := re.fullmatch(rf"rank:({_LIST}):\{{(.*)\}}", line):
            sets.append(_resource_set(ids(body[1]), body[2], preamble, nodes, hardware))
        elif not sets and value in _PREAMBLE.get(key.replace("-", "_"), ()):
            preamble[key.replace("-", "_")] = value
        else:
            _refuse(f"cannot parse '{line}'")
    ranks = sorted(rank for one in sets for rank in one.cpus_by_rank)
    if len(set(ranks)) < len(ranks):
        _refuse("1+ ranks are assigned with multiple resource sets.")
    if not ranks or ranks != list(range(len(ranks))):
        _refuse("ranks must be numbered from 0 without gaps")
    used = [(s.node, kind, n) for s in sets for kind, all_ in enumerate((s.cores, s.gpus)) for n in all_]
    if len(set(used)) < len(used) and preamble.get("overlapping_rs", "error") == "error":
        _refuse("resource sets overlap")
    return sets


def _resource_set(ranks, body, preamble, nodes, hardware):
    fields = dict(field.partition(":")[::2] for field in body.split(";") if field)
    for key, value in fields.items():
        if key not in _VALUES or not re.fullmatch(_VALUES[key], value):
            _refuse(f"cannot parse '{key}: {value}'")
    if not {"host", "cpu"} <= set(fields):
        _refuse("a resource set needs host and cpu")
    if not 1 <= int(fields["host"]) <= nodes:
        _refuse(f"host {fields['host']} is not a compute node; host 0 is the launch node")
    groups = [ids(group) for group in re.findall(r"\{(.*?)\}", fields["cpu"])]
    if len(groups) < len(ranks):
        _refuse("each rank needs a cpu group")
    if "cpu_index_using" not in preamble:
        _refuse("cpu_index_using is missing, and its default is not known")
    usable = sorted(hardware.cpus(hardware.cores))
    known = dict(enumerate(usable)) if preamble["cpu_index_using"] == "logical" else {c: c for c in usable}
    gpus = ids(fields.get("gpu", "").strip("{}"))
    if any(cpu not in known for group in groups for cpu in group) or not set(gpus) <= set(hardware.gpus):
        _refuse(f"no such cpu or gpu in '{body}'")
    groups = [[known[cpu] for cpu in group] for group in groups]
    cores = [core for core, cpus in hardware.cores.items() if any(set(cpus) & set(g) for g in groups)]
    return ResourceSet(int(fields["host"]) - 1, cores, gpus, dict(zip(ranks, groups, strict=False)))


def _refuse(why):
    sys.exit(f"ERF error: {why}")
