"""`flux exec`: one process on each of some brokers, outside the scheduler. The loss of one ends no other."""

import sys

from tests.support.standins import cluster, options, ranks
from tests.support.standins.flux import Instance


def main(argv):
    parser = options.parser("flux exec")
    parser.add_argument("-r", "--rank", default="all")
    parser.add_argument("-n", "--noinput", action="store_true")
    parser.add_argument("-q", "--quiet", action="store_true")
    args = parser.parse_args(argv)
    instance = Instance.connect()
    hosts = instance.hosts
    wanted = range(len(hosts)) if args.rank == "all" else cluster.ids(args.rank)
    if max(wanted) >= len(hosts):
        sys.exit(f"flux-exec: One or more invalid --ranks specified: {args.rank}")
    ranks.become_daemon()
    places = [ranks.Rank(hosts[rank], {"FLUX_URI": instance.uri_of(rank)}) for rank in wanted]
    return ranks.run(places, args.command, ends_all=lambda _: False, alive=instance.is_running)
