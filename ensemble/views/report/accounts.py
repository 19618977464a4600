"""Works out where the jobs' time went, in seconds of nodes, of cores and of GPUs.

A node counts as busy by the larger of two shares: of its cores that tasks hold, and of its GPUs. So a node
whose GPUs are all at work is not idle for its spare cores, and no node is ever more than full.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ensemble.session.config import Config
from ensemble.views.job_nodes import NodeType
from ensemble.views.report.attempts import AttemptSpan, JobSpan


@dataclass
class Account:
    total: float = 0
    start_up: float = 0
    work: float = 0
    failed: float = 0

    @property
    def idle(self) -> float:
        return max(0, self.total - self.start_up - self.work - self.failed)


class Accounts(NamedTuple):
    nodes: Account
    cores: Account
    gpus: Account


@dataclass(slots=True)
class _Node:
    kind: NodeType
    since: float = 0
    cores: list[float] = field(default_factory=lambda: [0, 0])
    gpus: list[float] = field(default_factory=lambda: [0, 0])
    """Both as held now: for work, and for work that will be lost."""


def settle(config: Config, jobs: Sequence[JobSpan], attempts: Sequence[AttemptSpan]) -> Accounts:
    """Divides the time of all jobs into start-up, work, failed work and idle time."""
    accounts = Accounts(Account(), Account(), Account())
    for job in jobs:
        for account, size in zip(accounts, _size(config, job), strict=True):
            account.total += size * (job.ended - job.started)
            account.start_up += size * (job.ready - job.started)
        _charge_attempts(job, [each for each in attempts if each.job is job], accounts)
    return accounts


def _size(config: Config, job: JobSpan) -> tuple[int, int, int]:
    """Returns a job's numbers of nodes, cores and GPUs."""
    if kinds := job.nodes.values():
        return len(kinds), sum(kind.cores for kind in kinds), sum(kind.gpus for kind in kinds)
    # A job whose workers never joined was paid for all the same.
    handle, node = job.job.handle, config.topology
    nodes = (handle and handle.nodes) or config.job.nodes
    return nodes, nodes * len(node.usable_cores) if node else 0, nodes * len(node.gpus) if node else 0


def _charge_attempts(job: JobSpan, attempts: Sequence[AttemptSpan], accounts: Accounts) -> None:
    """Goes through the starts and ends of a job's attempts in order, and charges the time between them."""
    nodes = {name: _Node(kind) for name, kind in job.nodes.items()}
    events = [(attempt.ended, -1, number) for number, attempt in enumerate(attempts)]
    events += [(attempt.started, 1, number) for number, attempt in enumerate(attempts)]
    for time, sign, number in sorted(events):
        attempt, lost = attempts[number].attempt, attempts[number].is_lost
        for name, holding in job.holdings(attempt.shape, attempt.layout):
            node = nodes[name]
            if time > node.since and node.cores[0] + node.cores[1] > 1e-6:
                _charge(node, time - node.since, accounts)
            node.since = time
            node.cores[lost] += sign * holding.cores
            node.gpus[lost] += sign * holding.gpus


def _charge(node: _Node, seconds: float, accounts: Accounts) -> None:
    """Adds to the accounts what is held of a node for `seconds`."""
    cores, lost_cores = node.cores
    gpus, lost_gpus = node.gpus
    kind = node.kind
    accounts.cores.work += cores * seconds
    accounts.cores.failed += lost_cores * seconds
    accounts.gpus.work += gpus * seconds
    accounts.gpus.failed += lost_gpus * seconds
    # Work and failed work each have a claim by their own larger share, and divide the busy part by those.
    all_gpus = kind.gpus or 1
    busy = max((cores + lost_cores) / kind.cores, (gpus + lost_gpus) / all_gpus)
    claim = max(cores / kind.cores, gpus / all_gpus, 0)
    lost_claim = max(lost_cores / kind.cores, lost_gpus / all_gpus, 0)
    each = min(busy, 1) * seconds / (claim + lost_claim)
    accounts.nodes.work += claim * each
    accounts.nodes.failed += lost_claim * each
