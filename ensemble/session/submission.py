"""Submits a session's jobs: the first, and further ones after it has ended. Of all who try at once, one wins."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from ensemble.batch import local
from ensemble.batch.environment import inherited_environment
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import Refused
from ensemble.journal.file import JournalReader, JournalWriter
from ensemble.journal.queries import stages_ahead
from ensemble.journal.records import Notice, Record, SessionEnded, SessionResumed
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.model.shape import Shape
from ensemble.model.states import CANCELED, FAILED
from ensemble.scheduler.queue import Scheduler
from ensemble.session import job_script
from ensemble.session.config import Config, Sizing
from ensemble.session.directory import Epoch, Session, write_whole
from ensemble.session.messages import Cancel
from ensemble.text import count

_MOST_TASKS_SIZED = 20_000


def submit(session: Session, epoch: Epoch, request: JobRequest, origin: str, attached: bool = False) -> None:
    """Writes the batch script, submits it, and notes the job in the epoch.

    If `attached`, the script is started here, inside the user's own job. Raises `Refused` or `OSError` if there is
    no job.
    """
    write_whole(session.script, job_script.render(request, session, epoch, origin).encode(), mode=0o700)
    if attached:
        job = JobHandle("local", local.start(session.script, session.log, inherited_environment()))
    else:
        job = SYSTEMS[request.system].submit(replace(request, mark=epoch.mark), session.script, session.log)
    epoch.set_job(job)


def reopen(
    session: Session,
    epoch: Epoch,
    offset: int,
    records: Sequence[Record],
    request: JobRequest,
    origin: str,
    attached: bool = False,
) -> None:
    """Appends the records that resume an ended session, and submits its next job.

    `epoch` has been claimed, and the journal is sound up to `offset`. If this raises, the session has ended again.
    """
    try:
        with contextlib.closing(JournalWriter(session.journal, offset)) as journal:
            journal.append(records)
            journal.sync()
            try:
                submit(session, epoch, request, origin, attached)
            except (Refused, OSError) as error:
                cause = Cause("pilot", f"a further job could not be submitted: {error}")
                journal.append([SessionEnded(time.time(), FAILED, cause)])
                raise
    except (Refused, OSError) as error:
        epoch.disown()
        if isinstance(error, Refused):
            raise
        raise Refused(f"cannot write to {session.directory}: {error.strerror}. Check the quota.") from None


def submit_next_job(session: Session, last: Epoch) -> None:
    """Submits the job that `max_allocations` allows. No task of the `last` one may be alive."""
    epoch = session.epoch(last.number + 1)
    if not epoch.claim(local.own_id()):
        return
    reader = JournalReader(session.journal)
    config = session.config()
    now = time.time()
    state = SessionState(reader.read())
    if not (state.continues and state.cause):
        epoch.release()
        return
    if cancels := [each for each in session.collect(keep=True) if isinstance(each, Cancel) and not each.uid]:
        with contextlib.closing(JournalWriter(session.journal, reader.offset)) as journal:
            journal.append([SessionEnded(now, CANCELED, Cause("canceled", cancels[0].reason))])
        epoch.release()
        return
    why = state.cause.message.splitlines()[0].partition(";")[0].partition(". ")[0]
    resumed = SessionResumed(now, automatic=True)
    state.apply(resumed)
    request = replace(config.job, nodes=nodes_for(state, config))
    size = "" if request.system == "local" else f", on {count(request.nodes, 'node')}"
    notice = Notice(
        now, f"Going on in allocation {state.allocations} of {config.max_allocations}{size}: {why}."
    )
    with contextlib.suppress(Refused):  # The journal has the cause.
        reopen(session, epoch, reader.offset, [resumed, notice], request, config.origin)


def nodes_for(state: SessionState, config: Config) -> int:
    """Returns the fewest nodes on which every pipeline can run the largest stage that it has left, all at once."""
    if config.sizing is None or state.unfinished > _MOST_TASKS_SIZED:
        return config.job.nodes
    sizing = config.sizing
    shapes: set[Shape] = set()
    peak: list[Shape] = []
    for pipeline in state.pipelines.values():
        stages = (
            pipeline.stages if pipeline.spec.services else list(stages_ahead(pipeline, config.on_failure))
        )
        if any(stage.spec.callback for stage in stages) or config.idle_seconds:
            return config.job.nodes  # What the script will add is not known.
        left = [[task.spec.shape for task in stage.tasks if task.ended is None] for stage in stages]
        shapes.update(shape for stage in left for shape in stage)
        peak += max(left, key=lambda stage: sum(_weight(shape, sizing) for shape in stage), default=[])

    def is_enough(number: int) -> bool:
        # The cap on launches is no reason for more nodes, nor for fewer.
        rules = sizing.rules._replace(max_launches=0)
        scheduler = Scheduler({f"node{i}": sizing.node for i in range(number)}, rules)
        if not all(map(scheduler.fits, shapes)):
            return False
        for index, shape in enumerate(peak):
            scheduler.submit(index, shape)
        return len(scheduler.schedule()) == len(peak)

    return sizing.least_nodes + bisect_left(range(sizing.least_nodes, config.job.nodes), True, key=is_enough)


def _weight(shape: Shape, sizing: Sizing) -> float:
    """Returns roughly how many nodes a task of this shape takes."""
    worth = shape.nodes_worth(sizing.node, share_cores=True)
    return max(worth.cores, worth.gpus)
