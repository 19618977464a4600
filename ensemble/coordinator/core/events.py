"""Defines the events that concern a whole session. Both the coordinator's core and a pilot's are told of them."""

from typing import NamedTuple

from ensemble.model.cause import Cause


class StopRequested(NamedTuple):
    cause: Cause


class ClientGone(NamedTuple):
    pass
