"""`{{sandbox:...}}`: one task's directory, or with a star those of many."""

import subprocess

import pytest

from ensemble.model.task import FilePlace
from tests.support.yaml_reading import arguments, assert_refused, read, tasks, text


def study(**gather):
    simulate = {"name": "T={{T}}-{{seed}}", "command": "x", "sweep": {"T": [1, 2], "seed": ["a", "b"]}}
    stages = [
        {"name": "prepare", "tasks": [{"name": "mesh", "command": "x", "sandbox": "my mesh,$1"}]},
        {"name": "simulate", "tasks": [simulate]},
        {"name": "analyse", "tasks": [{"name": "peer", "command": "x"}, {"command": "x"} | gather]},
        {"name": "archive", "tasks": [{"name": "tar", "command": "x"}]},
    ]
    return {"stages": stages}


def gatherers(**fields):
    return tasks(study(**fields))[6:-1]


def test_a_reference_is_a_path_in_arguments_environment_and_staging():
    mesh = "{{sandbox:prepare/mesh}}"
    [task] = gatherers(arguments=f"--in={mesh}/f", environment={"A": mesh}, link_input_data=f"{mesh}/f")
    assert arguments(task) == ["--in=$ENSEMBLE_SHARED/my mesh,$1/f"]
    assert text(task.recipe.environment[0][1]) == "$ENSEMBLE_SHARED/my mesh,$1"
    assert (task.inputs[0].source, task.inputs[0].target) == (
        FilePlace("shared", "my mesh,$1/f"),
        FilePlace("task", "f"),
    )


@pytest.mark.parametrize(
    ("source", "printed"),
    [
        ("""printf '[%s]' @/f "@/f" '@/f' $'@/f'""", "[/a b/my mesh,$1/f]" * 4),
        ("cat <<EOF\n@\nEOF", "/a b/my mesh,$1\n"),
        ("printf '[%s]' -i{{sandbox:simulate/T=1-*}}/f", "[-i/a b/task.000001/f][-i/a b/task.000002/f]"),
        ("printf '[%s]' {{sandbox:prepare/*}}", "[/a b/my mesh,$1]"),
        ("printf '[%s]' {{sandbox:*/*h}} {{sandbox:*/*2-b}}", "[/a b/my mesh,$1][/a b/task.000004]"),
    ],
)
def test_a_reference_in_shell_text(source, printed):
    [task] = gatherers(command=source.replace("@", "{{sandbox:prepare/mesh}}"))
    argv = ["env", "ENSEMBLE_SHARED=/a b", "bash", "-c", task.recipe.programs[0].executable]
    assert subprocess.run(argv, capture_output=True, text=True, check=True).stdout == printed


def test_a_star_repeats_the_entry_with_each_tasks_values():
    [task] = gatherers(
        arguments=["first", "{{T}}{{seed}}={{sandbox:simulate/*}}", "last"],
        copy_input_data=["{{sandbox:simulate/*}}/e > e-{{T}}{{seed}}", "{{sandbox:simulate/*-a}} > runs/"],
    )
    cases = {"1a": "task.000001", "1b": "task.000002", "2a": "task.000003", "2b": "task.000004"}
    assert arguments(task) == ["first", *(f"{k}=$ENSEMBLE_SHARED/{uid}" for k, uid in cases.items()), "last"]
    assert [(each.source.path, each.target.path) for each in task.inputs] == [
        *((f"{uid}/e", f"e-{case}") for case, uid in cases.items()),
        ("task.000001", "runs/"),
        ("task.000003", "runs/"),
    ]


def test_a_swept_task_finds_its_own_partners():
    made = gatherers(
        sweep={"T": [2, 1]}, arguments=["{{sandbox:simulate/T={{T}}-b}}", "{{sandbox:simulate/T={{T}}-*}}"]
    )
    assert [[word[-1] for word in arguments(task)] for task in made] == [["4", "3", "4"], ["2", "1", "2"]]


def test_each_copy_of_a_pipeline_has_its_own_tasks_and_may_name_anothers():
    ensemble = read("""
        outputs: "{{sandbox:p*/make/it}}/f > f{{n}}"
        pipelines:
          - name: p{{n}}
            sweep: {n: [1, 2]}
            stages:
              - {name: make, tasks: [{name: it, command: x}]}
              - tasks: [{command: x, arguments: ["{{sandbox:make/it}}", "{{sandbox:other/s/t}}"]}]
          - {name: other, stages: [{name: s, tasks: [{name: t, command: x, sandbox: /elsewhere}]}]}
    """)
    assert [arguments(pipeline.stages[1].tasks[0]) for pipeline in ensemble.workflow.pipelines[:2]] == [
        ["$ENSEMBLE_SHARED/task.000000", "/elsewhere"],
        ["$ENSEMBLE_SHARED/task.000002", "/elsewhere"],
    ]
    assert ensemble.workflow.outputs == [
        "$ENSEMBLE_SHARED/task.000000/f > f1",
        "$ENSEMBLE_SHARED/task.000002/f > f2",
    ]


