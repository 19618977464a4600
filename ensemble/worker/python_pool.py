"""Runs Python calls in pooled processes: decides which gets which call, and when an idle one is ended."""

import contextlib
import os
import select
import signal
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from itertools import pairwise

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
    RunCalls,
    RunCommand,
)
from ensemble.worker.python_chunks import Call
from ensemble.worker.python_process import (
    CallResult,
    PythonProcess,
    attempt_of,
    output_of,
    remove_output,
    set_output_aside,
    show_output,
)
from ensemble.worker.task import WorkerTask

_IDLE_SECONDS = 300
_SHOW_SECONDS = 0.5


class PythonPool:
    """Gives each call to a process that suits its place, and starts and ends such processes.

    A process that has finished its calls goes on, in the same place, with a chunk of prefetched ones. If there
    is none, it takes over half of those that wait in another process's chunk.
    """

    def __init__(
        self, job_tag: int, processes: Processes, file_calls: FileCalls, poll: "select.poll"
    ) -> None:
        self._job_tag, self._processes, self._file_calls, self._poll = (
            job_tag,
            processes,
            file_calls,
            poll,
        )
        self._preparing: dict[int, FileCall] = {}
        """By tag, the calls that wait for an earlier attempt's output to be set aside."""
        self._definitions: dict[int, DefinePool] = {}
        self._by_tag: dict[int, PythonProcess] = {}
        """By the tag of the process, which outlives the tags of its calls."""
        self._by_descriptor: dict[int, PythonProcess] = {}
        self._tasks: dict[PythonProcess, WorkerTask] = {}
        self._busy: dict[PythonProcess, None] = {}
        self._idle: dict[PythonProcess, None] = {}
        """The longest idle first."""
        self._prefetched: dict[int, deque[Call]] = defaultdict(deque)
        self._unwanted: set[int] = set()
        self._may_pass_place: set[int] = set()
        """The tags of the calls that are being examined, and have not been told to stop."""
        self._news: list[News] = []
        self._number = self._most_busy = 0
        self._next_check: float | None = None

    @property
    def pause(self) -> float | None:
        return None if self._next_check is None else self._next_check - time.monotonic()

    @property
    def slack(self) -> float:
        """Returns for how long every busy process surely has calls to go on with."""
        return min(((len(each.calls) - 2) * each.chunks.mean_seconds / 2 for each in self._busy), default=0)

    def define(self, definition: DefinePool) -> None:
        self._definitions[definition["task_class"]] = definition
        with contextlib.suppress(OSError):  # Starting a process says what is wrong.
            os.makedirs(os.path.dirname(definition["spares"]), exist_ok=True)

    def start(self, order: RunCalls) -> None:
        self._check_within(PREFETCH_SECONDS / 2)
        due = time.monotonic() + PREFETCH_SECONDS
        calls = [Call(tag, uid, arguments, order, due) for tag, uid, arguments in order["calls"]]
        if (place := order["place"]) is None:
            self._prefetched[order["task_class"]] += calls
            return
        (call,) = calls
        if (attempt := attempt_of(call)) > 1:
            then = partial(self._on_prepared, call, place)
            arguments = [*self._output_of(call), attempt]
            self._preparing[call.tag] = self._file_calls.add(set_output_aside, arguments, then)
        else:
            self._dispatch(call, place)

    def stop(self, tag: int) -> None:
        self._may_pass_place.discard(tag)
        self._processes.examiner.hurry(tag)
        if file_call := self._preparing.pop(tag, None):
            self._file_calls.cancel(file_call)
            self._news.append(Ended(op="ended", id=tag, status=None, report="", stderr=STOPPED_EARLY))
        for queue in self._prefetched.values():
            for call in [call for call in queue if call.tag == tag]:
                queue.remove(call)
                self._give_back([call])
        for process in [each for each in self._busy if any(call.tag == tag for call in each.calls)]:
            self._give_back(process.recall())
            self._unwanted.add(tag)
            self._read(process)
            if all(call.tag != tag for call in process.calls):
                self._unwanted.discard(tag)

    def evict(self, order: Evict) -> None:
        """Ends the idle processes that have seen these GPUs and could not serve the task.

        An idle process may hold most of a GPU's memory.
        """
        for process in list(self._idle):
            gpus = process.place["variables"][process.definition["gpus_variable"]]
            is_wanted = process.key[0] == order["task_class"] and gpus == order["gpus"]
            if not is_wanted and set(gpus.split(",")) & set(order["gpus"].split(",")):
                self._retire(process)

    def on_readable(self, descriptor: int) -> None:
        if process := self._by_descriptor.get(descriptor):
            self._read(process)

    def step(self, news: Iterable[News]) -> list[News]:
        """Returns the news of all processes, with that of calls in place of that of pooled processes."""
        others = []
        for each in news:
            if each["op"] == "ended" and (process := self._by_tag.pop(each["id"], None)):
                self._on_process_exit(process, each)
            else:
                others.append(each)
        if self._next_check is not None and (now := time.monotonic()) >= self._next_check:
            self._check(now)
        own, self._news = self._news, []
        return own + others

    def close(self) -> None:
        self._may_pass_place.clear()
        for file_call in self._preparing.values():
            self._file_calls.cancel(file_call)
        for process in self._by_tag.values():
            self._close(process, process.calls[0] if process.calls else None, [])

    def _on_prepared(self, call: Call, place: PlaceMessage, _: None) -> None:
        del self._preparing[call.tag]
        self._check_within(PREFETCH_SECONDS / 2)
        self._dispatch(call, place)

    def _dispatch(self, call: Call, place: PlaceMessage) -> None:
        task_class = call.order["task_class"]
        # Libraries read these once: the GPUs in sight, the number of threads, and where OpenMP binds them.
        cpus = self._definitions[task_class]["cpus_variable"]
        fixed = {k: v for k, v in place["variables"].items() if k != cpus or place["if_pinned"]}
        key = (task_class, *fixed.values())
        alike = [process for process in reversed(self._idle) if process.key == key and not process.showing]
        try:
            if alike:
                process = next((each for each in alike if each.place == place), alike[0])
                del self._idle[process]
                process.move_to(place)
            else:
                process = self._spawn(key, task_class, place)
        except OSError as error:
            self._news.append(Ended(op="ended", id=call.tag, status=None, report="", stderr=str(error)))
            return
        self._busy[process] = None
        process.began = time.monotonic()
        self._most_busy = max(self._most_busy, len(self._busy))
        process.send_calls([call])

    def _spawn(self, key: tuple[object, ...], task_class: int, place: PlaceMessage) -> PythonProcess:
        while self._idle and len(self._idle) > self._most_busy + 4:
            self._retire(next(iter(self._idle)))
        while (tag := self._job_tag + process_tags.ATTEMPTS + self._number) in self._by_tag:
            self._number = (self._number + 1) % process_tags.POOLED_PROCESSES
        self._number = (self._number + 1) % process_tags.POOLED_PROCESSES
        definition = self._definitions[task_class]
        spare = f"{definition['spares']}.{tag}"
        try:
            process = PythonProcess(tag, key, definition, place, spare)
        except OSError:
            allow_more_files()
            process = PythonProcess(tag, key, definition, place, spare)
        order = RunCommand(
            op="run", id=tag, uid="warm", path="", name="", attempt=1, argv=definition["argv"], text="", workdir="",
            environment=definition["environment"] | {"ENSEMBLE_SPARE": spare}, sandbox=definition["shared"],
            private="", stdout=f"{spare}.out", stderr=f"{spare}.err", record=False, task_class=-1, place=place,
        )  # fmt: skip
        self._by_tag[tag] = self._by_descriptor[process.results] = process
        self._tasks[process] = WorkerTask(order, time.monotonic(), place, descriptors=process.descriptors)
        self._processes.start_pooled(self._tasks[process])
        self._poll.register(process.results, select.POLLIN)
        return process

    def _read(self, process: PythonProcess) -> None:
        results = process.read()
        if not process.pid:
            process.pid, process.unpinned = self._tasks[process].pid, self._tasks[process].unpinned
        is_plain = not (self._unwanted or process.unpinned or process.is_ending)
        for (call, seconds, usage, outcome, _, _), (successor, *_) in pairwise(results):
            ended: Ended = {
                "op": "ended", "id": call.tag, "status": 0, "report": "", "stderr": "", "usage": usage,
                "outcome": outcome, "successor": successor.tag, "seconds": seconds,
            }  # fmt: skip
            self._news.append(ended if is_plain else self._with_remarks(ended, process, call, ""))
        if results:
            self._on_latest_result(process, results[-1])
        # With a second one left, the first has ended, and its result is on its way.
        if len(process.calls) == 1 and process.calls[0].tag in self._unwanted and not process.is_ending:
            process.is_ending = True
            self._processes.stop(process.tag)

    def _on_latest_result(self, process: PythonProcess, result: CallResult) -> None:
        """Reports a call that may have failed or been the last of its chunk, and finds the process further ones."""
        call, seconds, usage, outcome, problem, goes_on = result
        was_unwanted = call.tag in self._unwanted
        ended = Ended(op="ended", id=call.tag, status=0, report="", stderr="", usage=usage, outcome=outcome)
        self._with_remarks(ended, process, call, problem)
        is_examined = "examine" in call.order and not (problem or "interrupted" in ended)
        if not goes_on:
            self._give_back(process.recall(keep=0))
            if not (problem or is_examined or process.is_ending or process.showing):
                self._send_chunk(process, call.order["task_class"])
        if process.calls:
            ended["successor"], ended["seconds"] = process.calls[0].tag, seconds
        else:
            del self._busy[process]
            if not process.is_ending:
                self._idle[process] = None
                process.since = time.monotonic()
        if is_examined:
            self._examine(call, seconds, process.place, ended, was_unwanted)
        else:
            self._news.append(ended)

    def _examine(self, call: Call, seconds: float, place: PlaceMessage, ended: Ended, hurried: bool) -> None:
        """Reports a call once its files have been examined. Only then may a prefetched one take its place."""
        tag, began = call.tag, time.monotonic() - seconds

        def report() -> None:
            self._news.append(ended)
            waiting = self._prefetched.get(call.order["task_class"])
            if waiting and tag in self._may_pass_place and "missing" not in ended["findings"]:
                successor = waiting.popleft()
                ended["successor"], ended["seconds"] = successor.tag, time.monotonic() - began
                self._dispatch(successor, place)
            self._may_pass_place.discard(tag)

        if not hurried:
            self._may_pass_place.add(tag)
        self._processes.examiner.begin(call.order["examine"], ended, report, hurried)

    def _with_remarks(self, ended: Ended, process: PythonProcess, call: Call, problem: str) -> Ended:
        """Adds what has gone wrong with a call or its process to the news of its end."""
        self._unwanted.discard(call.tag)
        if process.unpinned:
            ended["report"] += self._line(call, "unpinned", 0, process.unpinned)
        if problem:
            ended["status"] = 1
            ended["report"] += self._line(call, "raised", 1, problem)
        if process.is_ending and self._tasks[process].interrupted:
            # The function may have handled the signal.
            ended["interrupted"] = True
        return ended

    def _line(self, call: Call, kind: str, status: int, detail: str) -> str:
        return f"{kind}\t0\t{self._definitions[call.order['task_class']]['node']}\t{status}\t{detail}\n"

    def _output_of(self, call: Call) -> tuple[tuple[str, str], bool]:
        return output_of(call, self._definitions[call.order["task_class"]]["shared"])

    def _send_chunk(self, process: PythonProcess, task_class: int) -> None:
        """Gives a process that has finished its calls further ones, if any wait on this node."""
        waiting = self._prefetched[task_class]
        if not waiting:
            alike = (each for each in self._busy if each.key[0] == task_class)
            fullest = max(alike, key=lambda each: len(each.calls))
            waiting += fullest.recall(keep=(len(fullest.calls) + 1) // 2)
        chunk = []
        for _ in range(process.chunks.size(len(waiting), len(self._busy))):
            chunk.append(call := waiting.popleft())
            if "examine" in call.order:
                break
        if chunk:
            waiting.extendleft(reversed(process.send_calls(chunk)))
            self._check_within(PREFETCH_SECONDS / 2)

    def _on_process_exit(self, process: PythonProcess, ended: Ended) -> None:
        """Reports the end of the call that the process was making, and gives back those that were to follow."""
        process.is_ending = True
        self._read(process)
        never_begun = process.recall(keep=0)
        if never_begun and not process.calls:
            if not process.chunks.calls_made or never_begun[0].tag in self._unwanted:
                process.calls.append(never_begun.pop(0))  # Another process would fail to start as well.
            else:  # It has died idle, through no fault of this call's.
                self._dispatch(never_begun.pop(0), process.place)
        call = process.calls.popleft() if process.calls else None
        if call:
            self._unwanted.discard(call.tag)
            ended["id"] = call.tag
            ended.pop("usage", None)
            if ended["status"] == 0:
                ended["report"] += self._line(
                    call, "raised", 1, "its process exited before the function had returned"
                )
        self._give_back([*process.calls, *never_begun])
        self._close(process, call, [ended])
        del self._by_descriptor[process.results], self._tasks[process]
        self._busy.pop(process, None)
        self._idle.pop(process, None)

    def _close(self, process: PythonProcess, call: Call | None, news: list[Ended]) -> None:
        """Lets go of a process. If it was making a call, that gets its output, and then `news` is told."""
        self._poll.unregister(process.results)
        process.close()
        if process.showing:
            self._file_calls.cancel(process.showing)
        if call is None:
            remove_output(process.spare)
            return
        move = self._file_calls.add(
            show_output, [process.spare, *self._output_of(call), True], lambda _: self._news.extend(news)
        )
        self._file_calls.limit(move, GRACE_SECONDS)

    def _show_early(self, process: PythonProcess) -> None:
        """Links the output of a long call, which no other can follow by now, into its sandbox."""

        def on_shown(_: None) -> None:
            process.showing = None

        process.showing = self._file_calls.add(
            show_output, [process.spare, *self._output_of(process.calls[0]), False], on_shown
        )

    def _check(self, now: float) -> None:
        """Gives back the calls that wait behind a long one, shows its output, and ends processes long idle."""
        self._next_check = None
        for number, queue in list(self._prefetched.items()):
            while queue and queue[0].due <= now:
                self._give_back([queue.popleft()])
            if not queue:
                del self._prefetched[number]
        for process in list(self._busy):
            if now > process.since + PREFETCH_SECONDS:
                self._give_back(process.recall())
            if len(process.calls) == 1 and now > process.began + _SHOW_SECONDS and not process.showing:
                self._show_early(process)
        for process in [process for process in self._idle if now > process.since + _IDLE_SECONDS]:
            self._retire(process)
        if self._prefetched or any(len(process.calls) > 1 for process in self._busy):
            self._check_within(PREFETCH_SECONDS / 2)
        elif self._busy:
            # Ever more rarely, since each check is a question to the file system.
            self._check_within(
                min(max(_SHOW_SECONDS, (now - max(each.began for each in self._busy)) / 4), 30)
            )
        elif self._idle:
            self._check_within(_IDLE_SECONDS / 10)

    def _check_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        self._next_check = min(self._next_check or due, due)

    def _give_back(self, calls: Iterable[Call]) -> None:
        self._news += [Returned(op="returned", id=call.tag) for call in calls]

    def _retire(self, process: PythonProcess) -> None:
        del self._idle[process]
        process.is_ending = True
        self._processes.stop(process.tag)
        process_tree.send([-process.pid], signal.SIGKILL)
