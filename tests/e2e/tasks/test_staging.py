"""Files on their way to tasks, between them, and back."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.exceptions import EnTKError, EnTKValueError
from ensemble.model.task import FilePlace
from ensemble.workflow import staging
from tests.support import product
from tests.support.waiting import until, wait_for

ODD = "a b > 'c' $HOME *é.txt"
CRAWLING = (
    "import sys, ensemble.session.snapshot as s, ensemble.cli as c;"
    "s._MAIN = s._MAIN.replace('    from ensemble.pilot.main', "
    "'    import ensemble.session.file_tree as t; t._CHUNK_BYTES = 1\\n    from ensemble.pilot.main'); c.main()"
)
"""The command line, with a pilot that copies a byte at a time, since a huge file would fill any disk."""


def run(*stages, name="my_run-1", **settings):
    manager = AppManager()
    manager.workflow = [Pipeline(name, list(stages))]
    for key, value in settings.items():
        setattr(manager, key, value)
    manager.run()
    return manager.session


def test_all_eight_lists_in_their_order():
    Path("in.txt").write_text("in")
    Path("utils/deep").mkdir(parents=True)
    Path("utils/deep/tool").write_text("#!/bin/sh\necho tool")
    Path("utils/deep/tool").chmod(0o755)
    task = Task(
        executable="cat linked copied moved >all; utils/deep/tool >>all; ls >listing",
        upload_input_data=["in.txt", "utils/", "in.txt>sub/dir/renamed"],
        link_input_data=["in.txt > linked", "utils > tools"],
        copy_input_data=["linked > copied", "linked > spare"],
        move_input_data=["spare > moved"],
        link_output_data=["all > $SHARED/link"],
        copy_output_data=["all > $SHARED/results/", "all > second"],
        move_output_data=["second > third"],
        download_output_data=["third > out/all.txt", "listing", "utils > back"],
    )
    shared = run(Stage(tasks=task)) / "sandbox"
    assert task.state == "DONE", task.exception
    assert Path("out/all.txt").read_text() == (shared / "results/all").read_text() == "ininintool\n"
    assert (shared / "link").resolve() == Path(task.path, "all")
    assert Path(task.path, "tools").is_symlink() and not Path(task.path, "copied").is_symlink()
    assert Path(task.path, "sub/dir/renamed").read_text() == "in"
    assert "spare" not in Path("listing").read_text().split()
    assert os.access("back/deep/tool", os.X_OK)


def test_references_by_name_and_uid_and_the_url_forms():
    Path("given").write_text("given")
    first = Task(name="md_run-1", executable="echo data | tee x", sandbox="own place")
    before = Stage("step_1", first)
    by_name = "$Pipeline_my_run-1_Stage_step_1_Task_md_run-1"
    second = Task(
        executable="cat a b c d e f g",
        arguments=[f"{by_name}/x"],
        upload_input_data=["client:///given > task:///d"],
        copy_input_data=[
            f"{by_name}/x > a",
            f"$Pipline_my_run-1_Stage_{before.uid}_Task_{first.uid}/STDOUT > unit:///b",
            "pilot:///own place/x > c",
            f"file://{Path.cwd()}/given > e",
            f"endpoint://{Path.cwd()}/given > f",
            "session:///sandbox/copy > g",
        ],
        download_output_data=["STDOUT"],
    )
    run(before, Stage(tasks=second), shared_data="given > copy", outputs=["own place/x"])
    assert Path("STDOUT").read_text() == "data\n" * 3 + "given" * 4 + "data\n"
    assert Path("x").read_text() == "data\n"


def test_any_file_name():
    Path(ODD).write_text("odd")
    Path("a b;$(id)").write_text("blank")
    task = Task(
        executable=":",
        upload_input_data=[{"source": ODD}, "a b;$(id)"],
        download_output_data=[{"source": ODD, "target": f"back/{ODD}"}, "a b;$(id) > back/"],
    )
    run(Stage(tasks=task))
    assert {file.name: file.read_text() for file in Path("back").iterdir()} == {
        ODD: "odd",
        "a b;$(id)": "blank",
    }


def test_a_missing_source_fails_only_its_task_with_the_path():
    lacks_input = Task(name="in", executable=f"touch {Path.cwd()}/ran", copy_input_data="$SHARED/absent")
    lacks_output = Task(name="out", executable="touch there", download_output_data=["never", "there"])
    fails = Task(name="fails", executable="touch lost; false", download_output_data="lost")
    saves = Task(
        name="saves", executable="touch log; false", download_output_data=["log", "no"], stage_on_error="yes"
    )
    session = run(Stage(tasks=[lacks_input, lacks_output, fails, saves, Task(name="fine", executable=":")]))
    causes = {name: task["cause"] for name, task in product.tasks().items()}
    assert {name: cause and cause["kind"] for name, cause in causes.items()} == {
        "in": "staging", "out": "staging", "fails": "exit", "saves": "exit", "fine": None,
    }  # fmt: skip
    assert f"{session}/sandbox/absent" in causes["in"]["message"]
    assert f"{lacks_output.path}/never" in causes["out"]["message"]
    assert {"ran", "there", "lost", "log"} & set(os.listdir()) == {"there", "log"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"upload_input_data": "imput.dat"}, "imput.dat. Did you mean 'input.dat'?"),
        ({"upload_input_data": "*.dat"}, "no wildcards"),
        ({"copy_input_data": "$HOME/x"}, "'$HOME' is neither $SHARED"),
        ({"copy_input_data": "$Pipeline_p_Stage_s/x"}, "is neither $SHARED"),
        ({"copy_input_data": "a > b > c"}, "neither `source` nor"),
        ({"copy_input_data": "sftp://host/x"}, "cannot come by sftp"),
        (
            {"link_input_data": "$Pipeline_p_Stage_one_Task_frist/x"},
            "Did you mean '$Pipeline_p_Stage_one_Task_first'?",
        ),
        ({"link_input_data": "$Pipeline_p_Stage_three_Task_last/x"}, "runs later"),
    ],
)
def test_bad_entries_are_refused_before_there_is_a_session(fields, words):
    Path("input.dat").touch()
    stages = [
        Stage(stage, Task(name=name, executable=":", **(fields if stage == "two" else {})))
        for stage, name in (("one", "first"), ("two", "bad"), ("three", "last"))
    ]
    with pytest.raises((EnTKError, EnTKValueError)) as error:
        run(*stages, name="p")
    assert str(error.value).startswith("p/two/bad: ") and words in str(error.value)
    assert not list(Path().glob("sessions/*"))


def test_missing_shared_data_is_refused():
    with pytest.raises(EnTKError, match=r"shared_data: there is no .*/absent"):
        run(Stage(tasks=Task(executable=":")), shared_data=["absent"])
    assert not Path("sessions").exists()


def test_an_upload_may_be_made_by_an_earlier_task():
    maker = Task(executable=f"echo 1 >a; echo 2 >{Path.cwd()}/b", download_output_data="a")
    user = Task(executable="cat a b", upload_input_data=["a", "b"], download_output_data="STDOUT")
    run(Stage(tasks=maker), Stage(tasks=user))
    assert Path("STDOUT").read_text() == "1\n2\n"


def test_large_copies_stall_nothing_and_leave_no_half_file():
    with open("huge", "wb") as stream:
        stream.truncate(2**40)
    Path("small").write_text("small")
    slow = [{"name": f"slow{i}", "command": ":", "upload_input_data": "huge"} for i in range(6)]
    quick = {"name": "quick", "command": f"cp small {Path.cwd()}/through", "upload_input_data": "small"}
    client = product.start(sys.executable, "-c", CRAWLING, "run", product.write({"tasks": [*slow, quick]}))
    try:
        assert product.wait_for_file("through") == "small"
        assert len(list(Path().glob("sessions/*/sandbox/*/.partial-*"))) == 6
    finally:
        product.ensemble("cancel", "last")
    product.finish(client, status=1)
    assert not [
        file
        for file in Path().glob("sessions/*/sandbox/*/*")
        if "huge" in file.name or "partial" in file.name
    ]


def test_a_mended_directory_replaces_its_copy():
    Path("case1/sub").mkdir(parents=True)
    for name in ("deck", "sub/wrong"):
        Path("case1", name).write_text("bad")
    task = {
        "name": "t",
        "upload_input_data": ["case1 > input"],
        "link_input_data": ["input > linked"],
        "command": "echo >>input/own; rm -rf out; cp -r input out; grep good linked/deck",
        "download_output_data": ["out > results"],
        "stage_on_error": True,
    }
    product.run({"tasks": [task]}, status=1)
    Path("results/notes").write_text("the user's")
    Path("case1/deck").write_text("good")
    shutil.rmtree("case1/sub")
    product.ensemble("resume", "last", "--retry-failed")
    assert sorted(os.listdir(Path(product.tasks()["t"]["sandbox"], "input"))) == ["deck", "own"]
    assert sorted(os.listdir("results")) == ["deck", "notes", "own"]
    assert Path("results/deck").read_text() == "good"


def test_the_lists_of_a_run_give_the_same_tree_at_each_resume():
    Path("tables").mkdir()
    for name in ("kept", "mended", "wrong"):
        Path("tables", name).write_text("bad\n")
    command = "cd $SHARED; echo task >>data/kept; rm -rf res; cp -r data res; grep good data/mended"
    document = {"shared_data": "tables > data", "outputs": "res > results", "tasks": [{"command": command}]}
    product.run(document, status=1)
    Path("tables/mended").write_text("good\n")
    Path("tables/wrong").unlink()
    expected = {"kept": "bad\ntask\ntask\n", "mended": "good\n"}
    product.ensemble("resume", "last", "--retry-failed")
    assert {path.name: path.read_text() for path in Path("results").iterdir()} == expected
    # To clear up a session is not to give up what has been fetched from it.
    Path(product.inspect()["directory"], "sandbox/res/kept").unlink()
    product.ensemble("resume", "last")
    assert {path.name: path.read_text() for path in Path("results").iterdir()} == expected


def test_shared_data_whose_source_is_gone_stays_and_the_next_entry_keeps_its_place():
    for name in ("first", "second"):
        Path(name).mkdir()
        Path(name, f"{name}.txt").touch()
    product.run({"shared_data": ["first > data", "second > data"], "tasks": [{"command": "false"}]}, status=1)
    shutil.rmtree("first")
    product.ensemble("resume", "last", "--retry-failed", status=1)
    (data,) = Path().glob("sessions/*/sandbox/data")
    assert {str(path.relative_to(data)) for path in data.rglob("*.txt")} == {"first.txt", "second/second.txt"}


def test_a_pilot_that_is_killed_amid_a_list_leaves_the_rest_to_the_next():
    task = {
        "command": "echo result >f; truncate -s 1T huge",
        "copy_output_data": ["f > $SHARED/copy"],
        "move_output_data": ["f > $SHARED/moved"],
        "download_output_data": ["huge > out/"],
    }
    client = product.start(sys.executable, "-c", CRAWLING, "run", product.write({"tasks": [task]}))
    try:
        wait_for(lambda: list(Path().glob("out/.partial-*")), "the download to begin")
    finally:
        product.pilot().kill()
    product.finish(client, status=1)
    (huge,) = Path().glob("sessions/*/sandbox/*/huge")
    huge.write_text("small")
    product.ensemble("resume", "last")
    assert os.listdir("out") == ["huge"] and product.inspect()["tasks"][0]["attempts"] == 1
    assert [(huge.parent.parent / name).read_text() for name in ("copy", "moved")] == ["result\n"] * 2


def test_the_outputs_of_a_script_that_has_died_arrive():
    command = f"echo >{Path.cwd()}/waiting; {until('go')}; echo 42 >$SHARED/result"
    text = f"""
        from ensemble import AppManager, Pipeline, Stage, Task
        manager = AppManager()
        manager.workflow, manager.outputs = [Pipeline("p", Stage(tasks=Task(executable={command!r})))], ["result"]
        manager.run()
    """
    script = product.start(sys.executable, product.write(text, "script.py"))
    product.wait_for_file("waiting")
    script.kill()
    script.wait()
    Path("go").touch()
    assert product.wait_for_file("result") == "42\n"
    wait_for(lambda: not product.processes(), "the pilot's end")
    product.finish(script, status=None)
    Path("result").unlink()
    product.ensemble("resume", "last")
    assert Path("result").read_text() == "42\n"


def test_the_script_s_directory_can_be_shared_although_it_holds_the_session():
    Path("input").write_text("input")
    session = run(Stage(tasks=Task(executable=":")), shared_data=". > all")
    assert os.listdir(session / "sandbox/all") == ["input"]


def test_a_detached_run_delivers_its_outputs():
    product.run({"outputs": ["result"], "tasks": [{"command": "echo 42 >$SHARED/result"}]}, "--detach")
    assert product.wait_for_file("result") == "42\n"
    wait_for(lambda: not product.processes(), "the pilot's end")


@pytest.mark.parametrize(
    ("entry", "source", "target"),
    [
        ("a>b", ("origin", "a"), ("task", "b")),
        ("  dir/a  ", ("origin", "dir/a"), ("task", "a")),
        ("$SHARED/x/ ", ("shared", "x/"), ("task", "x")),
        ("resource:///x > staging:///y", ("sessions", "x"), ("shared", "y")),
    ],
)
def test_entries_are_parsed(entry, source, target):
    parsed = staging.parse("upload_input_data", entry)
    assert (parsed.source, parsed.target) == (FilePlace(*source), FilePlace(*target))
