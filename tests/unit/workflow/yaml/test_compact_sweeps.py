"""A sweep is compiled and checked as a model with columns, and all has to come out as for its copies one by one."""

import os
import random
import re
from pathlib import Path

import msgspec
import pytest

from ensemble.client.job import target
from ensemble.client.plan import planner
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.model.task import PipelineSpec, Sweep, SweptTasks
from ensemble.views import plan as plan_view
from ensemble.workflow.sweeps import folding
from ensemble.workflow.yaml import build
from ensemble.workflow.yaml.build import Builder
from tests.support import product

CASES = int(os.environ.get("SWEEP_CASES", "120"))

PLAIN = ["x", "y", "w2", "w3", "1", "11", "007", "08", "1e+5", "a b", "é", "deck", "prog", "prog1"]
NASTY = [
    "", " ", ".", "..", "-n", "a/b", "/abs", "~", "~/x", "root", "$HOME", "$SHARED/x", "it's", '"q"', "a;b", "*",
    "a > b", "tru", "false", "EOF", "x\nEOF", "\\", "#", "{a,b}", "if", "srun", "wait", "RANK", "STDOUT", "日本",
]  # fmt: skip
RANGES = [
    {"from": "1", "to": "3"},
    {"from": "-1", "to": "1"},
    {"from": "11", "to": "1", "step": "-10"},
    {"from": "06", "to": "10", "step": "2"},
    {"from": "0.5", "to": "-0.5", "step": "-0.5"},
]
# Each @ becomes a placeholder.
PATHS = [
    "@", "out-@", "@/@", "d/@.txt", "@@", "$SHARED/@", "$SHARED/r-@-@", "{{here}}/@", "{{here}}/in/@", "~@", "../@",
    "@/..", "@e", "/none/@", "fixed", "{{here}}/deck",
]  # fmt: skip
# These are read, so no value may lead out of the test's directory.
READ = ["in/@", "{{here}}/in/@", "res/@", "prog@", "in/x@/y"]
SHELL = [
    "echo @", "echo '@' \"@\" > out-@", "./prog @", "./prog@", "@ go", "sim @ 2>&1", "A=@ ./prog", "sleep @ &",
    "go & @", "echo $((@ + 1))", "n=@; echo $((n))", "cat <<EOF\n@\nEOF", "cat <<'EOF'\nx=@\nEOF", "bash -c 'go @'",
    "{{here}}/prog < {{here}}/in/@ > {{here}}/@", "go {{here}}/@ {{here}}/deck", "a_mpi @; @_mpi", "mpirun go @",
    "go {1..@}", "go {{sandbox:other}} @", "go {{sandbox:s-1*}}", "go $RP_@", "{{here}}/@ 1",
    "go @ # note", "go {{sandbox:first/prep}}/@", "go {{sandbox:first/p-*}}", "go > $SHARED/@",
]  # fmt: skip
STAGED = [
    "@", "deck > @", "in/@", "{{here}}/in/@ > x", "$SHARED/@", "out > $SHARED/@", "out > $SHARED/@-@/", "STDOUT > @",
    "out > res/@", "out > $SHARED/all", "{{sandbox:first/prep}}/@", "$Pipeline_p_Stage_first_Task_prep/@",
    "{{sandbox:first/p-*}}/o > @-{{k}}", "{{sandbox:first/p-@}}/o", "prog@ > prog",
]  # fmt: skip
FIELDS = {
    "name": ["s-@", "s-@-@", "@", "s"],
    "arguments": [["@", "--x=@"], ["{{here}}/in/@"], ["-c", "@"]],
    "environment": [{"V": "@"}, {"V@": "1"}],
    "pre_exec": SHELL,
    "prefix": ["env A=@", "@"],
    "sandbox": PATHS,
    "workdir": PATHS,
    "stdout": PATHS,
    "creates": PATHS,
    "depends_on_files": READ,
    "results": ["@.json", {"e": {"file": "@", "match": "(.)"}}, {"e": "@=(.*)"}],
    "upload_input_data": [*READ, "deck > @", "in/@ > prog", "prog > prog@"],
    "link_input_data": STAGED,
    "copy_output_data": STAGED,
    "download_output_data": STAGED,
    "templates": ["deck", "deck > @", "in/@"],
    "metadata": [{"m": "@"}],
    "ranks": ["2", "2", "@"],
    "duration": ["20", "@"],
    "max_running": ["1"],
    "after": ["first/prep", "first/*", "first/p-@", "s-*", "other", "last/*"],
    "tag": ["prep"],
    "rank_groups": [[{"command": "go > 1"}, {"command": "go > @", "arguments": ["@"]}], [{"ranks": "@"}]],
    "cpu_reqs": [{"cpu_processes": "2"}],
}
GATHERS = [
    {},
    {"after": "main/*", "after_at_least": "50%", "duration": "20"},
    {"after": "main/s-*", "duration": "50"},
    {"sweep": {"n": RANGES[0]}, "copy_output_data": "o > $SHARED/{{n}}", "after": "main/s-{{n}}*"},
    {"sweep": {"n": RANGES[0]}, "command": "go {{here}}/res/{{n}}", "after": "main/*"},
    {"after": "main/s-1*"},
    {"after": "main/task.000004"},
    {"arguments": ["{{sandbox:main/*}}/out"]},
    {"upload_input_data": "res/1"},
    {"copy_output_data": "o > $SHARED/1", "depends_on_files": "{{here}}/res"},
]


