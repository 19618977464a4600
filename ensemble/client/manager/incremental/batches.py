"""Says which `run()` of a script has brought each of a session's pipelines."""

from collections.abc import Iterator

from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.model.task import PipelineSpec
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal


def stored_pipelines(session: Session | None, state: SessionState) -> list[PipelineSpec]:
    """Returns a session's pipelines but the submitted ones, each with its `batch`. Services are of the first."""
    stored = [pipeline for pipeline in state.pipeline_specs() if not pipeline.submitted]
    found: dict[str, int] = {}
    if session and session.config().idle_seconds and any(p.is_written and not p.batch for p in stored):
        found = dict(_from_history(session))
    return [each if each.batch else replace(each, batch=found.get(each.uid, 1)) for each in stored]


def _from_history(session: Session) -> Iterator[tuple[str, int]]:
    """Yields the batches of format 1, which has not stored them: one begins when all before it have ended."""
    history: list[records.Record] = []
    journal = SessionJournal(session, read_only=True)
    journal.listeners.append(history.append)
    journal.read_all()
    batch, unended = 0, set[str]()
    for record in history:
        if isinstance(record, records.PipelineAdded) and record.pipeline.is_written:
            batch += not unended
            unended.add(record.pipeline.uid)
            yield record.pipeline.uid, batch
        elif isinstance(record, records.PipelineEnded):
            unended.discard(record.pipeline)
