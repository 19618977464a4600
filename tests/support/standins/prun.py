"""PRRTE's `prun`, with the faults of 3.0: it exits 0 if ranks fail, and TERM leaves them running."""

import os
import signal
import sys

from tests.support.standins import options, ranks
from tests.support.standins.prte import Dvm


def main(argv):
    parser = options.parser("prun")
    parser.add_argument("--dvm-uri", required=True)
    parser.add_argument("-n", "--np", type=options.positive, required=True)
    parser.add_argument("-H", "--host", action="append", required=True)
    parser.add_argument("--map-by", choices=["slot", "slot:oversubscribe"], default="slot")
    parser.add_argument("--bind-to", choices=["none", "core"], default="core")
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("no command")
    dvm = Dvm(args.dvm_uri)
    hosts = []
    for host, _, count in (item.partition(":") for item in ",".join(args.host).split(",")):
        if host not in dvm.slots:
            sys.exit(f"prun: {host} is not part of the DVM")
        if int(count or 1) > dvm.slots[host] and args.map_by == "slot":
            sys.exit(f"prun: there are not enough slots available on {host}")
        hosts += [ranks.Rank(host) for _ in range(int(count or 1))]
    if args.np > len(hosts):
        sys.exit("prun: there are not enough slots available")
    places = ranks.number(hosts[: args.np], ("PMIX_RANK",))
    for rank in places if args.bind_to == "core" else ():
        rank.cpus = [int(rank.env["PMIX_RANK"])]
    ranks.become_daemon(forwarded=(signal.SIGUSR1, signal.SIGUSR2), outlive_client=True)
    command = [word.removeprefix('"').removesuffix('"') for word in args.command]
    ranks.run(places, command, dvm.env | dict(os.environ), alive=dvm.is_running)
    return 0
