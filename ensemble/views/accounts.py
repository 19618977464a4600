"""Works out where the jobs' time went, in seconds of nodes, of cores and of GPUs.

A node counts as busy by the larger of two shares: of its cores that tasks hold, and of its GPUs. So a node
whose GPUs are all at work is not idle for its spare cores, and no node is ever more than full.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ensemble.journal import node_hours
from ensemble.journal.state import SessionState
from ensemble.views.job_nodes import NodeType
from ensemble.views.spans import AttemptSpan, JobSpan


@dataclass
class Account:
    total: float = 0
    start_up: float = 0
    work: float = 0
    failed: float = 0

    def add(self, other: "Account") -> None:
        self.total += other.total
        self.start_up += other.start_up
        self.work += other.work
        self.failed += other.failed

    @property
    def busy(self) -> float:
        return self.work + self.failed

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


def settle(
    state: SessionState, jobs: Sequence[JobSpan], attempts: Sequence[AttemptSpan], now: float
) -> dict[str, Accounts]:
    """Divides the time of each pool's jobs into start-up, work, failed work and idle time.

    The nodes' total is what counts against `max_node_hours`, with that of the jobs that have joined.
    """
    by_pool: defaultdict[str, Accounts] = defaultdict(_no_accounts)
    of_job = {job: list(own) for job, own in groupby(attempts, key=attrgetter("job"))}
    for span in jobs:
        accounts = by_pool[span.job.pool]
        _charge_the_job(span, accounts)
        _charge_attempts(span, of_job.get(span, []), accounts)
    for job in state.jobs if state.pools else ():
        if job.started is None and (seconds := 3600 * node_hours.used_by(job, now)):
            by_pool[job.pool].nodes.add(Account(total=seconds, start_up=seconds))
    return {pool: accounts for pool, accounts in by_pool.items() if accounts.nodes.total}


def in_all(parts: Iterable[Accounts]) -> Accounts:
    whole = _no_accounts()
    for part in parts:
        for account, other in zip(whole, part, strict=True):
            account.add(other)
    return whole


def _no_accounts() -> Accounts:
    return Accounts(Account(), Account(), Account())


def _charge_the_job(span: JobSpan, accounts: Accounts) -> None:
    """Adds the time for which a job has held its nodes, and the part of that before they could take tasks."""
    begin = span.started - span.job.setup_seconds
    start_up = span.seconds(begin, span.ready)
    for (end, cores, gpus), nodes in _nodes(span).items():
        for account, size in zip(accounts, (_share(span), cores, gpus), strict=True):
            account.add(Account(nodes * size * span.seconds(begin, end), nodes * size * start_up))


def _nodes(span: JobSpan) -> Counter[tuple[float, int, int]]:
    """Counts a job's nodes by when it gave them up, and by their numbers of cores and GPUs."""
    job, node = span.job, span.config.topology
    found = Counter((span.end_of(name), kind.cores, kind.gpus) for name, kind in span.nodes.items())
    # A node whose worker never joined was paid for all the same.
    if absent := (node_hours.nodes_held(job) or span.config.job.nodes) - len(span.nodes):
        found[span.ended, len(node.usable_cores) if node else 0, len(node.gpus) if node else 0] += absent
    return found


def _share(span: JobSpan) -> float:
    """Returns the part of a node that all the job's cores or GPUs on it count as."""
    return span.job.size.node_share if span.job.size else span.config.job.node_share


def _charge_attempts(job: JobSpan, attempts: Sequence[AttemptSpan], accounts: Accounts) -> None:
    """Goes through the starts and ends of a job's attempts in order, and charges the time between them."""
    nodes, share = {name: _Node(kind) for name, kind in job.nodes.items()}, _share(job)
    events = [(attempt.ended, -1, number) for number, attempt in enumerate(attempts)]
    events += [(attempt.started, 1, number) for number, attempt in enumerate(attempts)]
    for time, sign, number in sorted(events):
        attempt, lost = attempts[number].attempt, attempts[number].is_lost
        for name, holding in job.holdings(attempt.shape, attempt.layout):
            node = nodes[name]
            if time > node.since and node.cores[0] + node.cores[1] > 1e-6:
                _charge(node, job.seconds(node.since, time), share, accounts)
            node.since = time
            node.cores[lost] += sign * holding.cores
            node.gpus[lost] += sign * holding.gpus


def _charge(node: _Node, seconds: float, share: float, accounts: Accounts) -> None:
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
    each = min(busy, 1) * share * seconds / (claim + lost_claim)
    accounts.nodes.work += claim * each
    accounts.nodes.failed += lost_claim * each
