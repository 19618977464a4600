"""IBM's jsrun. A step waits until its cores and GPUs are free.

GPUs are renumbered from 0 in each resource set, as on Summit, unless `STANDIN_STEP_CGROUP` is `n`.
"""

import os
import re
import sys
from pathlib import Path

from tests.support.standins import cluster, erf, options, ranks

_IMPOSSIBLE = "Requested job constraints cannot be met"
_COUNTS = {"n": "nrs", "r": "rs_per_host", "a": "tasks_per_rs", "c": "cpu_per_rs", "g": "gpu_per_rs"}


def main(argv):
    parser = options.parser("jsrun")
    for short, long in _COUNTS.items():
        parser.add_argument(f"-{short}", f"--{long}", dest=short)
    parser.add_argument("-b", "--bind", default="packed:1")
    parser.add_argument("-d", "--launch_distribution", choices=["packed"])
    parser.add_argument("--erf_input")
    parser.add_argument("--smpiargs")
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("no command")
    if "LSB_DJOB_HOSTFILE" not in os.environ or "TMPDIR" in os.environ:
        sys.exit("Error: Remote JSM server is not responding")
    if args.erf_input and any(getattr(args, short) for short in _COUNTS):
        parser.error("--erf_input cannot be combined with resource set options")

    ranks.become_daemon()
    nodes, hardware = cluster.job_nodes(), cluster.Hardware()
    ledger = cluster.Ledger(os.environ["LSB_DJOB_HOSTFILE"] + ".jsm")
    sets = (_from_file if args.erf_input else _from_flags)(args, len(nodes), hardware, ledger)
    places = {
        rank: ranks.Rank(nodes[one.node], _variables(one, cpus), cpus)
        for one in sets
        for rank, cpus in one.cpus_by_rank.items()
    }
    numbered = ranks.number(
        [places[rank] for rank in sorted(places)],
        ("JSM_NAMESPACE_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"),
        ("JSM_NAMESPACE_LOCAL_RANK",),
    )
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return ranks.run(numbered, args.command, env | {"JSM_NAMESPACE_SIZE": str(len(places))})


def _variables(one, cpus):
    """`STANDIN_CPUS` shows tests the binding, which cannot be applied to pretended CPUs."""
    variables = {"STANDIN_CPUS": cluster.commas(cpus)}
    if one.gpus:
        visible = one.gpus if os.environ.get("STANDIN_STEP_CGROUP") == "n" else range(len(one.gpus))
        variables["CUDA_VISIBLE_DEVICES"] = cluster.commas(visible)
        variables["JSM_GPU_ASSIGNMENTS"] = cluster.commas(one.gpus)
    return variables


def _from_file(args, nodes, hardware, ledger):
    sets = erf.parse(Path(args.erf_input).read_text(), nodes, hardware)
    wanted = {}
    for one in sets:
        cores, gpus = wanted.setdefault(one.node, (set(), set()))
        cores.update(one.cores)
        gpus.update(one.gpus)
    ledger.hold(lambda take: all(take(n, c, len(c), g, len(g)) for n, (c, g) in wanted.items()), _IMPOSSIBLE)
    return sets


def _from_flags(args, nodes, hardware, ledger):
    cores = len(hardware.cores) if args.c == "ALL_CPUS" else options.positive(args.c or 1)
    gpus = len(hardware.gpus) if args.g == "ALL_GPUS" else int(args.g or 0)
    per_host, per_set = args.r and options.positive(args.r), options.positive(args.a or 1)
    count = options.positive(args.n or (per_host or 1) * nodes)
    if per_host and count % per_host:
        sys.exit("The number of resource sets must be a multiple of the resource sets per host")
    if not (bind := re.fullmatch(r"none|rs|packed:([1-9]\d*)", args.bind)):
        sys.exit(f"Invalid binding: {args.bind}")
    width = int(bind[1] or 0)
    if width * per_set > cores:
        sys.exit("Could not bind: the resource set has too few cores")

    def pick(take):
        return cluster.fill(take, range(nodes), hardware.cores, hardware.gpus, (cores, gpus), count, per_host)

    sets = []
    for index, (node, got_cores, got_gpus) in enumerate(ledger.hold(pick, _IMPOSSIBLE)):
        bound = [got_cores[i * width : (i + 1) * width] or got_cores for i in range(per_set)]
        cpus = {index * per_set + i: hardware.cpus(mine) for i, mine in enumerate(bound)}
        sets.append(erf.ResourceSet(node, got_cores, got_gpus, cpus))
    return sets
