"""Which files are a task's inputs, and when one has changed."""

import io
import os
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.client import files
from ensemble.client.inputs import versions
from ensemble.client.inputs.changes import InputChanges
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd, SeenFile
from ensemble.model.task import InputFile
from ensemble.worker import digests
from tests.support import product


@pytest.fixture(autouse=True)
def study(monkeypatch):
    Path("my study").mkdir()
    monkeypatch.chdir("my study")
    for name in ("a", "b c", "sim", "cat", "dir/x", "dir/y", "dir/deep/z", "case/run"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    Path("deck").write_text('read {{here}}/a 1\ninclude "{{here}}/b c"\n')


def workflow(*tasks, **top):
    document = top | {"tasks": [{"command": "true"} | task for task in tasks]}
    return request_from_yaml(Path(product.write(document))).workflow


def compiled(*tasks, **top):
    return workflow(*tasks, **top).pipelines[0].stages[0].tasks[0]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"command": "cat a"}, {}),
        ({"command": "/bin/cat a"}, {}),
        ({"command": "X=1 ./sim -v"}, {"sim": "executable"}),
        ({"command": "sim"}, {"sim": "executable"}),
        ({"command": "b c"}, {"b c": "executable"}),
        ({"command": "./run", "workdir": "case"}, {"case/run": "executable"}),
        ({"command": "./sim", "upload_input_data": "a > sim"}, {"a": "upload"}),
        (
            {"rank_groups": [{"command": "./sim"}, {"command": "{{here}}/a"}]},
            {"sim": "executable", "a": "executable"},
        ),
        (
            {"upload_input_data": ["dir/"], "depends_on_files": "a"},
            {"dir": "upload", "a": "depends_on_files"},
        ),
        ({"upload_input_data": "a", "download_output_data": "a"}, {}),
        ({"link_input_data": ["$SHARED/one", "$SHARED/dir/x"]}, {"a": "shared_data", "dir/x": "shared_data"}),
        ({"link_input_data": "$SHARED/other"}, {}),
        ({"copy_input_data": "{{here}}/b c > {{here}}/new"}, {"b c": "named"}),
        (
            {"command": "python3 -u {{here}}/sim <{{here}}/a --in={{data}}/x"},
            {"sim": "read", "a": "read", "dir/x": "named"},
        ),
        (
            {"command": "python", "arguments": ["{{here}}/sim", "{{here}}/b c"]},
            {"sim": "read", "b c": "named"},
        ),
        (
            {"command": 'x "{{here}}/b c" "{{here}}"/a;y {{here}}/dir/../sim'},
            dict.fromkeys(["b c", "a", "sim"], "named"),
        ),
        ({"command": "python -c \"open('{{here}}/a').read()\""}, {"a": "named"}),
        (
            {"pre_exec": "source {{here}}/a", "environment": {"X": "{{here}}/sim:$X"}},
            {"a": "read", "sim": "named"},
        ),
        ({"command": "x {{here}}/a >> {{here}}/a; cd {{here}}; ls {{here}}/dir {{here}}/*"}, {}),
        ({"command": "x -o \\\n {{here}}/a <<E\n{{here}}/sim\nE"}, {"a": "named", "sim": "named"}),
        ({"command": '(cd x && "{{here}}/a" > "{{here}}/sim")'}, {"a": "read"}),
        ({"command": "x", "arguments": [">", "{{here}}/a"]}, {}),
        ({"command": "x -o {{here}}/a", "creates": "{{here}}/a"}, {}),
        ({"command": "x {{here}}/a", "depends_on_files": "a"}, {"a": "depends_on_files"}),
        (
            {"command": "x {{f}} {{f.parent}}/y", "sweep": {"f": {"glob": "dir/x"}}},
            {"dir/x": "named", "dir/y": "named"},
        ),
        ({"templates": "deck"}, {"deck": "template", "a": "named", "b c": "named"}),
    ],
)
def test_which_files_are_inputs(task, expected):
    spec = compiled(task, shared_data=["a > one", "dir"], variables={"data": "{{here}}/dir"})
    assert {file.path: file.role for file in spec.files if file.digest} == expected


def test_a_file_is_read_once_and_a_large_one_never(monkeypatch):
    read = []
    monkeypatch.setattr(
        digests, "open", lambda path, *_, **__: read.append(path) or io.BytesIO(), raising=False
    )
    with open("large", "w") as stream:
        stream.truncate(digests.MAX_BYTES + 1)
    task = {
        "command": "x {{here}}/dir/x {{n}}",
        "upload_input_data": ["dir", "large"],
        "sweep": {"n": [1, 2]},
    }
    assert compiled(task).files[-1].digest.startswith("size-mtime:")
    assert sorted(map(os.path.basename, read)) == ["x", "y", "z"]


