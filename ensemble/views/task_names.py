"""Finds the names that the shell offers for a TASK. It offers nothing rather than seem to hang."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from ensemble.journal import segments
from ensemble.journal.reader import JournalReader
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.summary import store
from ensemble.summary.census import Census
from ensemble.summary.files import Unusable
from ensemble.summary.totals import census_of

_MOST_BYTES_REPLAYED = 20_000_000
_MOST_TASKS_SEARCHED = 50_000


def completions(session: Path, start: str, most: int) -> list[str]:
    """Offers a pipeline, then one of its stages, then one of its tasks. Each is a TASK by itself."""
    stored = store.open_latest(session)
    state, position = (stored, stored.position) if stored else (SessionState(), Position())
    if _bytes_after(position, session) > _MOST_BYTES_REPLAYED:
        return []
    reader = JournalReader(session, position)
    try:
        for batch in reader.batches():
            for record in batch.records:
                reader.apply(record, batch, state)
        return _offers(census_of(state), start, most)
    except Unusable:
        return []


def _offers(census: Census, start: str, most: int) -> list[str]:
    def may_lead_to_one(path: str) -> bool:
        return path.startswith(start) or start.startswith(f"{path}/")

    def offered(names: Iterable[str]) -> list[str]:
        fitting = (name for name in names if name.startswith(start) and name.isprintable())
        return list(dict.fromkeys(islice(fitting, most)))

    names = enumerate(census.pipeline_names())
    pipelines = list(islice(((number, name) for number, name in names if may_lead_to_one(name)), most))
    if len(found := offered(name for _, name in pipelines)) > 1:
        return found
    stages = [
        stage
        for number, _ in pipelines
        for stage in census.pipeline(number).stages
        if may_lead_to_one(stage.path)
    ]
    if len(found := offered(stage.path for stage in stages)) > 1:
        return found
    sizes = [len(census.tally(stage)) for stage in stages]
    paths = (
        census.task_in(stage, each).path
        for stage, size in zip(stages, sizes, strict=True)
        for each in range(size)
    )
    found = offered(islice(paths, _MOST_TASKS_SEARCHED))
    return found if len(found) == most or sum(sizes) <= _MOST_TASKS_SEARCHED else []


def _bytes_after(position: Position, session: Path) -> int:
    """Returns about how much of the journal follows a position."""
    files = [*session.glob(segments.FORMAT_1), *session.glob(f"{segments.FOLDER}/*.jsonl")]
    first = segments.number_of(position.segment)
    later = (file for file in files if segments.number_of(file.name) >= first)
    return sum(file.stat().st_size for file in later) - position.offset
