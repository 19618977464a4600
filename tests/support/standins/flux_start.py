"""`flux start COMMAND`: an instance that lasts as long as the command. Only the first broker has work."""

import os
import signal
import subprocess
import sys
import tempfile

from tests.support.standins import cluster, options, ranks
from tests.support.standins.flux import Instance

# Innermost first: a launcher's variables are inherited by the launchers that it starts.
_BOOTSTRAPS = (
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def main(argv):
    parser = options.parser("flux start")
    parser.add_argument("-s", "--test-size", type=options.positive)
    parser.add_argument("--test-hosts")
    parser.add_argument("-o", "--broker-opts", action="append")
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("there is no terminal for an interactive shell")

    found = ((int(os.environ[r]), int(os.environ[s])) for r, s in _BOOTSTRAPS if r in os.environ)
    # Without PMI, as under `srun --mpi=none`, every broker is an instance of its own.
    rank, size = (0, args.test_size) if args.test_size else next(found, (0, 1))
    if rank:
        return 0
    if args.test_hosts:
        nodes = args.test_hosts.split(",")
    else:
        nodes = cluster.job_nodes() if size > 1 else [os.uname().nodename]
    if len(nodes) != size:
        sys.exit(f"flux-start: {size} brokers for {len(nodes)} nodes")

    if args.test_hosts:
        ranks._enter(ranks.Rank(nodes[0]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="flux-", dir=os.environ.get("STANDIN_TMP")) as directory:
        instance = Instance.create(directory, nodes, os.getpid())
        return subprocess.call(args.command, env=os.environ | {"FLUX_URI": instance.uri})
