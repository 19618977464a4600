"""The mpiexec of Cray PALS. It lets steps overlap, leaves GPUs alone, and lengthens TMPDIR."""

import os
import re
import shutil
import sys
import uuid
from pathlib import Path

from tests.support.standins import cluster, options, ranks


def main(argv):
    parser = options.parser("mpiexec")
    parser.add_argument("--version", action="version", version="mpiexec version 1.4.0 (PALS stand-in)")
    parser.add_argument("-n", "--np", type=options.positive, default=1)
    parser.add_argument("-ppn", "--ppn", type=options.positive)
    parser.add_argument("--hosts")
    parser.add_argument("--hostfile", default=os.environ.get("PBS_NODEFILE"))
    parser.add_argument("-d", "--depth", type=options.positive, default=1)
    parser.add_argument("--cpu-bind", default="depth")
    parser.add_argument("--env", action="append", default=[])
    parser.add_argument("--no-vni", action="store_true")
    parser.add_argument("--no-abort-on-failure", action="store_true")
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("no command")
    if "PBS_NODEFILE" not in os.environ:
        sys.exit("No host list provided")
    if not re.fullmatch(r"none|depth|list(:[\d,-]+)+", args.cpu_bind):
        sys.exit(f"Invalid CPU binding: {args.cpu_bind}")

    hosts = args.hosts.split(",") if args.hosts else Path(args.hostfile).read_text().splitlines()
    known = {name for node in cluster.job_nodes() for name in (node, node.split(".")[0])}
    for host in hosts:
        if host not in known:
            sys.exit(f"Couldn't connect to {host}: it is not the bare name of a node of this job")
        if Path(os.environ.get("STANDIN_SPOOL", "/"), f"crashed-{host.split('.')[0]}").exists():
            sys.exit(f"ping failed on {host}: No route to host")
    hosts = list(dict.fromkeys(hosts))
    if args.ppn and args.np > args.ppn * len(hosts):
        sys.exit(f"Cannot place all ranks on node list: {args.np} ranks, {args.ppn} a node")

    places = [ranks.Rank(hosts[i // args.ppn if args.ppn else i % len(hosts)]) for i in range(args.np)]
    ranks.number(places, ("PALS_RANKID", "PMI_RANK"), ("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"))
    temporary = Path(os.environ.get("TMPDIR", "/tmp"), str(uuid.uuid4()), "tmp")
    temporary.mkdir(parents=True)
    for rank in places:
        rank.env["TMPDIR"] = str(temporary)
        rank.cpus = _binding(args, int(rank.env["PALS_LOCAL_RANKID"]))
        rank.env |= dict(setting.split("=", 1) for setting in args.env) | {"PMI_SIZE": str(args.np)}
    ranks.become_daemon()
    try:
        return ranks.run(
            places, args.command, ends_all=(lambda _: False) if args.no_abort_on_failure else any
        )
    finally:
        shutil.rmtree(temporary.parent, ignore_errors=True)


def _binding(args, local):
    kind, *lists = args.cpu_bind.split(":")
    if kind == "list":
        return cluster.ids(lists[local % len(lists)])
    return list(range(local * args.depth, (local + 1) * args.depth)) if kind == "depth" else []