def test_a_trees_digest_has_its_content_and_names_and_no_more(monkeypatch):
    def digest():
        return (
            compiled({"upload_input_data": "dir"}, {"download_output_data": "out > dir/deep"}).files[0].digest
        )

    monkeypatch.setenv("ENSEMBLE_SESSIONS", "dir/sessions")
    first = digest()
    for name in ("dir/x", "dir/deep/out", "dir/__pycache__/m.pyc", "dir/sessions/s"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert digest() == first
    seen = {first}
    for change in (
        lambda: Path("dir/deep/z").write_text("dir/deep/Z"),
        lambda: Path("dir/y").rename("dir/w"),
        lambda: Path("dir/link").symlink_to("../a"),
        lambda: Path("a").write_text("b"),
        lambda: monkeypatch.setattr(versions, "MAX_TREE_BYTES", 3),
        lambda: os.utime("dir/x", (1, 1)),
    ):
        change()
        assert digest() not in seen
        seen.add(digest())


def test_a_missing_dependency_is_refused_unless_a_task_may_make_it():
    def check(*tasks):
        return files.check(workflow(*tasks), Path.cwd())

    with pytest.raises(Refused, match=r"run.yaml:2: .*depends_on_files: there is no .*Did you mean 'sim'"):
        check({"depends_on_files": "simm"})
    waiting = {"depends_on_files": "made", "after": "first"}
    assert "made is not there yet" in check({"name": "first"}, waiting)[0]
    assert check({"name": "first", "creates": "{{here}}/made"}, waiting) == []


def moment():
    """Returns a time that is after all earlier changes of files, and before all later ones."""
    now = time.time()
    while Path("clock").write_text("x") and Path("clock").stat().st_mtime <= now:
        time.sleep(0.001)
    return now


def ran(spec):
    now = moment()
    return TaskState(spec, None, 0, started=now, ended=now, staged_at=now)


def changed(state, task):
    return InputChanges(Path.cwd()).changed_file(state, compiled(task))


@pytest.mark.parametrize(
    "task",
    [{"command": "./sim"}, {"upload_input_data": "sim"}, {"templates": "sim"}, {"command": "x {{here}}/sim"}],
)
def test_content_counts_and_times_do_not(task):
    state = ran(compiled(task))
    Path("sim").touch()
    assert changed(state, task) is None
    Path("sim").write_text("SIM")
    os.utime("sim", (1, 1))
    assert changed(state, task) == "sim"


def test_an_edit_before_the_task_read_the_file_is_no_change():
    task = {"command": "./sim", "upload_input_data": "a"}
    spec = compiled(task)
    for name in ("sim", "a"):
        Path(name).write_text("edited in the queue")
    state = ran(spec)
    assert changed(state, task) is None
    Path("a").write_text("edited after its staging")
    state.started = moment()
    assert changed(state, task) == "a"


def test_an_old_file_that_a_link_or_a_renamed_directory_brings_is_a_change():
    Path("dir/run").write_text("other")
    Path("link").symlink_to("a")
    tasks = {"case/run": {"command": "case/run"}, "link": {"command": "./link"}}
    states = {name: ran(compiled(task)) for name, task in tasks.items()}
    Path("case").rename("old")
    Path("dir").rename("case")
    Path("link").unlink()
    Path("link").symlink_to("sim")
    assert [changed(states[name], task) for name, task in tasks.items()] == list(tasks)


def test_without_digests_the_files_time_decides():
    task = {"command": "./sim"}
    state = ran(replace(compiled(task), files=()))
    assert changed(state, task) is None
    Path("sim").touch()
    assert changed(state, task) == "sim"


def test_a_running_task_may_be_writing_a_named_file_but_not_its_script():
    task = {"command": "bash {{here}}/sim {{here}}/a"}
    state = ran(compiled(task))
    state.ended = None
    Path("a").write_text("new")
    changes = InputChanges(Path.cwd())
    state.stage = type("Stage", (), {"path": "p/s"})
    assert changes.changed_file(state, compiled(task)) is None
    assert "depends_on_files" in changes.warnings()[0]
    made = replace(state.spec, files=(InputFile("a", "", "named"),))
    assert changes.warnings([TaskState(made, None, 0, end=AttemptEnd(files=(SeenFile("a", 0, None),)))]) == []
    Path("sim").write_text("new")
    assert changed(state, task) == "sim"
