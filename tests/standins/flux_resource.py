"""`flux resource R [--states=up|all]`, in version 1 of Flux's format, and `flux resource drain NODE`."""

import json
import os
import sys

from tests.standins import cluster
from tests.standins.flux import Instance, has_crashed
from tests.standins.flux_batch import connect


def main(argv):
    spool = connect(["resource", *argv])
    instance = Instance.connect() if os.environ.get("FLUX_URI") else None
    if instance and len(argv) == 2 and argv[0] == "drain":
        instance.note(f"drained-{argv[1]}")
        return 0
    if argv not in (["R"], ["R", "--states=up"], ["R", "--states=all"]):
        sys.exit("usage: flux resource R [--states=STATES]")
    nodes = instance.nodes if instance else dict(enumerate(spool.nodes(1152), 1))
    # A drained node stays unless only those that are up are asked for; a dead one goes.
    nodes = {
        rank: node
        for rank, node in nodes.items()
        if not (
            has_crashed(node) or (instance and argv[-1] == "--states=up" and instance.has(f"drained-{node}"))
        )
    }
    hardware, prefix = cluster.Hardware(), spool.site["prefix"]
    counts = {"core": len(hardware.all_cores), "gpu": len(hardware.gpus)}
    children = {kind: f"0-{count - 1}" if count > 1 else "0" for kind, count in counts.items() if count}
    names = list(nodes.values())
    if all(node.startswith(prefix) for node in names):
        names = [f"{prefix}[{','.join(node.removeprefix(prefix) for node in names)}]"]
    execution = {"R_lite": [{"rank": cluster.commas(nodes), "children": children}], "nodelist": names}
    print(json.dumps({"version": 1, "execution": {**execution, "starttime": 0.0, "expiration": 0.0}}))
    return 0
