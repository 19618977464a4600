"""Reads a session's journal, and damages it."""

from pathlib import Path

from ensemble.journal.disk import Disk
from ensemble.journal.reader import JournalReader


class UnsyncedDisk(Disk):
    def sync(self, descriptor):
        pass


def _directory(session):
    return Path(session) if session else max(Path("sessions").iterdir())


def records(session=None, kind=object):
    """Returns the committed records of this kind, by default of the latest session."""
    return [each for each in JournalReader(_directory(session)).read() if isinstance(each, kind)]


def segments(session=None):
    return sorted(_directory(session).glob("journal/*.jsonl"))


def text(session=None):
    return "".join(file.read_text() for file in segments(session))


def files(session=None):
    """Returns the name and the bytes of everything in a session."""
    return {path: path.is_file() and path.read_bytes() for path in _directory(session).rglob("*")}


def damage_last(kind, session=None):
    """Changes a digit in the last record of this kind. Returns the file, and where the record's batch starts."""
    wanted = b'{"record":"%b","time":' % kind.encode()
    file = next(file for file in reversed(segments(session)) if wanted in file.read_bytes())
    data = file.read_bytes()
    place = data.rindex(wanted) + len(wanted)
    file.write_bytes(data[:place] + (b"8" if data[place : place + 1] == b"9" else b"9") + data[place + 1 :])
    return file, data.index(b"\n", data.rindex(b'{"crc32"', 0, place)) + 1
