"""Moving the files of replaced results aside."""

import errno
import os
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.model.shape import RankShape, Shape
from ensemble.model.states import DONE
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session import replaced
from ensemble.session.directory import Session
from launch_methods.layout import Layout
from launch_methods.recipe import Program, Recipe


class Killed(BaseException):
    pass


def after_an_edit(top):
    """Returns a session in which `own` and `named` are to run again, and `stays` shares a file with the latter."""
    session = Session(top / "session")
    session.locations, session.config = (), lambda: SimpleNamespace(origin=str(top))
    plain = TaskSpec("", Shape((RankShape(),)), Recipe((Program("x"),)))
    tasks = (
        replace(plain, uid="own", workdir=str(top / "work"), creates=("tree", "../beside", str(top))),
        replace(plain, uid="named", sandbox="common", creates=("mine", "ours", "never made")),
        replace(plain, uid="stays", sandbox="common", creates=("ours",)),
    )
    files = ["work/tree/a", "work/tree/b", "work/input", "beside", "session/sandbox/own/own.out"]
    for name in files + [f"session/sandbox/common/{name}" for name in ("mine", "ours", "other", "named.out")]:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(Path(name).name)
    history = [
        records.PipelineAdded(0, PipelineSpec("p", (StageSpec("s", tasks),))),
        records.StageOpened(0, "p"),
    ]
    for task in tasks:
        history += [records.TaskStarted(1, task.uid, Layout(())), records.TaskEnded(2, task.uid, DONE)]
    outline, members = (PipelineSpec("p", (StageSpec("s", ()),)),), {"s": ("own", "named", "stays")}
    history.append(records.WorkflowRevised(3, 1, outline, members, reruns={"why": ("own", "named")}))
    return session, replaced.moves_due(session, SessionState(history))


def places(top):
    return {path.read_text(): str(path.parent.relative_to(top)) for path in top.rglob("*") if path.is_file()}


@pytest.mark.parametrize("across_file_systems", [False, True])
def test_only_the_results_move_and_a_kill_at_any_call_loses_nothing(
    tmp_path, monkeypatch, across_file_systems
):
    real = {name: getattr(os, name) for name in ("rename", "unlink", "rmdir")}
    for fatal in count():
        calls = count()
        session, moves = after_an_edit(top := tmp_path / str(fatal))

        def call(name, fatal=fatal, calls=calls):
            def instead(source, *others, **options):
                if next(calls) == fatal:
                    raise Killed
                if name == "rename" and across_file_systems and "/session/" not in str(source):
                    raise OSError(errno.EXDEV, "another file system")
                return real[name](source, *others, **options)

            return instead

        with monkeypatch.context() as patch:
            for name in real:
                patch.setattr(os, name, call(name))
            try:
                replaced.carry_out(session, moves)
                was_killed = False
            except Killed:
                was_killed = True
                replaced.carry_out(session, moves)
        first, second = "session/replaced/1-own", "session/replaced/2-named/.created"
        assert places(top) == {
            "own.out": first, "a": f"{first}/.created/tree", "b": f"{first}/.created/tree",
            "beside": f"{first}/.created{top}", "mine": second, "named.out": second,
            "input": "work", "ours": "session/sandbox/common", "other": "session/sandbox/common",
        }  # fmt: skip
        if not was_killed:
            break
    assert fatal >= 5


def test_a_repeat_leaves_the_files_of_the_new_run(tmp_path):
    session, moves = after_an_edit(tmp_path)
    replaced.carry_out(session, moves)
    (session.shared / "own").mkdir()
    (session.shared / "common/mine").write_text("new")
    before = places(tmp_path)
    replaced.carry_out(session, moves)
    assert places(tmp_path) == before and (session.shared / "own").is_dir()


def test_a_move_that_fails_names_the_file(tmp_path):
    session, moves = after_an_edit(tmp_path)
    session.replaced.write_text("in the way")
    with pytest.raises(Refused, match=r"cannot be moved aside: .*session/replaced: File exists"):
        replaced.carry_out(session, moves)
