"""Builds the phrases about one of several jobs, for the views of a session with pools."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.model.states import CANCELED
from ensemble.text import count
from ensemble.views import phrases


def listed(state: SessionState) -> list[Job]:
    """Returns the jobs that users are shown: all but the requests of which, by nobody's fault, nothing has come."""
    return [job for job in state.jobs if not (job.refusal == "limit" or _was_withdrawn(job))]


def _was_withdrawn(job: Job) -> bool:
    """Returns whether a pool's request has been dropped, or left unclaimed, before anybody submitted it."""
    if job.settings is None or job.ended is None or job.handle or job.started is not None or job.refusal:
        return False
    return job.closing is not None or job.state == CANCELED


def batch_handle(job: Job) -> JobHandle | None:
    """Returns the batch job that this job is, or runs in. One on this computer has none."""
    handle = job.handle and (job.handle.inside or job.handle)
    return handle if handle and handle.system != "local" else None


def name(job: Job) -> str:
    """Names a job as the batch system does, or else by its number in the session."""
    return phrases.job(handle) if (handle := batch_handle(job)) else f"job {job.number}"


def with_pool(job: Job) -> str:
    return name(job) + (f" (pool {job.pool})" if job.pool else "")


def queue_of(job: Job) -> str:
    return job.settings.job.queue if job.settings else ""


def _asked_nodes(job: Job) -> str:
    """Returns how many nodes a job has asked for, as a number or a range."""
    if (size := job.size) is None:
        return ""
    return f"{size.min_nodes:,} to {size.nodes:,}" if 0 < size.min_nodes < size.nodes else f"{size.nodes:,}"


def nodes(job: Job) -> str:
    """Returns how many nodes a job has got and what has become of them, or else how many it has asked for."""
    parts = [f"{len(job.nodes):,}" if job.nodes else _asked_nodes(job)]
    if job.size and job.size.node_share < 1:
        parts[0] += " shared"
    parts += [f"{len(job.released):,} given back"] if job.released else []
    parts += [f"{len(job.lost):,} lost"] if job.lost else []
    return ", ".join(parts)


def first_cells(job: Job) -> tuple[str, str, str]:
    """Returns a job's number, id and pool, for a table."""
    handle = batch_handle(job)
    pool = phrases.line(job.pool, 30) + (" (joined)" if job.is_joined else "")
    return str(job.number), handle.id if handle else "", pool.strip()


def request(job: Job) -> str:
    """Says what a job has asked for."""
    if (size := job.size) is None:
        return ""
    noun = "node" if size.node_share == 1 else "shared node"
    parts = [count(size.nodes, noun).replace(f"{size.nodes:,}", _asked_nodes(job), 1)]
    if size.minutes:
        least = f"{size.min_minutes:,} to " if 0 < size.min_minutes < size.minutes else ""
        parts.append(f"{least}{size.minutes:,} min")
    return ", ".join(parts) + (f", in queue {queue}" if (queue := queue_of(job)) else "")


def ending(job: Job) -> str:
    """Says in a word or two why a job has ended, or is ending. It is empty if that is simply the session's end."""
    if job.refusal:
        return "refused"
    why = job.closing.why if job.closing else ""
    if why == "unneeded" and job.started is None:
        return "not needed"
    if cause := job.cause or (job.closing and job.closing.cause):
        return cause.kind
    return "idle" if why in ("idle", "unneeded") else ""


def summed_up(ended: Sequence[Job]) -> list[str]:
    """Returns the line, if any is needed, that stands for the ended jobs that a table leaves out."""
    endings = Counter(ending(job) or job.state.lower() for job in ended)
    how = ", ".join(f"{number:,} {why}" for why, number in endings.most_common())
    return [f"... and {count(len(ended), 'earlier job')}: {how}; --json has all."] if ended else []


def as_json(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "pool": job.pool or None,
        "state": job.state,
        "nodes": job.nodes,
        "submitted": job.submitted,
        "started": job.started,
        "ended": job.ended,
        "cause": phrases.cause_as_json(job.cause),
        **({"released": job.released} if job.settings else {}),
    }


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
