"""The journal on disk: segments that are cut, damaged, hidden or written by rivals."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble.exceptions import Refused
from ensemble.journal import segments
from ensemble.journal.disk import Disk
from ensemble.journal.reader import Damaged, JournalReader, Rewound
from ensemble.journal.records import FORMAT, Notice, SessionOpened, TaskEnded
from ensemble.journal.writer import JournalWriter, Superseded
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from tests.support.simulator.scripted_run import Run
from tests.support.simulator.workers import FAILURE

SESSION = Path("session")


def history():
    run = Run([[[1, 2], [1]], [[1]]])
    while run.running:
        run.end(run.running[0], FAILURE if len(run.running) == 2 else None)
    return [SessionOpened(0, FORMAT), Notice(0, 'é\n\u2028\n{"crc32":"00000000"}\n'), *run.journal]


RECORDS = history()
BATCHES = [RECORDS[start : start + 3] for start in range(0, len(RECORDS), 3)]


@pytest.fixture(autouse=True, scope="module")
def small_reads():
    """Has these journals read in many parts, as a large one is. Some batches are larger than a part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ensemble.journal.reader._MOST_BYTES_A_READ", 300)
        yield


def written(batches, commit=True, session=SESSION, disk=None):
    """Returns a writer that has gone on from the journal's end with these batches."""
    reader = JournalReader(session)
    if session.exists():
        reader.read()
    writer = JournalWriter(session, reader.position, reader.marker, disk or Disk())
    writer.commit()
    for batch in batches:
        writer.append(batch)
    if commit:
        writer.commit()
    return writer


def file_of(writer, session=SESSION):
    return segments.file_of(session, writer.position.segment)


@pytest.mark.parametrize(
    "record",
    [{"record": "EdgeAdded", "time": 1}, TaskEnded(1, "t", "FAILED", AttemptEnd(cause=Cause("new", "")))],
)
def test_a_sound_record_that_is_not_known_is_no_damage(record):
    written([BATCHES[0], [record]])
    with pytest.raises(Refused, match=r"a newer Ensemble wrote this.*Upgrade") as refusal:
        JournalReader(SESSION).read()
    assert not isinstance(refusal.value, Damaged)


def test_readers_see_a_batch_only_once_it_is_committed():
    writer, reader = written(BATCHES[:2], commit=False), JournalReader(SESSION)
    assert (reader.read(), reader.missing) == ([], None)
    writer.commit()
    assert reader.read() == RECORDS[:6]
    written(BATCHES[2:])
    assert reader.read() == JournalReader(SESSION, writer.position).read() == RECORDS[6:]


def test_a_journal_is_not_held_in_memory_whole():
    sizes = []

    class CountingDisk(Disk):
        def read(self, file, start=0, size=-1):
            sizes.append(len(data := super().read(file, start, size)))
            return data

    notices = [Notice(number, "a warning") for number in range(1000)]
    writer = written([notice] for notice in notices)
    assert JournalReader(SESSION, disk=CountingDisk()).read() == notices
    assert max(sizes) < writer.position.offset / 10


def test_a_dead_writers_tail_counts_in_whole_batches_wherever_it_is_cut():
    writer = written([], commit=False)
    ends = []
    for batch in BATCHES:
        writer.append(batch)
        ends.append(writer.position.offset)
    whole = file_of(writer).read_bytes()
    for size in range(writer.committed.offset, len(whole) + 1):
        file_of(writer).write_bytes(whole[:size])
        reader = JournalReader(SESSION)
        assert reader.read() == []
        found, end = reader.uncommitted()
        assert found == RECORDS[: 3 * sum(each <= size for each in ends)]
        assert end.offset == max([writer.committed.offset, *(each for each in ends if each <= size)])


def test_a_successor_keeps_the_whole_batches_and_leaves_a_torn_one_where_it_is():
    dead = written(BATCHES[:3], commit=False)
    torn = file_of(dead).read_bytes()[:-5]
    file_of(dead).write_bytes(torn)
    reader = JournalReader(SESSION)
    reader.read()
    successor = JournalWriter(SESSION, reader.uncommitted()[1], reader.marker)
    successor.append(RECORDS[6:])
    successor.commit()
    assert reader.read() == JournalReader(SESSION).read() == RECORDS
    assert file_of(dead).read_bytes() == torn


