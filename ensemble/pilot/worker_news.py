"""Decodes what the workers send. Nearly all of it is the success of an attempt, which has a type of its own."""

import json
from typing import Any, Literal

import msgspec

from ensemble.model.attempt import Usage
from ensemble.worker import protocol


class Success(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Is a `protocol.Ended` with status 0, and with nothing to remark on. No other message fits these fields."""

    op: Literal["ended"]
    id: int
    status: Literal[0]
    report: Literal[""]
    stderr: Literal[""]
    usage: Usage
    successor: int = 0
    seconds: float = 0
    outcome: str = ""
    findings: Any = None

    def as_message(self) -> protocol.Ended:
        message: protocol.Ended = msgspec.to_builtins(self)
        return message


News = Success | protocol.News | protocol.TakenPorts

_decode_successes = msgspec.json.Decoder(list[Success]).decode
_MISFIT = (msgspec.DecodeError, ValueError)


class NewsLines(protocol.Lines):
    """Splits the bytes of a worker's connection into its `News`."""

    def __init__(self) -> None:
        super().__init__(_decode)

    def feed(self, data: bytes) -> list[Any]:
        if not self._unread and data[-1:] == b"\n":
            try:
                return _decode_successes(data)
            except _MISFIT:
                pass  # It has a heartbeat, several lines, or other news.
        return super().feed(data)


def _decode(line: bytes) -> list[Any]:
    try:
        return _decode_successes(line)
    except _MISFIT:
        pass
    try:
        messages = msgspec.json.decode(line)
    except msgspec.DecodeError:  # The quick one refuses the escapes that stand for bytes of a file's name.
        messages = json.loads(line)
    return [_narrowed(each) if each.get("status") == 0 else each for each in messages]


def _narrowed(message: protocol.Ended) -> Success | protocol.Ended:
    try:
        return msgspec.convert(message, Success)
    except _MISFIT:
        return message