def generated(dice):
    pool = PLAIN + NASTY if dice.random() < 0.5 else PLAIN
    Path("cases.csv").write_text(
        "a,note\n"
        + "".join('"{}",n {}\n'.format(v.replace('"', '""'), v.isalpha()) for v in dice.sample(pool, 3))
    )

    def axis():
        return dice.choice([dice.choice(RANGES), dice.choices(pool, k=dice.randint(1, 3))])

    sweep = dice.choice([{"a": axis()}, {"a": axis()}, {"file": "cases.csv"}, {"a": {"glob": "in/*"}}])
    names = ["a", "a", "a.stem"]
    if dice.random() < 0.6:
        sweep = dice.choice([sweep | {"b": axis()}, {"b": axis()} | sweep])
        names += ["b", "b"]

    def filled(data):
        if isinstance(data, dict):
            return {filled(key): filled(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(filled, data))
        return re.sub("@", lambda _: "{{" + dice.choice(names) + "}}", data)

    entry = {key: dice.choice(FIELDS[key]) for key in dice.sample(sorted(FIELDS), dice.randint(0, 3))}
    first = [
        {"name": "prep", "command": "true"},
        {"name": "p-{{k}}", "sweep": {"k": ["1", "x"]}, "command": "true"},
    ]
    main = [
        {"sweep": sweep, **filled({"command": dice.choice(SHELL), **entry})},
        {"name": "other", "command": "go"},
    ]
    last = [{"command": "true", **dice.choice(GATHERS)}]
    stages = [{"name": n, "tasks": tasks} for n, tasks in (("first", first), ("main", main), ("last", last))]
    resource = {"resource": "local.localhost", "cpus": "2", "walltime": "1"}
    pipeline = {"name": "p", "stages": stages} | ({"sweep": {"o": ["1", "2"]}} if dice.random() < 0.1 else {})
    return {
        "resource": resource,
        "shared_data": dice.choice([[], ["in/x", "prog1"]]),
        "pipelines": [pipeline],
    }


def checked(file):
    """Returns the workflow as a journal gives it back, with all else that the client has to say of it."""
    request = request_from_yaml(file)
    warnings, workflow = target.resolve(request).warnings, request.workflow
    stored = msgspec.json.decode(msgspec.json.encode(workflow.pipelines), type=list[PipelineSpec])
    return (
        [stage for each in stored for stage in each.stages],
        workflow.groups,
        workflow.entry_graph,
        warnings,
    )


def outcome(file):
    try:
        stages, *others = checked(file)
    except Refused as error:
        return str(error)
    return [task for stage in stages for task in stage.tasks], *others


@pytest.fixture
def inputs():
    Path("in").mkdir()
    Path("res").mkdir()
    for number, name in enumerate(["in/1", "in/x", "in/a b.dat", "prog", "prog1", "res/1", "deck"]):
        Path(name).write_text("{{a}} {{here}}/in/{{a}}" if name == "deck" else name)
        os.utime(name, ns=(number + 1, number + 1))


@pytest.mark.usefixtures("inputs")
def test_a_sweep_gives_what_its_copies_give_one_by_one(monkeypatch):
    accepted = 0
    for module in (folding, build):
        monkeypatch.setattr(module, "FEWEST_OF_MANY", 2)
    for seed in range(CASES):
        file = Path(product.write(generated(random.Random(seed))))
        compact = outcome(file)
        with monkeypatch.context() as patch:
            patch.setattr(Builder, "_is_compact", lambda *_: False)
            assert compact == outcome(file), f"seed {seed}:\n{file.read_text()}"
        accepted += not isinstance(compact, str)
    assert CASES / 3 < accepted < CASES


ORDINARY = {
    "name": "run-{{mode}}-{{seed}}",
    "command": "./prog --seed {{seed}} '{{note}}' < {{here}}/deck > {{here}}/out/{{mode}}-{{seed}}.log 2>&1 && echo ok",
    "arguments": ["{{note}}", "--log={{here}}/logs/{{seed}}"],
    "environment": {"SEED": "{{seed}}"},
    "pre_exec": "cat > input <<EOF\nseed = {{seed}}\nEOF",
    "sandbox": "runs/{{mode}}/{{seed}}",
    "workdir": "{{here}}/work/{{seed}}",
    "creates": "out-{{seed}}.dat",
    "results": {"energy": {"file": "{{seed}}.log", "match": "E=(.*)"}},
    "upload_input_data": "deck > deck-{{seed}}",
    "link_input_data": "{{sandbox:first/prep}}/{{mode}}.top",
    "download_output_data": "out > res/{{mode}}_{{seed}}.dat",
    "after": "first/prep",
    "duration": "1",
}


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize(
    "modes", [{"file": "cases.csv"}, {"zip": {"mode": ["x", "y"], "note": ["it's", "a/b"]}}]
)
def test_ten_million_ordinary_copies_are_checked_without_being_made(modes, monkeypatch):
    Path("cases.csv").write_text("mode,note,other\nx,it's,1\ny,a/b,2\n")
    made = []
    copier = Sweep._copier.func

    def counting(sweep):
        made.append(sweep)
        assert len(made) < 100
        return copier(sweep)

    entry = ORDINARY | {"sweep": modes | {"seed": {"from": "1", "to": "4999999"}}}
    stages = [{"name": "first", "tasks": [{"name": "prep", "command": "true"}]}, {"tasks": [entry]}]
    file = Path(
        product.write({"resource": {"resource": "local.localhost", "walltime": "9"}, "stages": stages})
    )
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "copy", lambda sweep, position: counting(sweep)(position))
        patch.setattr(Sweep, "copies", None)
        (_, stage), *_ = checked(file)
    assert len(msgspec.json.encode(stage)) < 3000
    assert (len(stage.tasks), stage.tasks[-1].uid, stage.tasks[-1].name) == (
        9_999_998,
        "task.9999998",
        "run-y-4999999",
    )


