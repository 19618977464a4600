"""`flux resource R`: the instance's resources, in version 1 of Flux's format."""

import json
import os
import sys

from tests.standins import cluster
from tests.standins.flux import Instance
from tests.standins.flux_batch import connect


def main(argv):
    spool = connect(["resource", *argv])
    if argv != ["R"]:
        sys.exit("usage: flux resource R")
    nodes = Instance.connect().nodes if os.environ.get("FLUX_URI") else spool.nodes(1152)
    hardware, prefix = cluster.Hardware(), spool.site["prefix"]
    counts = {"core": len(hardware.all_cores), "gpu": len(hardware.gpus)}
    children = {kind: _from_zero(count) for kind, count in counts.items() if count}
    if all(node.startswith(prefix) for node in nodes):
        names = [f"{prefix}[{','.join(node.removeprefix(prefix) for node in nodes)}]"]
    else:
        names = nodes
    execution = {"R_lite": [{"rank": _from_zero(len(nodes)), "children": children}], "nodelist": names}
    print(json.dumps({"version": 1, "execution": execution}))
    return 0


def _from_zero(count):
    return f"0-{count - 1}" if count > 1 else "0"
