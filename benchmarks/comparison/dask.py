"""Dask distributed on a LocalCluster without a dashboard, as threads of one process or a process a slot."""

from functools import partial

from comparison.contender import PythonPeer
from comparison.work import Work, announce, received, run_task, task_options


class Dask(PythonPeer):
    name = "dask"
    distribution = "distributed"

    def setups(self, work: Work) -> tuple[str, ...]:
        return ("threads", "processes")


def main(work: Work, setup: str) -> None:
    import dask
    from distributed import Client, LocalCluster, Worker

    dask.config.set(
        {
            # Send tasks ahead, and do not sample the workers' stacks.
            "distributed.scheduler.worker-saturation": float("inf"),
            "distributed.worker.profile.enabled": False,
        }
    )
    if setup == "threads":
        shape = {"processes": False, "worker_class": Worker, "n_workers": 1, "threads_per_worker": work.slots}
    else:
        shape = {"host": "127.0.0.1", "n_workers": work.slots, "threads_per_worker": 1}
    task = partial(run_task, **task_options(work))
    keys = [f"task-{number}" for number in range(work.tasks)]
    # One graph, so that no step of a chain waits for the client.
    graph = {key: (task, n, keys[n - 1] if work.chain and n else None) for n, key in enumerate(keys)}
    with LocalCluster(dashboard_address=None, **shape) as cluster, Client(cluster) as client:
        announce(sum(client.get(graph, keys)))


if __name__ == "__main__":
    main(*received())
