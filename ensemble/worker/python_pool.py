"""Python calls in pooled processes: which process gets which call, and when an idle one is ended."""

import contextlib
import os
import select
import signal
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial

from ensemble.worker import process_tags, process_tree
from ensemble.worker.file_calls import FileCall, FileCalls
from ensemble.worker.limits import allow_more_files
from ensemble.worker.outcomes import STOPPED_EARLY
from ensemble.worker.processes import Processes
from ensemble.worker.protocol import (
    GRACE_SECONDS,
    PREFETCH_SECONDS,
    DefinePool,
    Ended,
    Evict,
    News,
    PlaceMessage,
    Returned,
    RunCall,
    RunCommand,
)
from ensemble.worker.python_process import (
    CallResult,
    PythonProcess,
    remove_output,
    set_output_aside,
    show_output,
    size_of,
)
from ensemble.worker.task import WorkerTask

_IDLE_SECONDS = 300
_SHOW_SECONDS = 0.5
_CHUNK_SECONDS = 0.01
_CHUNK_CALLS = 128
_CHUNK_BYTES = 24_000


class PythonPool:
    def __init__(
        self, epoch_tag: int, processes: Processes, file_calls: FileCalls, poll: "select.poll"
    ) -> None:
        self._epoch_tag, self._processes, self._file_calls, self._poll = (
            epoch_tag,
            processes,
            file_calls,
            poll,
        )
        self._preparing: dict[int, FileCall] = {}
        """By tag, the calls that wait for an earlier attempt's output to be set aside."""
        self._kinds: dict[int, DefinePool] = {}
        self._runners: dict[int, PythonProcess] = {}
        """By the tag of the process, which outlives the tags of its calls."""
        self._by_descriptor: dict[int, PythonProcess] = {}
        self._tasks: dict[PythonProcess, WorkerTask] = {}
        self._busy: dict[PythonProcess, None] = {}
        self._idle: dict[PythonProcess, None] = {}
        """The longest idle first."""
        self._prefetched: dict[int, deque[tuple[float, RunCall]]] = defaultdict(deque)
        self._unwanted: set[int] = set()
        self._news: list[News] = []
        self._number = self._most_busy = 0
        self._next_look: float | None = None

    @property
    def pause(self) -> float | None:
        return None if self._next_look is None else self._next_look - time.monotonic()

    @property
    def slack(self) -> float:
        """For how long every busy process surely has calls to go on with."""
        return min(((len(each.calls) - 2) * each.mean_seconds / 2 for each in self._busy), default=0)

    def learn(self, kind: DefinePool) -> None:
        self._kinds[kind["task_class"]] = kind
        with contextlib.suppress(OSError):  # Starting a process says what is wrong.
            os.makedirs(os.path.dirname(kind["spares"]), exist_ok=True)

    def start(self, call: RunCall) -> None:
        self._look_within(PREFETCH_SECONDS / 2)
        if (place := call["place"]) is None:
            self._prefetched[call["task_class"]].append((time.monotonic() + PREFETCH_SECONDS, call))
        elif call["call"][2] > 1:
            then = partial(self._on_prepared, call, place)
            self._preparing[call["id"]] = self._file_calls.add(set_output_aside, [call], then)
        else:
            self._dispatch(call, place)

    def stop(self, tag: int) -> None:
        if file_call := self._preparing.pop(tag, None):
            self._file_calls.cancel(file_call)
            self._news.append(Ended(op="ended", id=tag, status=None, report="", stderr=STOPPED_EARLY))
        for queue in self._prefetched.values():
            for entry in [entry for entry in queue if entry[1]["id"] == tag]:
                queue.remove(entry)
                self._give_back([entry[1]])
        for runner in [each for each in self._busy if any(call["id"] == tag for call in each.calls)]:
            self._give_back(runner.recall())
            self._unwanted.add(tag)
            self._read(runner)
            if all(call["id"] != tag for call in runner.calls):
                self._unwanted.discard(tag)

    def evict(self, order: Evict) -> None:
        """An idle process may hold most of a GPU's memory."""
        for runner in list(self._idle):
            gpus = runner.place["variables"]["ENSEMBLE_GPUS"]
            is_wanted = runner.key[0] == order["task_class"] and gpus == order["gpus"]
            if not is_wanted and set(gpus.split(",")) & set(order["gpus"].split(",")):
                self._retire(runner)

    def attend(self, descriptor: int) -> None:
        if runner := self._by_descriptor.get(descriptor):
            self._read(runner)

    def step(self, news: Iterable[News]) -> list[News]:
        """Takes the news of all processes, and puts that of calls in place of that of its own."""
        others = []
        for each in news:
            if each["op"] == "ended" and (runner := self._runners.pop(each["id"], None)):
                self._bury(runner, each)
            else:
                others.append(each)
        if self._next_look is not None and (now := time.monotonic()) >= self._next_look:
            self._look(now)
        own, self._news = self._news, []
        return own + others

    def close(self) -> None:
        for file_call in self._preparing.values():
            self._file_calls.cancel(file_call)
        for runner in self._runners.values():
            self._close(runner, runner.calls[0] if runner.calls else None, [])

    def _on_prepared(self, call: RunCall, place: PlaceMessage, _: None) -> None:
        del self._preparing[call["id"]]
        self._look_within(PREFETCH_SECONDS / 2)
        self._dispatch(call, place)

    def _dispatch(self, call: RunCall, place: PlaceMessage) -> None:
        # Libraries read these once: the GPUs in sight, the number of threads, and where OpenMP binds them.
        fixed = {k: v for k, v in place["variables"].items() if k != "ENSEMBLE_CPUS" or place["if_pinned"]}
        key = (call["task_class"], *fixed.values())
        alike = [runner for runner in reversed(self._idle) if runner.key == key and not runner.showing]
        try:
            if runner := next((each for each in alike if each.place == place), alike[0] if alike else None):
                del self._idle[runner]
                runner.move_to(place)
            else:
                runner = self._spawn(key, call["task_class"], place)
        except OSError as error:
            self._news.append(Ended(op="ended", id=call["id"], status=None, report="", stderr=str(error)))
            return
        self._busy[runner], runner.began = None, time.monotonic()
        self._most_busy = max(self._most_busy, len(self._busy))
        runner.give([call])

    def _spawn(self, key: tuple[object, ...], task_class: int, place: PlaceMessage) -> PythonProcess:
        while self._idle and len(self._idle) > self._most_busy + 4:
            self._retire(next(iter(self._idle)))
        while (tag := self._epoch_tag + process_tags.ATTEMPTS + self._number) in self._runners:
            self._number = (self._number + 1) % process_tags.POOLED_PROCESSES
        self._number = (self._number + 1) % process_tags.POOLED_PROCESSES
        kind = self._kinds[task_class]
        spare = f"{kind['spares']}.{tag}"
        try:
            runner = PythonProcess(tag, key, place, spare)
        except OSError:
            allow_more_files()
            runner = PythonProcess(tag, key, place, spare)
        order = RunCommand(
            op="run", id=tag, uid="warm", path="", name="", attempt=1, argv=kind["argv"], text="",
            environment=kind["environment"] | {"ENSEMBLE_SPARE": spare}, sandbox=kind["shared"],
            stdout=f"{spare}.out", stderr=f"{spare}.err", record=False, task_class=-1, place=place,
        )  # fmt: skip
        self._runners[tag] = self._by_descriptor[runner.results] = runner
        self._tasks[runner] = WorkerTask(order, time.monotonic(), place, descriptors=runner.descriptors)
        self._processes.start_pooled(self._tasks[runner])
        self._poll.register(runner.results, select.POLLIN)
        return runner

    def _read(self, runner: PythonProcess) -> None:
        for result, goes_on in runner.read():
            ended = self._ended(runner, result)
            if not goes_on:
                self._give_back(runner.recall(keep=0))
                if (
                    chunk := []
                    if result.problem or runner.doomed or runner.showing
                    else self._chunk(runner, result.call["task_class"])
                ):
                    runner.give(chunk)
            if runner.calls:
                ended["successor"], ended["seconds"] = runner.calls[0]["id"], result.seconds
            else:
                del self._busy[runner]
                if not runner.doomed:
                    self._idle[runner], runner.since = None, time.monotonic()
            self._news.append(ended)
        # With a second one left, the first has ended, and its result is on its way.
        if len(runner.calls) == 1 and runner.calls[0]["id"] in self._unwanted and not runner.doomed:
            runner.doomed = True
            self._processes.stop(runner.tag)

    def _ended(self, runner: PythonProcess, result: CallResult) -> Ended:
        self._unwanted.discard(tag := result.call["id"])
        if not runner.pid:
            runner.pid, runner.unpinned = self._tasks[runner].pid, self._tasks[runner].unpinned
        report = ""
        if runner.unpinned:
            report += self._line(result.call, "unpinned", 0, runner.unpinned)
        if result.problem:
            report += self._line(result.call, "raised", 1, result.problem)
        return Ended(
            op="ended", id=tag, status=1 if result.problem else 0, report=report, stderr="", usage=result.usage,
            outcome=result.outcome,
        )  # fmt: skip

    def _line(self, call: RunCall, kind: str, status: int, detail: str) -> str:
        return f"{kind}\t0\t{self._kinds[call['task_class']]['node']}\t{status}\t{detail}\n"

    def _chunk(self, runner: PythonProcess, task_class: int) -> list[RunCall]:
        waiting, chunk, size = self._prefetched.get(task_class, ()), [], 0
        fair = len(waiting) // len(self._busy) + 1
        for _ in range(
            min(len(waiting), fair, _CHUNK_CALLS, 1 + int(_CHUNK_SECONDS / (runner.mean_seconds + 1e-6)))
        ):
            chunk.append(call := self._prefetched[task_class].popleft()[1])
            if (size := size + size_of(call)) > _CHUNK_BYTES:
                break
        return chunk

    def _bury(self, runner: PythonProcess, ended: Ended) -> None:
        runner.doomed = True
        self._read(runner)
        never_begun = runner.recall(keep=0)
        if never_begun and not runner.calls:
            if not runner.made or never_begun[0]["id"] in self._unwanted:
                runner.calls.append(never_begun.pop(0))  # Another process would fail to start as well.
            else:  # It has died idle, through no fault of this call's.
                self._dispatch(never_begun.pop(0), runner.place)
        if call := runner.calls.popleft() if runner.calls else None:
            self._unwanted.discard(call["id"])
            ended["id"] = call["id"]
            ended.pop("usage", None)
            if ended["status"] == 0:
                ended["report"] += self._line(
                    call, "raised", 1, "its process exited before the function had returned"
                )
        self._give_back([*runner.calls, *never_begun])
        self._close(runner, call, [ended])
        del self._by_descriptor[runner.results], self._tasks[runner]
        self._busy.pop(runner, None)
        self._idle.pop(runner, None)

    def _close(self, runner: PythonProcess, call: RunCall | None, news: list[Ended]) -> None:
        """Lets go of a process. If it was making a call, that gets its output, and then `news` is told."""
        self._poll.unregister(runner.results)
        runner.close()
        if runner.showing:
            self._file_calls.cancel(runner.showing)
        if call is None:
            remove_output(runner.spare)
            return
        move = self._file_calls.add(
            show_output, [runner.spare, call, True], lambda _: self._news.extend(news)
        )
        self._file_calls.limit(move, GRACE_SECONDS)

    def _show_early(self, runner: PythonProcess) -> None:
        """Links the output of a long call, which no other can follow by now, into its sandbox."""

        def on_shown(_: None) -> None:
            runner.showing = None

        runner.showing = self._file_calls.add(show_output, [runner.spare, runner.calls[0], False], on_shown)

    def _look(self, now: float) -> None:
        """Gives back the calls that wait behind a long one, shows its output, and ends processes long idle."""
        self._next_look = None
        for number, queue in list(self._prefetched.items()):
            while queue and queue[0][0] <= now:
                self._give_back([queue.popleft()[1]])
            if not queue:
                del self._prefetched[number]
        for runner in list(self._busy):
            if now > runner.since + PREFETCH_SECONDS:
                self._give_back(runner.recall())
            if len(runner.calls) == 1 and now > runner.began + _SHOW_SECONDS and not runner.showing:
                self._show_early(runner)
        for runner in [runner for runner in self._idle if now > runner.since + _IDLE_SECONDS]:
            self._retire(runner)
        if self._prefetched or any(len(runner.calls) > 1 for runner in self._busy):
            self._look_within(PREFETCH_SECONDS / 2)
        elif self._busy:
            # Ever more rarely, since each look is a question to the file system.
            self._look_within(min(max(_SHOW_SECONDS, (now - max(r.began for r in self._busy)) / 4), 30))
        elif self._idle:
            self._look_within(_IDLE_SECONDS / 10)

    def _look_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        self._next_look = min(self._next_look or due, due)

    def _give_back(self, calls: Iterable[RunCall]) -> None:
        self._news += [Returned(op="returned", id=call["id"]) for call in calls]

    def _retire(self, runner: PythonProcess) -> None:
        del self._idle[runner]
        runner.doomed = True
        self._processes.stop(runner.tag)
        process_tree.send([-runner.pid], signal.SIGKILL)
