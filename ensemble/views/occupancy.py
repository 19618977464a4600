"""Works out what is in use of the jobs' nodes at one moment, from the tasks that the journal has running."""

from collections import Counter
from collections.abc import Iterator

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.busy_job import BusyJob
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.node import Free
from ensemble.session.config import Config
from ensemble.summary.census import Census
from ensemble.views.job_nodes import JobNodes
from launch_methods.layout import Layout


class Occupancy:
    """Holds the places that are taken in a running job, and counts the cores and GPUs of its live nodes."""

    def __init__(self, nodes: JobNodes, census: Census) -> None:
        self.job, self.rules, self.config = nodes.job, nodes.rules, nodes.config
        live = nodes.live_nodes()
        self.cores = sum(kind.cores for kind in live.values())
        self.gpus = sum(kind.gpus for kind in live.values())
        idle = IdleJob({name: kind.topology for name, kind in nodes.nodes.items()}, nodes.rules)
        for name in nodes.nodes.keys() - live.keys():
            idle.remove_node(name)
        services = list(self._services(census))
        running = [
            (common.kind.shape, [run.layout for run in runs.values()])
            for common, runs in census.runs.items()
            if common.job == self.job.number and not common.is_service
        ]
        self.busy = BusyJob(idle, [(shape, [layout]) for shape, layout, _ in services], running)
        # A service has its place for as long as the job lasts, but only a running one has it in use.
        unused: Counter[Free] = Counter(self.busy.free())
        for shape, layout, is_running in services:
            if not is_running:
                unused.update(held.exactly for name, held in nodes.holdings(shape, layout) if name in live)
        self.cores_held = self.cores - sum(free.cores * times for free, times in unused.items())
        self.gpus_held = self.gpus - sum(sum(free.gpus) * times for free, times in unused.items()) / WHOLE_GPU

    def could_run(self, shape: Shape, pool: str) -> bool:
        """Returns whether such a task may be given to this job, of a session with pools, and fits its nodes."""
        return self.job.closing is None and self.job.may_take(pool) and self.busy.idle.fits(shape)

    def _services(self, census: Census) -> Iterator[tuple[Shape, Layout, bool]]:
        """Yields the shape and the place of each service that this job has started, and whether it runs."""
        for number in census.numbers_where(lambda pipeline: pipeline.spec.services):
            stage = census.pipeline(number).stages[0]
            for position in range(len(census.tally(stage))):
                task = census.task_in(stage, position)
                if task.job == self.job.number:
                    attempt = task.all_attempts[-1]
                    yield attempt.shape, attempt.layout, attempt.ended is None


def occupancies(census: Census, config: Config) -> dict[int, Occupancy]:
    """Returns, by number, the jobs that have nodes on which tasks can run."""
    jobs = (JobNodes(job, config) for job in census.state.live_jobs)
    return {nodes.job.number: Occupancy(nodes, census) for nodes in jobs if nodes.live_nodes()}
