"""Makes a seed's pools, and gives its tasks the pools and the GPUs that tell them apart."""

from msgspec.structs import replace

from ensemble.journal.pools import Pool, Pools
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Sizing
from resource_configs.topology import Topology, regular_cores, spread_gpus

NODE = Topology(regular_cores(1, 2, 1), memory_mb=1000)
_FOUR_CORES = regular_cores(1, 4, 1)
NODES = {
    "": NODE,
    "cpu": NODE,
    "gpu": Topology(_FOUR_CORES, spread_gpus(1, _FOUR_CORES), memory_mb=2000),
    "small": Topology(regular_cores(1, 1, 1), memory_mb=1000),
}
"""By pool. A pool's queue has the pool's name."""
_ON_A_GPU = Shape((RankShape(gpus=WHOLE_GPU),))


def has_pools(seed):
    """Returns whether a seed has pools, or gets them by `ensemble join`. Such a seed takes several times as long."""
    return seed % 7 == 4


class RandomPools:
    """Chooses among one unnamed pool of several jobs, two or three named ones, and none until a job joins."""

    def __init__(self, random, nodes):
        """Each task fits so many `nodes` of the first pool, or else a node with a GPU."""
        self._random = random
        self.names = random.choice([(), ("",), ("cpu", "gpu"), ("cpu", "gpu"), ("cpu", "gpu", "small")])
        self._nodes = {"": nodes, "cpu": nodes, "gpu": random.randint(1, 2), "small": 1}

    def added_to(self, config):
        if not self.names:
            return replace(config, sizing=Sizing(NODE, Rules(), config.job.nodes))
        choice = self._random.choice
        pools = tuple(self._pool(name, config.job_settings) for name in self.names)
        dearest = max(each.settings.job.nodes * each.settings.job.minutes / 60 for each in pools)
        budget = choice([0, 0, dearest * choice([1, 1.5, 4])])
        jobs = sum(each.max_jobs for each in pools)
        described = Pools(
            pools,
            max_allocations=0 if budget else choice([jobs, jobs + 3, 30]),
            max_node_hours=budget,
            idle_seconds=choice([0, 5, 100]),
            counts_every_job=self.names == ("",),
        )
        return replace(config.for_job(pools[0].settings), pools=described)

    def placed(self, spec):
        """Returns the task, at times with a pool that it fits, or with a GPU."""
        random, ranks = self._random, spec.shape.ranks
        if "gpu" in self.names and ranks == 1 and not spec.retry_memory and random.random() < 0.15:
            return replace(spec, shape=_ON_A_GPU, pool=random.choice(["", "gpu"]))
        fitting = [name for name in self.names if ranks < len(NODES[name].cores) * self._nodes[name]]
        return replace(spec, pool=random.choice(fitting)) if fitting and random.random() < 0.4 else spec

    def _pool(self, name, settings):
        choice, minutes = self._random.choice, self._random.choice([1, 3, 20])
        job = replace(
            settings.job,
            queue=name,
            nodes=self._nodes[name],
            minutes=minutes,
            min_nodes=choice([0, 0, 1]) * (self._nodes[name] > 1),
            min_minutes=choice([0, 0, 1]) * (minutes > 1),
        )
        return Pool(
            name,
            replace(settings, job=job),
            NODES[name],
            Rules(),
            max_jobs=choice([1, 2, 3]),
            shrink=choice([False, True]),
        )
