"""Answers the requests that bring work, which any owner of a session can apply: its pilot, or else a client.

It does no I/O, since the pilot's core uses it.
"""

from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.model.task import PipelineSpec, StageSpec
from ensemble.session.messages import Request, Revise, Submit

KINDS = (Submit, Revise)
"""Their senders wait for the answer. One that a session's end has overtaken is answered as too late."""


def answer(state: SessionState, request: Request, now: float) -> list[Record]:
    """Returns the records that apply a request of one of the `KINDS`. The last is its answer."""
    if isinstance(message := request.message, Revise):
        return [overtaken(request, now)] if message.is_overtaken(state) else revised(request, now)
    assert isinstance(request.message, Submit), "the caller has checked the kind"
    added, uid = submitted(state, request.message, now)
    return [*added, records.RequestAnswered(now, request.sender, request.number, added=uid)]


def revised(request: Request, now: float) -> list[Record]:
    assert isinstance(request.message, Revise), "the caller has checked the kind"
    return [*request.message.records_at(now), records.RequestAnswered(now, request.sender, request.number)]


def overtaken(request: Request, now: float) -> Record:
    return records.RequestAnswered(now, request.sender, request.number, "another edit has come first")


def submitted(state: SessionState, message: Submit, now: float) -> tuple[list[Record], str]:
    """Returns the records that add a submission's tasks as a pipeline, and that pipeline's uid."""
    pipeline = pipeline_of(state, message)
    found: list[Record] = [records.GroupsDefined(now, message.groups)] if message.groups else []
    found.append(records.PipelineAdded(now, pipeline))
    if message.provenance:
        found.append(records.ProvenanceNoted(now, message.provenance))
    return found, pipeline.uid


def pipeline_of(state: SessionState, message: Submit) -> PipelineSpec:
    """Returns the pipeline that a submission would be if it were the next.

    The uids are counted apart from those of a file or a script, which may yet add more of its own.
    """
    number = state.submissions + 1
    tasks = tuple(
        replace(task, uid=f"submitted.{position:06d}")
        for position, task in enumerate(message.tasks, state.submitted_tasks)
    )
    stage = StageSpec(f"submission.{number:04d}.stage", tasks, f"submit-{number}")
    return PipelineSpec(f"submission.{number:04d}", (stage,), "submitted", submitted=True)
