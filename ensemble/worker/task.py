"""Holds what a worker knows of one task, and the pipes and nameless files that it holds for it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ensemble.worker import files, process_tree
from ensemble.worker.file_calls import FileCall
from ensemble.worker.grace import Grace
from ensemble.worker.logs import Log, Pipe, line_prefix
from ensemble.worker.protocol import MEMORY_FILES, PlaceMessage, RunCommand, Start


@dataclass(slots=True, eq=False)
class WorkerTask:
    """Holds the state of one attempt on its worker, from the order to the report of its end."""

    order: Start | RunCommand
    received: float
    place: PlaceMessage | None = None
    """Only for a task without a shell."""
    descriptors: Sequence[tuple[int, int]] = ()
    """Further ones that it gets, each with its number there. They stay their owner's to close."""
    prepared: bool = False
    started: float = 0
    pid: int = 0
    """That of the helper which starts it."""
    helper_stays: bool = False
    """Whether that helper is the parent of its first process, rather than turning into it."""
    has_begun: bool = False
    """Whether that helper has turned into it."""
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
    pipes: list[Pipe] = field(default_factory=list)
    log_written: int = 0
    """What `Log.written` was when it began."""
    report: int | None = None
    """The report, where it is a file in memory."""

    @property
    def is_launcher(self) -> bool:
        return self.order["op"] == "start" and self.order["launcher"]

    @property
    def ignores_term(self) -> bool:
        return self.order["op"] == "start" and self.order["ignores_term"]

    def first_process(self) -> int | None:
        """Returns the leader of its process group, or None while there is only a helper."""
        if self.helper_stays:
            return next(iter(process_tree.children(self.pid)), None)
        return self.pid if self.has_begun else None

    def open(self, log: Log, theirs: dict[int, int]) -> None:
        """Puts into `theirs` the descriptors that it gets from the worker, by their numbers in the task.

        The caller closes those, also after an error.
        """
        order, self.log_written = self.order, log.written
        for number, path, name in ((1, order["stdout"], "out"), (2, order["stderr"], "err")):
            if not path:
                pipe, theirs[number] = log.pipe(
                    line_prefix(order.get("log_name", order["uid"]), order["attempt"], name)
                )
                self.pipes.append(pipe)
        for descriptor, number in self.descriptors:
            theirs[number] = os.dup(descriptor)
        if order["op"] == "start" and order["script"]:
            # Not as an argument of bash, which other users of the node could read.
            theirs[MEMORY_FILES[0]] = files.nameless(order["script"])
            theirs[MEMORY_FILES[1]] = files.nameless("")
            self.report = os.dup(theirs[MEMORY_FILES[1]])

    def close(self, log: Log) -> None:
        """Closes the worker's own ends of what `open` has made."""
        for pipe in self.pipes:
            log.finish(pipe)
        self.pipes = []
        if self.report is not None:
            os.close(self.report)
            self.report = None
