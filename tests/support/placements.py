"""Places tasks on a topology, and finds the cores that belong to CPUs or are near GPUs."""

from tests.support.scheduler_audit import Audit, cluster


def run(topology, kind, nodes=1, tasks=1):
    audit = Audit(cluster(nodes, topology))
    for _ in range(tasks):
        audit.submit(kind)
    assert len(audit.schedule()) == tasks
    return [rank for layout in audit.running.values() for rank in layout.ranks()]


def cores_of(topology, cpus):
    return [core for core in topology.cores if set(core.cpus) & set(cpus)]


def near(topology, gpus):
    return {core for gpu in topology.gpus if gpu.id in gpus for core in gpu.cores}
