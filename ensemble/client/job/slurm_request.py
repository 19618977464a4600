"""Works out the nodes, cores, GPUs and memory that a new Slurm job asks for."""

import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from ensemble.batch import slurm
from ensemble.batch.slurm_cluster import Partition, SlurmCluster
from ensemble.batch.slurm_text import partition_for
from ensemble.client.job import cluster, fit, shared_nodes
from ensemble.exceptions import Refused
from ensemble.launching.nodes import nominal
from ensemble.model.shape import Shape
from ensemble.scheduler.rules import Rules
from ensemble.text import count
from ensemble.workflow.resource import ResourceDescription
from resource_configs.directives import names_gpus
from resource_configs.queues import choose_queue
from resource_configs.schema import Machine
from resource_configs.topology import Topology


class SlurmNodes(NamedTuple):
    """The nodes of a job that is yet to be submitted."""

    node: Topology
    """One of them, as the job will have it."""
    number: int
    directives: list[str]
    """The header options that get such nodes."""
    offer: shared_nodes.Offer | None = None
    """For a job that is to have only a part of `node`."""


def cluster_for(users_options: Sequence[str]) -> SlurmCluster:
    """Returns the cluster that a job with these options goes to, or the first of several."""
    return SlurmCluster(next(iter(slurm.clusters_asked_for(users_options)), ""))


@dataclass
class SlurmRequest:
    """What a run needs of a Slurm job, from which `nodes` works out what to ask for."""

    machine: Machine
    wanted: ResourceDescription
    users_options: Sequence[str]
    shapes: Collection[Shape]
    rules: Rules
    smt: int | None
    needs_gpus: bool
    count_nodes: Callable[[Topology], int]
    """Returns how many such nodes the job needs."""
    warnings: list[str] = field(default_factory=list)

    def nodes(self, described: Topology | None, minutes: int, here: bool) -> SlurmNodes:
        """Returns the job's nodes. Unless the machine is `here`, Slurm is asked only if no node is `described`."""
        options, replaced = self.users_options, self.machine.batch.replace_options
        site = cluster_for(options)
        self._warn_of_ignored_variables()
        choice = None
        if described is None:
            choice = self._choose(site)
            node, directives = choice.node, list(choice.directives)
        else:
            node, directives = cluster.with_users_gpus(described, options), []
        queue = choose_queue(self.machine, self.wanted.queue, self.count_nodes(node), minutes)
        partition = partition_for([*queue.directives, *options])
        may_ask = here or choice is not None
        if not self.wanted.exclusive:
            whole = described or (nominal(choice.kind) if choice else node)
            offer = self._offer(whole, node, site if may_ask else None, partition)
            number = self.count_nodes(offer.most)
            if choice:
                self._check_partition(choice.partition, number, minutes)
            smt = [f"--threads-per-core={self.smt}"] if choice and self.smt else []
            return SlurmNodes(offer.most, number, smt, offer)
        if cluster.needs_cpu_request(replaced, options):
            node = cluster.within_cpu_limit(node, site.cpu_limit(partition) if may_ask else None)
            directives.append(f"--ntasks-per-node={len(node.usable_cpus)}")
        # A machine file that replaces `--mem` has the last word.
        memory = cluster.memory(
            site if may_ask and "--mem" not in replaced else None, partition, node, options
        )
        if memory and memory.directive:
            directives.append(memory.directive)
        node = cluster.limited(node, memory)
        number = self.count_nodes(node)
        if choice:
            self._check_partition(choice.partition, number, minutes)
            cluster.check_gpu_nodes(choice, number)
            if choice.needs_its_memory and not memory:
                directives.append(cluster.large_nodes(site, choice, number))
        return SlurmNodes(node, number, directives)

    def _offer(
        self, whole: Topology, node: Topology, site: SlurmCluster | None, partition: str | None
    ) -> shared_nodes.Offer:
        """Returns how much of a shared node a job can have. Without a `site` to ask, no limit is known."""
        offer = shared_nodes.Offer(whole, node, has_named_gpus=names_gpus(self.users_options))
        # A machine file that lists the queues knows better: a site's filter may move a job by its QOS.
        if site and self.machine.batch.shared_queues is None and site.gives_whole_nodes(partition):
            where = f"the partition '{partition}'" if partition else "the default partition"
            raise Refused(
                f"exclusive: every job in {where} gets whole nodes. {shared_nodes.WHOLE_NODES}, or set `queue` to a "
                "partition whose nodes are shared."
            )
        if site is None:
            return offer
        node, limit = cluster.within_cpu_limit(node, site.cpu_limit(partition)), site.memory_limit(partition)
        if limit and limit.per_cpu:
            return offer._replace(most=node, megabytes_per_cpu=limit.megabytes)
        return offer._replace(most=cluster.limited(node, cluster.Memory(limit.megabytes) if limit else None))

    def _warn_of_ignored_variables(self) -> None:
        if ignored := slurm.Slurm().ignored_variables():
            self.warnings.append(
                f"The job does not get {', '.join(ignored)}, which would override its header. "
                "Use the resource description and its `batch_options`."
            )

    def _choose(self, site: SlurmCluster) -> cluster.Choice:
        if not shutil.which("sinfo"):
            raise Refused(
                f"Slurm describes {self.machine.name}, and there is no `sinfo` here. Run this on the cluster."
            )

        def fits(shape: Shape, node: Topology) -> bool:
            needed = fit.fewest_nodes(shape, node, self.rules)
            return needed is not None and needed <= (self.wanted.nodes or inf)

        queue = partition_for(self.users_options, self.wanted.queue or self.machine.batch.queue)
        return cluster.choose(
            site.partition(queue), self.smt, self.needs_gpus, self.shapes, fits, self.users_options
        )

    def _check_partition(self, partition: Partition, number: int, minutes: int) -> None:
        if number > partition.size:
            has = count(partition.size, "node")
            raise Refused(
                f"the job needs {number} nodes, and the partition '{partition.name}' has {has}. Ask for less."
            )
        if partition.minutes and minutes > partition.minutes:
            limit = f"the partition '{partition.name}' allows {partition.minutes} minutes"
            self.warnings.append(f"The walltime is {minutes}, but {limit}; the job may never start.")
