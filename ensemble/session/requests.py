"""Carries requests from clients to whoever owns the session, as files in its inbox.

A request has a sender and a number, and gets one `RequestAnswered` record. Its file stays until that record is
committed, so nothing is ever sent twice, and an owner that dies leaves its unanswered requests to the next.
"""

import contextlib
import re
from collections.abc import Mapping
from functools import cache

import msgspec

from ensemble.session.directory import Session
from ensemble.session.messages import Message, Request

_NAME = re.compile(r"([0-9a-f]+)\.(\d+)\.json")


@cache
def _decoder() -> msgspec.json.Decoder[Message]:
    return msgspec.json.Decoder(Message)


def post(session: Session, request: Request) -> None:
    file = session.inbox / f"{request.sender}.{request.number}.json"
    session.host.disk.write_whole(file, msgspec.json.encode(request.message))


def after(session: Session, seen: Mapping[str, int]) -> list[Request]:
    """Returns the requests that follow each sender's number in `seen`, in order and without a gap."""
    found, last = [], dict(seen)
    for sender, number, name in _listed(session):
        if number == last.get(sender, 0) + 1:
            # A file that cannot be read yet is tried again at the next call.
            with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                found.append(
                    Request(sender, number, _decoder().decode(session.host.disk.read(session.inbox / name)))
                )
                last[sender] = number
    return found


def numbers_after(session: Session, seen: Mapping[str, int]) -> list[tuple[str, int]]:
    """Returns the senders and numbers of what `after` returns, and of the requests that this host cannot read yet."""
    found, last = [], dict(seen)
    for sender, number, _ in _listed(session):
        if number == last.get(sender, 0) + 1:
            found.append((sender, number))
            last[sender] = number
    return found


def remove_answered(session: Session, answered: Mapping[str, int]) -> None:
    """Removes the files of the requests up to each sender's number. Their answers must have been committed."""
    for sender, number, name in _listed(session):
        if number <= answered.get(sender, 0):
            with contextlib.suppress(OSError):
                session.host.disk.remove(session.inbox / name)


def _listed(session: Session) -> list[tuple[str, int, str]]:
    try:
        names = session.host.disk.names(session.inbox)
    except OSError:
        return []
    return sorted((match[1], int(match[2]), name) for name in names if (match := _NAME.fullmatch(name)))
