"""HyperQueue, with the server and the worker that its Python package embeds."""

from comparison.contender import PythonPeer
from comparison.work import OUTPUT, Work, announce, received


class HyperQueue(PythonPeer):
    name = distribution = "hyperqueue"


def main(work: Work, setup: str) -> None:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    job = Job()
    for number in range(work.tasks):
        job.program(
            [work.program],
            stdout=f"{OUTPUT}/{number}.out" if work.files else None,
            stderr=f"{OUTPUT}/{number}.err" if work.files else None,
            deps=job.tasks[-1:] if work.chain else (),
        )
    with LocalCluster(worker_config=WorkerConfig(cores=work.slots)) as cluster:
        client = cluster.client()
        submitted = client.submit(job)
        progress = {}
        client.connection.wait_for_jobs([submitted.id], progress.update)
        announce(progress[submitted.id]["finished"])


if __name__ == "__main__":
    main(*received())