def test_a_neighbour_can_be_pointed_at():
    assert arguments(gatherers(arguments="{{sandbox:analyse/peer}}")[0]) == ["$ENSEMBLE_SHARED/task.000005"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"arguments": "{{sandbox:prepare/mseh}}"}, ["no task 'mseh'", "Did you mean 'mesh'?"]),
        ({"command": "x {{sandbox:prepar/mesh}}"}, ["no stage 'prepar'", "Did you mean 'prepare'?"]),
        ({"arguments": "{{sandbox:p/prepare/mesh}}"}, ["no pipeline 'p'"]),
        ({"arguments": "{{sandbox:mesh}}"}, ["Did you mean 'prepare/mesh'?"]),
        ({"arguments": "{{sandbox:a/b/c/d}}"}, ["stage/task"]),
        ({"arguments": "{{sandbx:prepare/mesh}}"}, ["{{sandbox:stage/task}}"]),
        ({"arguments": "{{sandbox:archive/tar}}"}, ["later stage"]),
        ({"copy_input_data": "{{sandbox:analyse/peer}}/f"}, ["own stage"]),
        ({"arguments": "{{sandbox:simulate/T={{T}}-a}}"}, ["{{T}} has no value"]),
        ({"arguments": "{{sandbox:simulate/{{x}}}}", "sweep": {"x": ["*"]}}, ["no task '*'"]),
        ({"copy_input_data": "{{sandbox:simulate/*}}/e"}, ["all be called 'e'", "{{seed}}"]),
        ({"copy_input_data": "{{sandbox:simulate/*}}/e > e{{T}}"}, ["all be called 'e1'"]),
        ({"copy_input_data": "{{sandbox:simulate/*}}/e > all/"}, ["all be called 'all/e'"]),
        ({"environment": {"A": "{{sandbox:simulate/*}}"}}, ["one value"]),
        ({"command": 'cat "{{sandbox:simulate/*}}/e"'}, ["quotes"]),
        ({"command": "cat <<'E'\n{{sandbox:prepare/mesh}}\nE"}, ["`environment`"]),
        ({"stdout": "{{sandbox:prepare/mesh}}/out"}, ["works only in"]),
    ],
)
def test_a_reference_that_cannot_hold(fields, words):
    assert_refused(study(**fields), "run.yaml:", "stages[2].tasks[1]", *words)


@pytest.mark.parametrize(
    ("written", "sandbox", "path"),
    [
        ("$SHARED/e", "e", "$ENSEMBLE_SHARED/e"),
        ("${ENSEMBLE_SHARED}", ".", "$ENSEMBLE_SHARED/."),
        ("~/d", "/home/me/d", "/home/me/d"),
        ("./$x", "./$x", "$ENSEMBLE_SHARED/./$x"),
    ],
)
def test_a_sandbox_is_expanded_for_its_task_and_for_those_that_name_it(monkeypatch, written, sandbox, path):
    monkeypatch.setenv("HOME", "/home/me")
    first = {"name": "s", "tasks": [{"name": "t", "command": "x", "sandbox": written}]}
    owner, other = tasks({"stages": [first, {"tasks": [{"command": "x", "arguments": "{{sandbox:s/t}}"}]}]})
    assert (owner.sandbox, arguments(other)) == (sandbox, [path])


def test_output_files_are_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    fields = {"command": "x", "stdout": "$SHARED/logs/out", "stderr": "~/err"}
    found = tasks({"tasks": [fields, fields | {"sandbox": "a/b"}, fields | {"sandbox": False}]})
    assert [task.stdout for task in found] == ["../logs/out", "../../logs/out", "./logs/out"]
    assert found[0].stderr == "/home/me/err"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"sandbox": "$SCRATCH/d"}, ["sandbox", "$SCRATCH is not expanded"]),
        ({"stderr": "${TMPDIR}/e"}, ["stderr", "${TMPDIR} is not expanded"]),
        ({"sandbox": "/d", "stdout": "$SHARED/o"}, ["stdout", "outside"]),
    ],
)
def test_a_path_that_cannot_be_expanded_is_refused(fields, words):
    assert_refused({"tasks": [{"command": "x"} | fields]}, "run.yaml:", *words)


def test_an_ambiguous_reference_is_refused():
    source = """\
        stages:
          - {name: a, tasks: [{name: md, command: x, sweep: {n: [1, 2]}}]}
          - tasks: [{command: "cat {{sandbox:a/md}}/f"}]
    """
    assert_refused(source, "run.yaml:3:", "2 tasks go by that name", "`*`")


def test_all_to_all_is_refused_before_it_is_built():
    many = {"command": "x", "sweep": {"n": {"from": 1, "to": 5000}}}
    stages = [{"name": "a", "tasks": [many]}, {"tasks": [many | {"arguments": "{{sandbox:a/*}}"}]}]
    assert_refused({"stages": stages}, "25,000,000", "limit")