@pytest.mark.usefixtures("inputs")
def test_the_files_of_a_glob_are_columns_of_a_sweep_that_a_later_task_gathers():
    entry = {
        "sweep": {"f": {"glob": "in/*"}, "seed": ["1", "2"]},
        "name": "{{f.stem}}-{{seed}}",
        "command": "go {{f}}",
    }
    gather = {"command": "cat {{sandbox:main/*}}/out", "after": "main/*"}
    (stage, _), groups, *_ = checked(
        Path(product.write({"stages": [{"name": "main", "tasks": [entry]}, {"tasks": [gather]}]}))
    )
    assert isinstance(stage.tasks, SweptTasks)
    assert [sweep.size for sweep in stage.tasks.sweeps] == [6]
    assert [(file.path, file.modified_ns) for task in stage.tasks for file in task.files][::2] == [
        ("in/1", 1),
        ("in/a b.dat", 3),
        ("in/x", 2),
    ]
    assert list(groups.values()) == [tuple(task.uid for task in stage.tasks)]


def test_a_plan_keeps_only_the_copies_that_it_shows():
    entry = {"name": "t{{n}}", "sweep": {"n": {"from": "1", "to": "501"}}, "command": "go {{n}}"}
    file = product.write({"resource": {"resource": "local.localhost", "cpus": "1"}, "tasks": [entry]})
    plan = planner.make(request_from_yaml(Path(file)))
    assert "501, in 501 waves" in plan_view.overview(plan, everything=False, colour=False)
    assert [task.spec.name for task in plan.state.tasks.loaded()] == ["t1"]
    assert [(each.task.spec.name, each.wave) for each in plan_view.select(plan, "t500")] == [("t500", 500)]


def test_a_gather_is_refused_for_a_clash_among_its_last_files():
    entry = {"name": "t{{n}}", "sweep": {"zip": {"n": list("123"), "m": list("abb")}}, "command": "go"}
    gather = {"command": "go", "link_input_data": "{{sandbox:main/*}}/out > {{m}}"}
    file = product.write({"stages": [{"name": "main", "tasks": [entry]}, {"tasks": [gather]}]})
    assert "the files of several tasks would all be called 'b'" in outcome(Path(file))