def test_committed_bytes_that_cannot_be_seen_yet_are_waited_for():
    first, second = written(BATCHES[:3]), written(BATCHES[3:])
    for writer in (first, second):
        whole = file_of(writer).read_bytes()
        for size in (None, *range(0, len(whole), 7)):
            file_of(writer).unlink()
            if size is not None:
                file_of(writer).write_bytes(whole[:size])
            reader = JournalReader(SESSION)
            found = reader.read()
            assert reader.missing == file_of(writer)
            file_of(writer).write_bytes(whole)
            assert (found + reader.read(), reader.missing) == (RECORDS, None)


def test_of_two_who_have_read_the_same_one_commits_and_the_former_owner_stops():
    former, reader = written(BATCHES[:1]), JournalReader(SESSION)
    reader.read()
    winner, loser = (JournalWriter(SESSION, reader.position, reader.marker) for _ in range(2))
    winner.append(BATCHES[1])
    winner.commit()
    for writer in (loser, former):
        writer.append([Notice(1, "too late")])
        with pytest.raises(Superseded):
            writer.commit()
    with pytest.raises(Superseded):
        former.check_ownership()
    winner.check_ownership()
    assert JournalReader(SESSION).read() == RECORDS[:6]


def test_a_writer_with_a_stale_view_removes_nothing():
    owner, stale = written(BATCHES[:1]), JournalReader(SESSION)
    stale.read()
    owner.append(RECORDS[3:])
    owner.commit()
    for marker in (stale.marker, None):
        with pytest.raises(Superseded):
            JournalWriter(SESSION, stale.position, marker).commit()
    assert JournalReader(SESSION).read() == RECORDS


def test_a_rename_that_is_repeated_counts_once():
    class Repeating(Disk):
        def rename(self, old, new):
            os.rename(old, new)
            os.rename(old, new)

    written(BATCHES, disk=Repeating())
    assert JournalReader(SESSION).read() == RECORDS


def test_what_a_failed_sync_has_dropped_is_written_again():
    class Full(Disk):
        failures = 0

        def sync(self, descriptor):
            if self.failures:
                self.failures -= 1
                os.ftruncate(descriptor, writer.committed.offset)
                raise OSError(errno.EDQUOT, "Disk quota exceeded")

    writer = written(BATCHES[:2], commit=False, disk=(disk := Full()))
    disk.failures = 1
    with pytest.raises(OSError, match="quota"):
        writer.commit()
    writer.append(RECORDS[6:])
    writer.commit()
    assert JournalReader(SESSION).read() == RECORDS


@given(st.integers(0, 1), st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=1))
def test_any_changed_byte_is_noticed_and_no_wrong_record_is_given(tmp_path_factory, which, where, junk):
    session = tmp_path_factory.getbasetemp() / "damaged"
    shutil.rmtree(session, ignore_errors=True)
    writers = [written(part, session=session) for part in (BATCHES[:3], BATCHES[3:])]
    for writer in writers:
        writer.close()
    file = file_of(writers[which], session)
    whole = file.read_bytes()
    place = int(where * len(whole))
    if whole[place : place + 1] == junk:
        return
    file.write_bytes(whole[:place] + junk + whole[place + 1 :])
    found = []
    with pytest.raises(Damaged, match=f"{file}:") as damage:
        for batch in JournalReader(session).batches():
            found += batch.records
    assert found == RECORDS[: len(found)]
    assert whole.rfind(b'{"crc32"', 0, max(place - 21, 0)) < damage.value.sound.offset <= place


def test_a_repeated_end_is_damage_although_its_checksum_is_right():
    end = next(record for record in RECORDS if isinstance(record, TaskEnded))
    before = written([RECORDS[: RECORDS.index(end) + 1]])
    after = written([[end]])
    with pytest.raises(Damaged, match=f"{file_of(after)}:3: .* cannot go from") as damage:
        JournalReader(SESSION).replay()
    assert damage.value.sound.records == before.position.records


def test_a_reader_notices_that_what_it_has_read_has_been_salvaged_away():
    writer, reader = written(BATCHES[:1]), JournalReader(SESSION)
    sound = writer.position
    written(BATCHES[1:])
    reader.read()
    JournalWriter(SESSION, sound, reader.marker).commit()
    with pytest.raises(Rewound):
        reader.read()


def test_a_newer_format_is_refused_by_name_whatever_follows():
    file_of(written(BATCHES)).write_bytes(segments.sealed(b'{"format":7,"new":1}\n', 0)[0] + b"?\n" * 9999)
    with pytest.raises(Refused, match="in format 7; this one reads up to 2"):
        JournalReader(SESSION).read()
