"""`flux resource R [--states=up|down]`, in version 1 of Flux's format, and `flux resource drain NODE`."""

import json
import os
import sys

from tests.support.standins import cluster
from tests.support.standins.flux import Instance, has_crashed
from tests.support.standins.flux_batch import connect, own_job


def main(argv):
    spool = connect(["resource", *argv])
    instance = Instance.connect() if os.environ.get("FLUX_URI") else None
    if instance and len(argv) == 2 and argv[0] == "drain":
        instance.note(f"drained-{argv[1]}")
        return 0
    if argv not in (["R"], ["R", "--states=up"], ["R", "--states=down"]):
        sys.exit("usage: flux resource R [--states=STATES]")
    nodes = instance.nodes if instance else dict(enumerate(spool.nodes(1152), 1))
    # A drained node is among all nodes, and a dead one is not.
    drained = {node for node in nodes.values() if instance and instance.has(f"drained-{node}")}
    wanted = {"--states=up": [False], "--states=down": [True]}.get(argv[-1], [False, True])
    nodes = {
        rank: node for rank, node in nodes.items() if not has_crashed(node) and (node in drained) in wanted
    }
    hardware, prefix = cluster.Hardware(), spool.site["prefix"]
    counts = {"core": len(hardware.all_cores), "gpu": len(hardware.gpus)}
    counts = ((job := own_job()) and job.read()["part"]) or counts
    children = {kind: f"0-{count - 1}" if count > 1 else "0" for kind, count in counts.items() if count}
    names = list(nodes.values())
    if all(node.startswith(prefix) for node in names):
        names = [f"{prefix}[{','.join(node.removeprefix(prefix) for node in names)}]"]
    execution = {"R_lite": [{"rank": cluster.commas(nodes), "children": children}], "nodelist": names}
    execution = execution if nodes else {"R_lite": [], "nodelist": []}
    print(json.dumps({"version": 1, "execution": {**execution, "starttime": 0.0, "expiration": 0.0}}))
    return 0
