"""Works out where the jobs' time went, in seconds of nodes, of cores and of GPUs.

A node counts as busy by the larger of two shares: of its cores that tasks hold, and of its GPUs. So a node
whose GPUs are all at work is not idle for its spare cores, and no node is ever more than full.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from ensemble.journal import node_hours
from ensemble.journal.jobs import Job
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


_Change = tuple[float, bool, float, float]
"""A time, whether the work will be lost, and by how many cores and GPUs what it holds of a node changes then."""


def settle(
    state: SessionState, jobs: Sequence[JobSpan], attempts: Sequence[AttemptSpan], now: float
) -> dict[str, Accounts]:
    """Divides the time of each pool's jobs into start-up, work, failed work and idle time.

    The nodes' total is what counts against `max_node_hours`, with that of the jobs that have joined.
    """
    by_pool: defaultdict[str, Accounts] = defaultdict(_no_accounts)
    in_job = {job: list(own) for job, own in groupby(attempts, key=attrgetter("job"))}
    for span in jobs:
        accounts = by_pool[span.job.pool]
        _charge_the_job(span, accounts)
        _charge_attempts(span, in_job.get(span, []), accounts)
    for job in state.jobs if state.pools else ():
        if job.started is None:
            by_pool[job.pool].nodes.add(of_job(job, None, now))
    return {pool: accounts for pool, accounts in by_pool.items() if accounts.nodes.total}


def of_job(job: Job, span: JobSpan | None, now: float) -> Account:
    """Returns the total and the start-up of one job's nodes. It has no span if its pilot has not started."""
    if span is None:
        seconds = 3600 * node_hours.used_by(job, now) if job.size else 0
        return Account(total=seconds, start_up=seconds)
    _charge_the_job(span, accounts := _no_accounts())
    return accounts.nodes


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
        for account, size in zip(accounts, (span.node_share, cores, gpus), strict=True):
            account.add(Account(nodes * size * span.seconds(begin, end), nodes * size * start_up))


def _nodes(span: JobSpan) -> Counter[tuple[float, int, int]]:
    """Counts a job's nodes by when it gave them up, and by their numbers of cores and GPUs."""
    node = span.config.topology
    found = Counter((span.end_of(name), kind.cores, kind.gpus) for name, kind in span.nodes.items())
    if absent := span.absent_nodes:
        found[span.ended, len(node.usable_cores) if node else 0, len(node.gpus) if node else 0] += absent
    return found


def _charge_attempts(job: JobSpan, attempts: Sequence[AttemptSpan], accounts: Accounts) -> None:
    """Adds what a job's attempts have held, of cores and GPUs and then of each node."""
    changes: defaultdict[str, list[_Change]] = defaultdict(list)
    core_seconds, gpu_seconds = [0.0, 0.0], [0.0, 0.0]
    for span in attempts:
        start, end, is_lost = job.unsuspended(span.started), job.unsuspended(span.ended), span.is_lost
        for name, (cores, gpus, _) in job.holdings(span.attempt.shape, span.attempt.layout):
            changes[name] += (start, is_lost, cores, gpus), (end, is_lost, -cores, -gpus)
            core_seconds[is_lost] += cores * (end - start)
            gpu_seconds[is_lost] += gpus * (end - start)
    accounts.cores.add(Account(0, 0, *core_seconds))
    accounts.gpus.add(Account(0, 0, *gpu_seconds))
    for name, own in changes.items():
        own.sort(key=itemgetter(0))
        work, failed = _busy_seconds(job.nodes[name], own)
        accounts.nodes.add(Account(work=work * job.node_share, failed=failed * job.node_share))


def _busy_seconds(node: NodeType, changes: Sequence[_Change]) -> tuple[float, float]:
    """Returns for how long a node was busy with work, and with failed work. The changes are in their order."""
    all_cores, all_gpus = node.cores, node.gpus or 1
    since = work = failed = cores = gpus = lost_cores = lost_gpus = 0.0
    for time, is_lost, more_cores, more_gpus in changes:
        if lost_cores > 1e-9:
            # Work and failed work each have a claim by their own larger share, and divide the busy part by those.
            claim, lost_claim = max(cores, gpus, 0), max(lost_cores, lost_gpus)
            each = min(max(cores + lost_cores, gpus + lost_gpus), 1) * (time - since) / (claim + lost_claim)
            work += claim * each
            failed += lost_claim * each
        elif cores > 1e-9 and time > since:
            work += min(max(cores, gpus), 1) * (time - since)
        since = time
        if is_lost:
            lost_cores += more_cores / all_cores
            lost_gpus += more_gpus / all_gpus
        else:
            cores += more_cores / all_cores
            gpus += more_gpus / all_gpus
    return work, failed
