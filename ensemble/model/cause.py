"""Describes why a task or a session has failed or was canceled.

Stored sessions hold these, so fields may only be added.
"""

from msgspec import Struct

from ensemble.model.cause_kinds import CauseKind

NODE_TOPIC = "node"
"""The topic of the causes that name the node that was lost."""


class Cause(Struct, frozen=True, omit_defaults=True):
    """Holds why something has ended. Code decides by the `kind`; the texts are only for people."""

    kind: CauseKind
    message: str
    """What has happened and what to do about it, short enough for an exception or a line of a table."""
    rank: int | None = None
    node: str | None = None
    details: str = ""
    """Further lines, for views that have the room: a traceback, or the end of a log."""
    log: str = ""
    """The file that `details` quotes, if any."""
    topic: str = ""
    """Is the same for the causes of one kind that differ only as the tasks of a sweep do, in numbers and paths.

    Without one, a cause is like those that have the same message.
    """

    @property
    def full_message(self) -> str:
        source = f". The end of {self.log}:" if self.log else ""
        return self.message + source + (f"\n{self.details}" if self.details else "")


def node_lost(node: str) -> Cause:
    """Returns the cause of an attempt that was running on a node when that was lost."""
    return Cause("node_lost", f"node {node} was lost while the task ran on it", node=node, topic=NODE_TOPIC)


WITHDRAWN = Cause("canceled", "the script canceled it")
"""A call whose result is no longer wanted, and so is not missing."""
LEFT_OUT = Cause("skipped", "`--only` has left it out")
"""A task that the user did not want this time, and so is not missing."""
