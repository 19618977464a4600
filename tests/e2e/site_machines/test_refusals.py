"""Bad input for a leadership machine gives one message with the remedy, exit status 2, and no job."""

from pathlib import Path

import pytest

from tests.support import product
from tests.support.site_runs import resource

TRUE = {"command": "true"}
UNEVEN = {
    "command": "true",
    "rank_groups": [{"ranks": 1, "cores_per_rank": 32}, {"ranks": 4, "cores_per_rank": 8}],
}
UNLIKE = {
    "command": "true",
    "rank_groups": [
        {"ranks": 1, "cores_per_rank": 40},
        {"ranks": 7, "cores_per_rank": 2, "gpus_per_rank": 1},
    ],
}


def refused(spool, wanted, task=TRUE, **more):
    done = product.run({**more, "resource": wanted, "tasks": [task]}, status=2)
    assert done.stdout == ""
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\nerror: ") == 0
    assert not spool.jobs()
    assert not list(Path().glob("sessions/*"))
    return done.stderr


@pytest.mark.parametrize(
    ("machine", "given", "task", "words"),
    [
        ("ornl.summit", {"smt": 3}, TRUE, ["SMT", "1, 2 or 4"]),
        ("anl.aurora", {"system_architecture": {"smt": 4}}, TRUE, ["SMT", "1 or 2"]),
        ("ornl.summit", {"batch_options": ["-alloc_flags smt1"]}, TRUE, ["contradicts", "set smt to 1"]),
        ("ornl.summit", {"project": None}, TRUE, ["Set project"]),
        ("ornl.summit", {"walltime": 121}, TRUE, ["Lower walltime to 120", "extends: ornl.summit"]),
        ("anl.polaris", {"nodes": 2}, UNEVEN, ["run.yaml:", "Set `nodes` to 5"]),
        (
            "ornl.summit",
            {"nodes": 2, "launch_method": "jsrun_flags"},
            UNLIKE,
            ["equal resource sets", "use launch_method jsrun"],
        ),
        ("ornl.summit", {"job_name": "a\n#BSUB -q debug"}, TRUE, ["job_name", "line break"]),
        ("anl.polaris", {"project": "ABC123\ntouch x"}, TRUE, ["project", "line break"]),
        ("llnl.tuolumne", {"queue": "pbatch\ntouch x"}, TRUE, ["queue", "line break"]),
        ("ornl.summit", {"batch_options": ["-B\ntouch x"]}, TRUE, ["batch_options", "line break"]),
        ("ornl.summit", {"project": "OTHER"}, TRUE, ["LSF refused", "aborted by esub", "Check `project`"]),
        (
            "anl.polaris",
            {"project": "OTHER"},
            TRUE,
            ["PBS refused", "No active allocation", "Check `project`"],
        ),
        ("llnl.tuolumne", {"project": "OTHER"}, TRUE, ["Flux refused", "user/bank", "Check `project`"]),
    ],
)
def test_a_resource_description(site, machine, given, task, words):
    message = refused(site(machine, pretended=True), resource(machine, **given), task)
    assert [word for word in words if word not in message] == [], message


def test_an_smt_level_from_the_environment(site, monkeypatch):
    monkeypatch.setenv("RADICAL_SAGA_SMT", "8")
    message = refused(site("ornl.summit"), resource("ornl.summit"))
    assert "1, 2 or 4" in message


def test_a_name_with_a_newline(site):
    assert "line break" in refused(site("ornl.summit"), resource("ornl.summit"), name="a\n#BSUB -q debug")


def test_a_machine_file_that_contradicts_itself(site):
    machine = product.write("extends: ornl.summit\nnode: {reserved_cores: [44]}\n", "mine.yaml")
    message = refused(site("ornl.summit"), resource(machine))
    assert "mine.yaml:2" in message
    assert "reserved_cores" in message


def test_the_override_that_a_queues_refusal_offers_works(site):
    summit = site("ornl.summit")
    message = refused(summit, resource("ornl.summit", walltime=200))
    machine = product.write(message[message.index("    extends:") :], "my-machine.yaml")
    product.run({"resource": resource(machine, walltime=200), "tasks": [TRUE]})
    assert summit.jobs()[0].read()["seconds"] == 200 * 60
