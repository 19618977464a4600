"""Holds what a worker knows of one task, and the pipes and nameless files that it holds for it."""

import os
from collections.abc import Sequence

from ensemble.worker import files, process_tree
from ensemble.worker.file_calls import FileCall
from ensemble.worker.grace import Grace
from ensemble.worker.logs import Log, Stream, line_prefix
from ensemble.worker.protocol import MEMORY_FILES, PlaceMessage, RunCommand, Start


class WorkerTask:
    """Holds the state of one attempt on its worker, from the order to the report of its end."""

    prepared: bool = False
    started: float = 0
    pid: int = 0
    """That of the helper which starts it."""
    helper_stays: bool = False
    """Whether that helper is the parent of its first process, rather than turning into it."""
    first: int | None = None
    """Its first process, which leads its process group. A helper that stays tells of that only after a moment."""
    has_offer: bool = False
    """Whether that helper may go on with a successor by itself."""
    end: process_tree.Exit | None = None
    """How its first process has ended, if the helper is looking at its files, or exits to hand over the others."""
    unpinned: str = ""
    stopped: bool = False
    grace: Grace | None = None
    """From the moment that it has been sent TERM."""
    interrupted: bool = False
    """Whether its first process was still alive when it was told to stop."""
    unwanted: bool = False
    """Whether the pilot has asked for its end, and so will not wait long for its files."""
    failure_seen: int = 0
    file_call: FileCall | None = None
    exited: float = 0
    group: int = 0
    """The process group that its first process has led, once that has exited."""
    status: int = 0
    usage: tuple[float, float] = (0, 0)
    log_written: int = 0
    """What `Log.written` was when it began."""
    report: int | None = None
    """The report, where it is a file in memory."""
    reported: str = ""
    """Its text, where a helper that stays has that file."""

    def __init__(
        self,
        order: Start | RunCommand,
        received: float,
        place: PlaceMessage | None = None,
        descriptors: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.order, self.received = order, received
        self.place = place
        """Only for a `RunCommand`."""
        self.descriptors = descriptors
        """Further ones that it gets, each with its number there. They stay their owner's to close."""
        self.streams: dict[int, Stream] = {}
        """Those that go to the node's log, by their numbers."""

    @property
    def is_launcher(self) -> bool:
        return self.order["op"] == "start" and self.order["launcher"]

    @property
    def ignores_term(self) -> bool:
        return self.order.get("ignores_term", False)

    def stream(self, number: int) -> Stream:
        """Returns its stdout or stderr in the node's log."""
        if number not in self.streams:
            order, name = self.order, "out" if number == 1 else "err"
            self.streams[number] = Stream(
                line_prefix(order.get("log_name", order["uid"]), order["attempt"], name)
            )
        return self.streams[number]

    def open(self, log: Log, theirs: dict[int, int]) -> None:
        """Puts into `theirs` the descriptors that it gets from the worker, by their numbers in the task.

        The caller closes those, also after an error.
        """
        order, self.log_written = self.order, log.written
        for number, path in ((1, order["stdout"]), (2, order["stderr"])):
            if not (path or self.helper_stays):  # One that stays has pipes of its own.
                reading, theirs[number] = os.pipe2(os.O_CLOEXEC)
                log.follow(self.stream(number), reading)
        for descriptor, number in self.descriptors:
            theirs[number] = os.dup(descriptor)
        if order["op"] == "start" and order["script"]:
            theirs[MEMORY_FILES[0]] = files.nameless(order["script"])
        # A helper that stays has a report of its own for lone ranks.
        if order.get("script") and (order["op"] == "start" or not self.helper_stays):
            theirs[MEMORY_FILES[1]] = files.nameless("")
            self.report = os.dup(theirs[MEMORY_FILES[1]])

    def close(self, log: Log) -> None:
        """Closes the worker's own ends of what `open` has made."""
        for stream in self.streams.values():
            log.finish(stream)
        self.streams.clear()
        if self.report is not None:
            os.close(self.report)
            self.report = None
