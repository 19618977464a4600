"""The journal's reader, on files that are cut or damaged anywhere."""

from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble.journal.file import Damaged, JournalReader, JournalWriter
from ensemble.journal.records import FORMAT, Notice, SessionOpened
from tests.support.core_driver import FAILURE, Run


def history():
    run = Run([[[1, 2], [1]], [[1]]])
    while run.running:
        run.end(run.running[0], FAILURE if len(run.running) == 2 else None)
    return [SessionOpened(0, FORMAT), Notice(0, "é\n\u2028"), *run.journal]


RECORDS = history()
WHOLE = msgspec.json.Encoder().encode_lines(RECORDS)


def test_cut_at_every_byte_it_gives_the_whole_records_and_can_be_continued():
    path = Path("journal")
    for size in range(len(WHOLE) + 1):
        path.write_bytes(WHOLE[:size])
        reader = JournalReader(path)
        found = reader.read()
        assert found == RECORDS[: WHOLE[:size].count(b"\n")]
        writer = JournalWriter(path, reader.offset)
        writer.append(RECORDS[len(found) :])
        assert found + reader.read() == RECORDS
        writer.close()


@given(st.integers(0, len(WHOLE) - 2), st.binary(min_size=1, max_size=4))
def test_damage_is_never_a_crash_and_never_reported_too_early(tmp_path_factory, place, junk):
    path = tmp_path_factory.getbasetemp() / "damaged-journal"
    path.write_bytes(WHOLE[:place] + junk + WHOLE[place + 1 :])
    try:
        _, found = JournalReader(path).replay()
    except Damaged as damage:
        assert damage.offset >= WHOLE.rfind(b"\n", 0, place) + 1
        assert f"at byte {damage.offset}" in str(damage)
    else:  # A digit or a letter has changed.
        assert sum(a != b for a, b in zip(found, RECORDS, strict=True)) <= 1


def test_a_newer_format_is_refused_by_name_whatever_follows():
    Path("journal").write_text('{"record":"SessionOpened","time":0,"format":7}\n{"record":"Unknown"}\n')
    with pytest.raises(Exception, match="in format 7; this one reads up to 1"):
        JournalReader(Path("journal")).read()
