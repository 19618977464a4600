"""Failures are grouped, and a full disk is found, by facts and not by the words of a message."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from ensemble.journal import format1
from ensemble.journal.records import PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import FilePlace, PipelineSpec, StageSpec, TaskSpec, Transfer
from ensemble.pilot import causes
from ensemble.pilot.controller import Controller
from ensemble.pilot.core.events import StopRequested
from ensemble.pilot.staging_pool import StagingPool
from ensemble.session import file_tree
from ensemble.session.transfer import Staging
from ensemble.views.summary import gist
from launch_methods.registry import METHODS
from tests.support.launch_harness import layout, recipe


def task_of(program):
    spec = TaskSpec("t", Shape((RankShape(2),)), recipe(program))
    return SessionState([PipelineAdded(0, PipelineSpec("p", (StageSpec("s", (spec,)),)))]).tasks["t"]


FAILURES = [  # Each has the program, the report and stderr. No two are alike.
    ("solver", "command\t0\tn1\t#\t\n", ""),
    ("solver", "command\t0\tn1\t#\t\n", "std::bad_alloc"),
    ("solver", "command\t0\tn1\t127\t\n", "/a/task.#/solver: No such file or directory"),
    ("mesher", "command\t0\tn1\t127\t\n", "/a/task.#/mesher: No such file or directory"),
    ("solver", "command\t0\tn1\t126\t\n", "/a/task.#/solver: Permission denied"),
    ("solver", "pre_exec\t0\tn1\t1\tcp /data/in-# .\n", ""),
    ("solver", "pre_exec\t0\tn1\t1\tmodule load solver/#\n", ""),
    ("solver", "raised\t0\tn1\t1\tit raised KeyError: '#'\tit raised KeyError\n", ""),
    ("solver", "raised\t0\tn1\t1\tit raised ValueError: #\tit raised ValueError\n", ""),
    ("solver", "", "application called MPI_Abort(MPI_COMM_WORLD, #) - process 0"),
    ("solver", "", "srun: error: Unable to open /a/task.#/hosts"),
    ("solver", "", "srun: error: Invalid generic resource, # GPUs"),
    ("solver", "", "srun: error: Node failure on n#"),
]


def test_failures_are_alike_if_they_differ_only_as_the_tasks_of_a_sweep_do():
    def gist_of(number, program, report, stderr):
        report, stderr = report.replace("#", number), stderr.replace("#", number)
        ended = {"op": "ended", "id": 1, "status": 1, "report": report, "stderr": stderr}
        task = task_of(program)
        cause = causes.interpret(ended, task, layout(n1=1, n2=1), METHODS["srun"])[-1].end.cause
        return cause.message, gist(task, cause)

    first, second = ([gist_of(number, *failure) for failure in FAILURES] for number in "12")
    assert all(one[0] != other[0] and one[1] == other[1] for one, other in zip(first, second, strict=True))
    assert len({key for _, key in first}) == len(FAILURES)


def test_failures_of_format_1_are_still_alike():
    def gist_of(message):
        line = b'{"record":"TaskEnded","time":0,"uid":"t","state":"FAILED","cause":{"kind":"staging","message":"%s"}}'
        return gist(task_of("solver"), format1.decode(line % message).end.cause)

    assert (
        gist_of(b"cannot copy /a/1: no file") == gist_of(b"cannot copy /b/2: no file") != gist_of(b"stopped")
    )


@pytest.mark.parametrize(
    ("number", "source", "target", "stops"),
    [
        (errno.EDQUOT, "origin", "shared", True),
        (errno.ENOSPC, "shared", "origin", False),
        (errno.EACCES, "origin", "shared", False),
    ],
)
def test_only_a_copy_that_finds_the_sessions_disk_full_stops_the_run(
    monkeypatch, number, source, target, stops
):
    def refuse(*_):
        raise OSError(number, "in other words")

    monkeypatch.setattr(file_tree.TreeCopy, "merge", refuse)
    bases = {name: str(Path(name).absolute()) for name in ("origin", "shared", "session", "sessions")}
    name = "No space left on device"
    for base in bases.values():
        Path(base).mkdir()
    Path(source, name).touch()
    copy = Transfer("copy", FilePlace(source, name), FilePlace(target, name))
    staging = Staging("results", [copy], bases, Path("log"), "0", "owner")
    posted = []
    controller = SimpleNamespace(_session=SimpleNamespace(shared=Path(bases["shared"])), _post=posted.append)
    pool = SimpleNamespace(
        _stagings={"t": staging}, _on_staged=lambda each: Controller._on_staged(controller, each)
    )
    StagingPool._done(pool, "t", staging, *staging.run())
    assert "in other words" in posted[-1].problem
    assert [type(each) for each in posted[:-1]] == [StopRequested] * stops
