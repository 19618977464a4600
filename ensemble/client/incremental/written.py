"""Holds a workflow as it is written, apart from any session."""

from collections.abc import Callable
from typing import NamedTuple

from ensemble.client.job.request import RunRequest
from ensemble.collector import long_lived
from ensemble.workflow.compile import Workflow
from ensemble.workflow.session_uids import SessionUids


class WrittenWorkflow(NamedTuple):
    """Holds a request as it was first compiled, and can compile it again for a session's uids."""

    request: RunRequest
    used: SessionUids
    read: Callable[[SessionUids], RunRequest]

    @classmethod
    def read_by(cls, read: Callable[[SessionUids], RunRequest]) -> "WrittenWorkflow":
        used = SessionUids()
        with long_lived():
            return cls(read(used), used, read)

    def compile_with(self, uids: SessionUids) -> Workflow:
        return self.read(uids).workflow
