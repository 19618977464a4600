"""Starts the first process of a task, with its files and its output."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from ensemble.worker import files, marks
from ensemble.worker.direct import Direct
from ensemble.worker.logs import Log, Pipe
from ensemble.worker.protocol import MEMORY_FILES, Place, Run, Start

_BASH = "/bin/bash"
_TAIL_BYTES = 8192
# Python ignores some signals, as may the user's shell, and a child would inherit that.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


@dataclass(slots=True)
class Task:
    order: Start | Run
    received: float
    place: Place | None = None
    """Only for a task without a shell."""
    prepared: bool = False
    started: float = 0
    stopped: bool = False
    failure_seen: int = 0
    exited: float = 0
    status: int = 0
    usage: tuple[float, float] = (0, 0)
    pipes: list[Pipe] = field(default_factory=list)
    report: int | None = None
    """The report, where it is a file in memory."""
    unpinned: str = ""
    pid: int = 0
    descriptors: Sequence[tuple[int, int]] = ()
    """Further ones that it gets, each with its number there. They stay their owner's to close."""

    @property
    def is_launcher(self) -> bool:
        return self.order["op"] == "start" and self.order["launcher"]


class Spawner:
    def __init__(self, epoch: int, log: Log) -> None:
        self.environment = dict(os.environ)
        self.direct: Direct | None = None
        self._epoch, self._log = epoch, log
        self._nothing = os.open(os.devnull, os.O_RDONLY)

    def spawn(self, task: Task) -> int:
        """Raises OSError or ValueError. It can then be tried again."""
        order = task.order
        if not task.prepared:
            files.prepare(order)
            task.prepared = True
        actions: list[tuple[int, int, int]] = [(os.POSIX_SPAWN_DUP2, self._nothing, 0)]
        try:
            for number, path, name in ((1, order["stdout"], "out"), (2, order["stderr"], "err")):
                if path:
                    descriptor = files.open_output(path)
                else:
                    pipe, descriptor = self._log.pipe(f"{order['uid']} {order['attempt']} {name}| ")
                    task.pipes.append(pipe)
                actions.append((os.POSIX_SPAWN_DUP2, descriptor, number))
            for descriptor, number in task.descriptors:
                copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, task.descriptors[-1][1] + 1)
                actions.append((os.POSIX_SPAWN_DUP2, copy, number))
            marks.wear(order["id"])
            if order["op"] == "run":
                return self._run(task, order, actions)
            if order["script"]:
                self._keep_in_memory(task, order["script"], actions)
            self.environment[marks.VARIABLE] = str(order["id"])
            return _spawn(order["argv"][0], order["argv"], self.environment, actions)
        except BaseException:
            self._let_go(task)
            raise
        finally:
            marks.wear(self._epoch)
            for _, descriptor, _ in actions[1:]:
                os.close(descriptor)

    def collect(self, task: Task) -> tuple[str, str]:
        """The report and the end of the error output, of a task that has ended."""
        order, status = task.order, task.status
        if order["op"] == "run":
            where = f"0\t{self.direct.node if self.direct else ''}"
            report = f"unpinned\t{where}\t0\t{task.unpinned}\n" if task.unpinned else ""
            if status and not task.stopped:
                report += f"command\t{where}\t{128 - status if status < 0 else status}\t\n"
        elif task.report is not None:
            report = os.pread(task.report, 2**20, 0).decode(errors="replace")
        else:
            report = files.read(order["report"])
        errors = task.pipes[-1] if not order["stderr"] else None
        self._let_go(task)
        if order["op"] == "start" and order["temporary"]:
            shutil.rmtree(order["temporary"], ignore_errors=True)
        # A launcher that exits 0 may still have said that it lost a node.
        if not (status or report or task.is_launcher):
            return report, ""
        return report, errors.tail.decode(errors="replace") if errors else files.read(
            order["stderr"], _TAIL_BYTES
        )

    def _run(self, task: Task, order: Run, actions: list[tuple[int, int, int]]) -> int:
        direct, place = self.direct, task.place
        assert direct is not None and place is not None, (
            "the pilot sends its setup first, and a place or an heir"
        )
        try:
            task.unpinned = direct.enter(order, place)
            pinned = bool(place["pin"]) and not task.unpinned
            own = direct.variables(order, place, pinned)
            program, argv = direct.locate(order)
            if order["record"]:
                files.write(f"{order['uid']}.rank.sh", direct.script(order, place, own, argv, pinned))
            own[marks.VARIABLE] = str(order["id"])
            environment = direct.environment(place, own)
            if program:
                # A script without `#!` is bash's to run, and a program that cannot start bash's to explain.
                with contextlib.suppress(OSError):
                    return _spawn(program, argv, environment, actions)
            return _spawn(_BASH, [_BASH, "-c", '"$@"', "rank.sh", *argv], environment, actions)
        finally:
            direct.leave(place)

    def _keep_in_memory(self, task: Task, script: str, actions: list[tuple[int, int, int]]) -> None:
        """Not as an argument of bash, which other users of the node could read."""
        for number in MEMORY_FILES:
            actions.append((os.POSIX_SPAWN_DUP2, files.nameless(), number))
        with open(actions[-2][1], "wb", closefd=False) as stream:
            stream.write(script.encode())
        task.report = os.dup(actions[-1][1])
        # Otherwise placing one of the two could close the other.
        for index in (-2, -1):
            if (descriptor := actions[index][1]) in MEMORY_FILES:
                moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, MEMORY_FILES[-1] + 1)
                actions[index] = (os.POSIX_SPAWN_DUP2, moved, actions[index][2])
                os.close(descriptor)

    def _let_go(self, task: Task) -> None:
        for pipe in task.pipes:
            self._log.finish(pipe)
        task.pipes = []
        if task.report is not None:
            os.close(task.report)
            task.report = None


def allow_more_files() -> None:
    """Only once the limit has been met, since tasks inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def _spawn(
    program: str, argv: list[str], environment: dict[str, str], actions: list[tuple[int, int, int]]
) -> int:
    # A Python that was built for an old C library, as conda-forge's is, refuses `setsid` here.
    return os.posix_spawn(
        program, argv, environment, file_actions=actions, setpgroup=0, setsigdef=_DEFAULT_SIGNALS
    )
