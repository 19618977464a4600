"""HyperQueue, with the server and the worker that its Python package embeds."""

import os
import time
from typing import Any

from comparison.contender import PythonPeer
from comparison.work import BASH, OUTPUT, Work, announce, received


class HyperQueue(PythonPeer):
    name = distribution = "hyperqueue"


class Glimpse(Exception):
    """Carries the jobs' progress out of `wait_for_jobs`."""


def wait(client: Any, job: int) -> int:
    """The number of tasks that succeeded. The client's own wait looks only once a second, so it is cut short."""

    def leave(progress: dict[int, dict[str, int]]) -> None:
        raise Glimpse(progress)

    start = time.monotonic()
    while True:
        try:
            client.connection.wait_for_jobs([job], leave)
        except Glimpse as glimpse:
            if (progress := glimpse.args[0][job])["completed"]:
                return int(progress["finished"])
        time.sleep(max(0.005, (time.monotonic() - start) / 100))


def main(work: Work, setup: str) -> None:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    job = Job()
    for number in range(work.tasks):
        if work.is_shell_text:
            directory = os.path.abspath(f"{OUTPUT}/{number}")  # Its worker makes that.
            job.program(
                [BASH, "-c", work.script], cwd=directory, stdout=f"{directory}/out", stderr=f"{directory}/err"
            )
            continue
        job.program(
            [work.program],
            stdout=f"{OUTPUT}/{number}.out" if work.files else None,
            stderr=f"{OUTPUT}/{number}.err" if work.files else None,
            deps=job.tasks[-1:] if work.chain else (),
        )
    with LocalCluster(worker_config=WorkerConfig(cores=work.slots)) as cluster:
        client = cluster.client()
        announce(wait(client, client.submit(job).id))


if __name__ == "__main__":
    main(*received())
