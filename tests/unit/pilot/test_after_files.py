"""Checks when the file of `$ENSEMBLE_AFTER` is shared, and when it is written anew."""

import asyncio
from pathlib import Path

from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.results import Results
from ensemble.model.states import DONE
from ensemble.pilot.after_files import AfterFiles
from ensemble.session.directory import Session
from launch_methods.layout import Layout
from tests.support.simulator import specs


def found(value):
    return Results("rules", (("e", value),))


def ended_producers():
    """Returns a state whose three producers are done, and its two consumers."""
    groups = {}
    made = [specs.task(f"p{i}", values=(("i", i),)) for i in "312"]
    (pipeline,) = specs.bag(
        *made, *(specs.task(name, after=specs.after(*made, groups=groups)) for name in "ab")
    )
    state = SessionState(
        [
            records.GroupsDefined(0, groups),
            records.PipelineAdded(0, pipeline),
            records.StageOpened(0, pipeline.uid),
        ]
    )
    *producers, one, other = state.tasks.values()
    for task in reversed(producers):
        state.apply(records.TaskStarted(1, task.spec.uid, Layout(())))
        state.apply(records.TaskEnded(2, task.spec.uid, DONE, AttemptEnd(0, results=found("a\rb"))))
    return state, one, other


def write(files, task):
    """Returns what has gone wrong, if anything."""

    async def wait():
        written = asyncio.get_running_loop().create_future()
        files.write(task, written.set_result)
        return await written

    return wait()


def test_consumers_share_a_file_until_one_of_its_tasks_changes():
    state, one, other = ended_producers()
    files = AfterFiles(Session(Path.cwd()), state)

    async def play():
        assert files.path(one) is None
        assert await write(files, one) is None
        first = files.path(other)
        rows = Path(first).read_bytes().split(b"\n")[1:-1]
        assert [row.split(b",")[4:] for row in rows] == [[i, b'"a\rb"'] for i in (b"3", b"1", b"2")]

        state.apply(records.RequestAnswered(3, "client", 1))
        assert files.path(one) == first
        producer = list(state.tasks.values())[1]
        state.apply(records.ResultsTaken(4, producer.spec.uid, found(-7)))
        state.apply(records.RequestAnswered(4, "client", 2))
        assert files.path(one) is None
        await write(files, one)
        assert Path(files.path(other)).read_text().count(",1,-7\n") == 1
        assert ",-7" not in Path(first).read_text()

    asyncio.run(play())


def test_the_rows_of_a_sweep_are_written_without_objects_and_follow_a_change():
    groups, runs = {}, specs.sweep("p#", 3)
    (pipeline,) = specs.bag(runs, reader := specs.task("a", after=specs.after(*runs.copies(), groups=groups)))
    opened = records.StageOpened(0, pipeline.uid)
    state = SessionState([records.GroupsDefined(0, groups), records.PipelineAdded(0, pipeline), opened])
    for uid in runs.uids():
        state.apply(records.TaskStarted(1, uid, Layout(())))
        state.apply(records.TaskEnded(2, uid, DONE, AttemptEnd(0)))
    files, task = AfterFiles(Session(Path.cwd()), state), state.tasks[reader.uid]

    async def rows():
        assert files.path(task) is None and await write(files, task) is None
        return [row.split(",") for row in Path(files.path(task)).read_text().splitlines()[1:]]

    async def play():
        assert [row[:2] for row in await rows()] == [[f"p/s/p{i}", "DONE"] for i in range(3)]
        assert list(state.in_memory()) == [task]
        state.apply(records.ResultsTaken(4, runs.uid(1), found(-7)))
        state.apply(records.RequestAnswered(4, "client", 1))
        assert [row[-1] for row in await rows()] == ["", "-7", ""]

    asyncio.run(play())


def test_a_file_that_cannot_be_written_is_reported_and_tried_again():
    state, one, _ = ended_producers()
    files = AfterFiles(Session(Path.cwd()), state)

    async def play():
        Path("after").touch()
        assert "Not a directory" in str(await write(files, one))
        Path("after").unlink()
        assert await write(files, one) is None

    asyncio.run(play())
