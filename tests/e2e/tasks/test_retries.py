"""`retries`, `timeout`, `on_failure`, and nodes on which everything fails."""

from pathlib import Path

from tests.support import product


def test_retries_are_bounded_pause_and_keep_each_attempt_s_output():
    say = "echo out $ENSEMBLE_ATTEMPT; echo $(date +%s.%N) >&2"
    flaky = {
        "name": "flaky",
        "command": f"{say}; ((ENSEMBLE_ATTEMPT == 3))",
        "retries": 5,
        "retry_pause": 0.2,
    }
    broken = {
        "name": "broken",
        "command": "exit 7",
        "retries": 1,
        "retry_pause": 0,
        "stdout": "log",
        "stderr": "log",
    }
    done = product.run({"tasks": [flaky, broken]}, status=1)
    flaky, broken = product.tasks().values()
    assert (flaky["state"], flaky["attempts"], flaky["cause"]) == ("DONE", 3, None)
    assert (broken["state"], broken["attempts"], broken["exit_code"]) == ("FAILED", 2, 7)
    ends = (".attempt-1", ".attempt-2", "")
    assert [Path(flaky["stdout"] + end).read_text() for end in ends] == ["out 1\n", "out 2\n", "out 3\n"]
    first, second, third = (float(Path(flaky["stderr"] + end).read_text().split()[0]) for end in ends)
    assert second - first >= 0.2 and third - second >= 0.4
    assert "Trying" in done.stderr
    assert "Attempt 1  [exit" in product.ensemble("inspect", "last", "flaky").stdout


def test_a_timeout_ends_the_task_and_counts_as_a_failure():
    slow = {"command": "((ENSEMBLE_ATTEMPT == 2)) || sleep 600", "timeout": "2s", "retry_pause": 0}
    product.run({"tasks": [slow | {"name": "once"}, slow | {"name": "twice", "retries": 1}]}, status=1)
    once, twice = product.tasks().values()
    assert (once["state"], once["cause"]["kind"], twice["state"]) == ("FAILED", "timeout", "DONE")
    assert not product.processes()


def test_times_that_cannot_work_are_refused():
    for fields, words in (
        ({"timeout": "1:30"}, "ambiguous"),
        ({"timeout": -1}, "expected seconds"),
        ({"timeout": 5, "duration": 10}, "could never finish"),
        ({"duration": "2h"}, "does not fit a walltime of 60 min"),
        ({"checkpoint_signal": "KILL"}, "not a choice"),
    ):
        document = {
            "resource": {"resource": "local.localhost", "walltime": 60},
            "tasks": [{"command": ":", **fields}],
        }
        assert words in product.run(document, status=2).stderr


def test_a_sick_node_is_set_aside(slurm):
    task = {
        "sweep": {"n": list(range(60))},
        "name": "t{{n}}",
        "command": "[ $ENSEMBLE_NODE != node2 ] && sleep 0.3",
        "cores_per_rank": 4,
        "retries": 1,
        "retry_pause": 0,
    }
    done = product.run(
        {"resource": {"resource": "generic.slurm", "nodes": 3, "walltime": 5}, "tasks": [task]}
    )
    assert "Node node2 is set aside" in done.stderr
    assert {task["ranks"][0]["node"] for task in product.tasks().values()} == {"node1", "node3"}


def test_thousands_of_equal_failures_fit_on_a_screen():
    task = {
        "sweep": {"n": list(range(3000))},
        "name": "t{{n}}",
        "command": ":",
        "copy_input_data": "in-{{n}}.dat",
    }
    done = product.run({"tasks": [task]}, status=1)
    assert "2,999 more tasks alike" in done.stdout
    assert len(product.ensemble("inspect", "last").stdout.splitlines()) < 40
