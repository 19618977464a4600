"""Opens a session's latest usable summary, and writes the next one."""

import contextlib
import gc
from itertools import chain
from operator import attrgetter
from pathlib import Path

from msgspec import Raw

from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.journal import segments
from ensemble.journal.disk import DISK, Disk
from ensemble.journal.reader import JournalReader
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.summary import rows
from ensemble.summary.files import Folder, Summary, Unusable
from ensemble.summary.partial import PartialState
from ensemble.summary.totals import bring_up_to_date

WRITE_ERRORS = (OSError, OverflowError)
"""The second is for a number of more than 64 bits, which the journal can hold and the index cannot."""

_RECORDS_PER_SUMMARY = 200_000
"""A writer that is far behind writes on its way, for the readers' sake and for that of its memory."""
_COST_OF_A_CHANGE = 2
"""Storing one change in an index costs about as much as storing so many tasks anew."""


def open_latest(session: Path, disk: Disk = DISK) -> PartialState | None:
    """Returns the state at the position of the latest summary that is whole and belongs to this journal."""
    folder = Folder(session, disk)
    for summary in folder.summaries():
        if summary.layout == rows.LAYOUT and _is_in_journal(summary.position, session, disk):
            with contextlib.suppress(Unusable):
                return PartialState(folder, summary)
    return None


def update(session: Path, state: SessionState, position: Position, latest: float, disk: Disk = DISK) -> None:
    """Leaves a sound summary of a whole state, which is that of the committed records up to `position`.

    `latest` is the time of the last of them. It goes on from the last summary if little has changed since, and
    otherwise stores the state anew. Raises one of `WRITE_ERRORS`.
    """
    folder = Folder(session, disk)
    with collector_paused():
        if (stored := open_latest(session, disk)) and stored.summary:
            # One record can change every task, but then the counts show it.
            changes = position.records - stored.position.records + (state.counts - stored.counts).total()
            # To be stored anew, the rows of all finished copies of sweeps would have to be in memory at once.
            is_cheaper = state.sweeps or changes < len(state.tasks) / _COST_OF_A_CHANGE
            if stored.revisions == state.revisions and is_cheaper:
                with contextlib.suppress(Unusable, Refused):
                    folder.check(stored.summary.files)
                    while stored and _advance(folder, stored, JournalReader(session, stored.position, disk)):
                        stored = None
                        gc.collect()  # A state is full of cycles.
                        stored = open_latest(session, disk)
                    return
        _write(folder, PartialState.sharing(folder, state, latest), position)
        folder.remove_old()


def advance(session: Path, disk: Disk = DISK, check: bool = False) -> bool:
    """Writes the next summary, if there are new records, at a cost that goes with them.

    Returns whether it has stopped short of the journal's end. If the last summary is unusable, it starts over; with
    `check`, it reads the whole index to find out. Raises one of `WRITE_ERRORS`, and `Refused` for a damaged journal.
    """
    folder = Folder(session, disk)
    with collector_paused():
        if (state := open_latest(session, disk)) and state.summary:
            with contextlib.suppress(Unusable, Refused):
                if check:
                    folder.check(state.summary.files)
                return _advance(folder, state, JournalReader(session, state.position, disk))
        return _advance(folder, PartialState(folder, None), JournalReader(session, disk=disk))


def _advance(folder: Folder, state: PartialState, reader: JournalReader) -> bool:
    start, is_behind = reader.position, False
    for batch in reader.batches():
        for record in batch.records:
            reader.apply(record, batch, state)
        # A writer that starts over has all in memory anyway.
        if state.summary and reader.position.records > start.records + _RECORDS_PER_SUMMARY:
            is_behind = True
            break
    if reader.position != start and reader.position.segment not in ("", segments.FORMAT_1):
        _write(folder, state, reader.position)
        folder.remove_old()
    return is_behind


def _write(folder: Folder, state: PartialState, position: Position) -> None:
    """Stores all that the state has loaded."""
    # A pause that is over no longer sets its task apart, but no record says that it is.
    state.load_where(attrgetter("has_paused"), attrgetter("may_pause"))
    bring_up_to_date(state)
    tasks, pipelines = state.task_rows, state.pipeline_rows
    for number, pipeline in state.loaded_pipelines.items():
        stages = [state.stage_rows[stage] for stage in pipeline.stages]
        pipelines.put(number, pipeline.spec.uid, rows.pack_pipeline(pipeline, stages))
        if number >= state.stored_pipelines:
            pipelines.name(number, pipeline.spec.uid)
        for stage, first, _ in stages:
            for task in state.to_store(stage):
                tasks.put(task.index, task.spec.uid, rows.pack_task(task, number, first))
                if state.may_be_unlisted(task):
                    tasks.name(task.index, task.spec.uid)
                    tasks.name(task.index, task.path)
    summary = Summary(
        rows.LAYOUT,
        position,
        state.summary.files if state.summary else [],
        rows.pack_head(state, state.latest, state.pipelines_made),
        Raw(rows.encode(state.totals)),
    )
    folder.write(summary, chain(tasks.changed_pages(), pipelines.changed_pages()))


def _is_in_journal(position: Position, session: Path, disk: Disk) -> bool:
    """Returns whether the journal has a committed batch that ends at this position, with its checksum."""
    checksum_line = segments.sealed(b"", position.checksum)[0]
    start = max(0, position.offset - len(checksum_line))
    try:
        marker = segments.marker_among(disk.names(session / segments.FOLDER / segments.MARKER_FOLDER))
        found = disk.read(segments.file_of(session, position.segment), start, len(checksum_line))
    except OSError:
        return False
    if marker is None or found != checksum_line:
        return False
    if marker.segment == position.segment:
        return marker.length >= position.offset
    return segments.number_of(marker.segment) > segments.number_of(position.segment)
