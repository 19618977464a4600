"""Bad input gives one clear message, exit status 2, and no job."""

from pathlib import Path

import pytest

from tests.support import product

SLURM = "resource: {resource: generic.slurm, walltime: 5, %s}\n"
TRUE = "tasks: [{command: 'true'}]"


def assert_refused(done, *words):
    assert done.stdout == ""
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("error: ", 0, 40) == 1
    for word in words:
        assert word in done.stderr
    assert not list(Path().glob("sessions/*"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"resource: generic.slrum\n{TRUE}", ["run.yaml:1", "Did you mean 'generic.slurm'?"]),
        ("tasks:\n- command: x\n  gpu_per_rank: 1", ["run.yaml:3", "Did you mean 'gpus_per_rank'?"]),
        (
            "tasks:\n- command: x\n- {name: big, command: x, ranks: 9999}",
            ["run.yaml:3", "/big:", "`cpus: 9999`"],
        ),
        ("stages:\n- tasks: [{command: x}]\n- name: empty", ["run.yaml:3", "this stage has no tasks"]),
        ("tasks: [{name: x}]", ["no command"]),
        ("tasks: [{command: x, ranks: two}]", ["ranks", "whole number"]),
        ("tasks: [{command: x, gpus_per_rank: 1.5}]", ["gpus_per_rank", "round it"]),
        ("tasks: [{command: x, name: a/b}]", ["name", "'/'"]),
        ("tasks: [{command: [ls, -l]}]", ["`arguments`"]),
        (f"resource: {{resource: local.localhost, walltime: '1:30'}}\n{TRUE}", ["ambiguous", "(90)"]),
        (f"resource: {{resource: local.localhost, node: 1}}\n{TRUE}", ["Did you mean 'nodes'?"]),
        (f"resource: {{resource: local.localhost, launch_method: srun}}\n{TRUE}", ["srun", "slurm"]),
        (f'name: "a\\nb"\n{TRUE}', ["line break"]),
        (f"{TRUE}\nstages: []", ["cannot stand beside"]),
        ("", ["key: value"]),
    ],
)
def test_yaml(text, words):
    assert_refused(product.run(text, status=2), *words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SLURM % "queue: bacth" + TRUE, ["Did you mean 'batch'?", "invalid partition specified"]),
        (SLURM % "nodes: 9" + TRUE, ["9 nodes", "has 4"]),
        (
            SLURM % "batch_options: [--reservation=none-such]" + TRUE,
            ["Slurm refused", "reservation is invalid"],
        ),
        (SLURM % "mpi: pmx" + TRUE, ["Did you mean 'pmix'?"]),
        (SLURM % "smt: 4" + TRUE, ["2 hardware threads"]),
        (SLURM % "nodes: 1" + "tasks: [{command: x, gpus_per_rank: 5}]", ["needs 5 GPUs", "has 4"]),
        (
            SLURM % "nodes: 1" + "tasks: [{command: x, ranks: 9, gpus_per_rank: 1}]",
            ["need 3 nodes", "`nodes` to 3"],
        ),
        ("resource: generic.slurm\n" + TRUE, ["walltime"]),
    ],
)
def test_on_slurm(slurm, text, words):
    before = slurm.jobs("all")
    assert_refused(product.run(text, status=2), *words)
    assert set(slurm.jobs("all")) <= set(before)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Task(executble='x')", ["Did you mean 'executable'?"]),
        ("Task().pre_exce = ['x']", ["Did you mean 'pre_exec'?"]),
        ("manager.resource_desc = {'resource': 'local.localhots'}", ["Did you mean 'local.localhost'?"]),
        ("manager.workflow = [Pipeline('p', Stage('s'))]", ["p/s: this stage has no tasks"]),
        ("manager.run()", ["no workflow"]),
        (
            "manager.workflow = [Pipeline(stages=Stage(tasks=Task(command='x', ranks=9999)))]; manager.run()",
            ["9,999 CPUs"],
        ),
    ],
)
def test_a_script_gets_its_line_and_no_traceback(line, words):
    done = product.script(f"from ensemble import *\nmanager = AppManager()\n{line}\n", status=2)
    assert_refused(done, "script.py:3: ", *words)
    assert done.stderr.count("\n") == 1


def test_a_scripts_own_fault_keeps_its_traceback():
    assert "Traceback" in product.script("from ensemble import Task\n1 / 0\n", status=1).stderr


def test_missing_things_are_named():
    assert_refused(product.ensemble("run", "absent.yaml", status=2), "absent.yaml", "No such file")
    assert_refused(product.ensemble("inspect", "last", status=2), "no session")
    product.run("tasks: [{name: solver, command: 'true'}]")
    assert "Did you mean 'solver'?" in product.ensemble("inspect", "last", "sovler", status=2).stderr


def test_a_prefix_that_would_comment_out_the_command_is_refused():
    done = product.run({"tasks": [{"prefix": "env A=1  # for the solver", "command": "touch ran"}]}, status=2)
    assert "prefix: it ends in a comment" in done.stderr
    product.run({"tasks": [{"prefix": "env 'A=a # b' B=c#d", "command": "true"}]})
