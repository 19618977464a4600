"""Sessions that are copied or moved, and sessions that share a sandbox."""

import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.injected_failures import here
from tests.support.waiting import until


@pytest.mark.parametrize("command", [["cp", "-a"], ["mv"]], ids=["cp", "mv"])
def test_the_links_of_a_session_follow_it(command):
    Path("data").mkdir()
    Path("data/log").write_text("start\n")
    first = {
        "name": "first",
        "link_input_data": ["$SHARED/data > staged"],
        "link_output_data": ["$SHARED/data/log > client:///latest"],
        "command": f"ln -s $SHARED/data own; ln -s {here('data')} users",
    }
    second = {
        "name": "second",
        "command": "cd {{sandbox:s/first}}; echo staged >>staged/log; echo own >>own/log",
        "pre_exec": [f"test -e {here('go')}"],
    }
    stages = [{"name": "s", "tasks": [first]}, {"tasks": [second]}]
    product.run({"shared_data": "data", "stages": stages}, status=1)
    original = Path(product.inspect()["directory"])
    subprocess.run([*command, original, "other"], check=True)
    Path("go").touch()
    product.ensemble("resume", "other", "--retry-failed")
    assert Path("other/sandbox/data/log").read_text() == "start\nstaged\nown\n"
    if command == ["mv"]:
        assert Path("latest").samefile("other/sandbox/data/log")
    else:
        assert (original / "sandbox/data/log").read_text() == Path("latest").read_text() == "start\n"
    Path("other").rename("third")
    assert "Nothing is left" in product.ensemble("resume", "third").stderr
    sandbox = Path("third/sandbox/task.000000")
    assert (sandbox / "staged").samefile("third/sandbox/data") and (sandbox / "users").samefile("data")


def test_sessions_that_run_in_one_sandbox_at_once_each_keep_their_output():
    def start(word):
        tasks = [
            {"name": "direct", "command": "echo", "arguments": [word]},
            {"name": "ranks", "command": f"[ $ENSEMBLE_RANK = 0 ] || echo {word}", "ranks": 2},
            {"name": "named", "command": f"echo {word} >&2", "stderr": "run.log"},
            {
                "name": "waiting",
                "command": f"echo {word}; echo >{here(word)}; {until('go')}",
                "download_output_data": [f"STDOUT > {word}.txt"],
            },
        ]
        stages = [{"tasks": tasks[:3]}, {"tasks": tasks[3:]}]
        document = {"name": word, "defaults": {"sandbox": str(here("box"))}, "stages": stages}
        document["resource"] = {"resource": "local.localhost", "cpus": 2}
        client = product.start(*product.COMMAND, "run", product.write(document, f"{word}.yaml"))
        product.wait_for_file(word)
        return client

    try:
        clients = {word: start(word) for word in ("one", "two")}
    finally:
        Path("go").touch()
    for word, client in clients.items():
        product.finish(client)
        (session,) = Path("sessions").glob(f"{word}-*")
        tasks = product.tasks(session)
        files = [tasks[name]["stdout"] for name in ("direct", "ranks", "waiting")]
        files += [tasks["named"]["stderr"], f"{word}.txt"]
        assert [Path(file).read_text() for file in files] == [f"{word}\n"] * 5
    for name in ("task.000000.out", "run.log", "task.000003.out"):
        assert Path("box", name).read_text() == "two\n"
    assert "echo two" in Path("box/task.000003.rank.sh").read_text()


def test_output_in_a_named_sandbox_can_be_renamed_retried_and_sent_through_a_link():
    Path("box").mkdir()
    Path("box/linked").symlink_to("../elsewhere")
    tasks = [
        {"command": "echo first; mv log kept", "stdout": "log"},
        {"command": "echo $ENSEMBLE_ATTEMPT; test $ENSEMBLE_ATTEMPT = 2", "stdout": "log", "retries": 1},
        {"command": "echo linked", "stdout": "linked"},
    ]
    defaults = {"sandbox": str(here("box")), "retry_pause": 0}
    product.run({"defaults": defaults, "stages": [{"tasks": [task]} for task in tasks]})
    expected = {"box/kept": "first\n", "box/log.attempt-1": "1\n", "box/log": "2\n", "elsewhere": "linked\n"}
    assert {name: Path(name).read_text() for name in expected} == expected


def test_functions_of_two_sessions_in_one_sandbox_keep_their_output_and_results():
    done = product.script(
        """
        import os
        from ensemble import AppManager, Pipeline, Stage, Task

        def say(word):
            print(word)
            return word

        def fail():
            raise KeyError(os.environ["ENSEMBLE_ATTEMPT"])

        for word in ("one", "two"):
            fields = {"function": say, "args": [word], "sandbox": os.path.abspath("box")}
            failing = Task(function=fail, pre_exec=[":"], retries=1, retry_pause=0, uid="failing")
            tasks = [Task(uid="pooled", **fields), Task(uid="wrapped", pre_exec=[":"], **fields), failing]
            manager = AppManager(name=word)
            manager.workflow = [Pipeline("p", Stage(tasks=tasks))]
            manager.run()
            print(tasks[0].result, tasks[1].result, failing.exception)
        """
    )
    for word in ("one", "two"):
        assert f"{word} {word} the function raised KeyError: '2'" in done.stdout
        tasks = product.tasks(*Path("sessions").glob(f"{word}-*"))
        assert [product.output(tasks[uid]) for uid in ("pooled", "wrapped")] == [f"{word}\n"] * 2
    assert [Path("box", name).read_text() for name in ("pooled.out", "wrapped.out")] == ["two\n"] * 2
