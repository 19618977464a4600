"""Sweeps, variables, defaults and placeholders."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.model.task import FilePlace
from launch_methods.recipe import Part
from tests.support.cost import lines_run
from tests.support.yaml_reading import arguments, assert_refused, names, read, tasks, text


def swept(sweep, name):
    return f'tasks:\n- command: x\n  name: "{name}"\n  sweep: {sweep}\n'


@pytest.mark.parametrize(
    ("sweep", "name", "expected"),
    [
        ("{a: [1, 2], b: [x, y]}", "{{a}}{{ b }}", "1x 1y 2x 2y"),
        ("{zip: {a: [1, 2], b: [x, y]}}", "{{a}}{{b}}", "1x 2y"),
        ("{zip: {a: {from: 1, to: 2}, b: [x, y]}, c: [p, q]}", "{{a}}{{b}}{{c}}", "1xp 1xq 2yp 2yq"),
        ("{a: {from: 1, to: 3}}", "{{a}}", "1 2 3"),
        ("{a: {from: 008, to: 10}}", "{{a}}", "008 009 010"),
        ("{a: {from: 0.1, to: 0.3, step: 0.1}}", "{{a}}", "0.1 0.2 0.3"),
        ("{a: {from: 0.5, to: -0.3, step: -0.25}}", "{{a}}", "0.50 0.25 0.00 -0.25"),
        ("{a: {from: 0, to: 10, step: 4}}", "{{a}}", "0 4 8"),
        ("{file: [a.txt, b.txt], zip: [1]}", "{{file}}{{zip}}", "a.txt1 b.txt1"),
        ("{a: [007, 1.10, no, 1e-3, 1:30, null, ~, 0x1F]}", "{{a}}", "007 1.10 no 1e-3 1:30 null ~ 0x1F"),
        ("{a: ['{{b}}'], b: [1]}", "{{a}}", "{{b}}"),
        ("{a: [1]}", "{{{{a}}}}{{{a}}}{{.Id}}{x:{y:1}}", "{{a}}{1}{{.Id}}{x:{y:1}}"),
    ],
)
def test_the_copies_of_a_sweep(sweep, name, expected):
    assert names(swept(sweep, name)) == expected.split()


def test_a_tasks_sweep_may_depend_on_its_pipelines():
    pipelines = read("""
        variables: {first: 1, prefix: "run{{first}}"}
        pipelines:
          - name: "{{prefix}}-{{n}}"
            sweep: {n: [1, 3]}
            stages:
              - name: "up-to-{{n}}"
                tasks: [{name: "{{n}}.{{i}}", command: x, sweep: {i: {from: "{{first}}", to: "{{n}}"}}}]
          - tasks: [{name: last, command: x}]
    """).workflow.pipelines
    assert [(p.name, s.name, [t.name for t in s.tasks]) for p in pipelines for s in p.stages] == [
        ("run1-1", "up-to-1", ["1.1"]),
        ("run1-3", "up-to-3", ["3.1", "3.2", "3.3"]),
        ("", "", ["last"]),
    ]
    assert [t.uid for p in pipelines for t in p.stages[0].tasks] == [f"task.00000{i}" for i in range(5)]


def test_a_top_level_sweep_copies_the_one_pipeline():
    pipelines = read("sweep: {a: [1, 2]}\ntasks: [{command: x, name: '{{a}}'}]").workflow.pipelines
    assert [pipeline.stages[0].tasks[0].name for pipeline in pipelines] == ["1", "2"]


def test_placeholders_work_in_numbers_choices_groups_and_keys():
    first, second = tasks("""
        tasks:
          - sweep: {zip: {n: [1, 3], on: [false, true], scope: [rank, task]}}
            mpi: "{{on}}"
            exec_scope: "{{scope}}"
            timeout: "{{n}}m"
            environment: {"N{{n}}": "{{n}}"}
            rank_groups: [{ranks: "{{n}}", command: "x '{{n}} {{scope}}'"}]
    """)
    for task, (n, mpi, scope) in ((first, (1, False, "rank")), (second, (3, True, "task"))):
        assert (task.shape.ranks, task.shape.mpi, task.recipe.exec_scope, task.timeout) == (
            n,
            mpi,
            scope,
            60 * n,
        )
        assert task.recipe.environment == ((f"N{n}", (Part(str(n), literal=True),)),)
        assert task.recipe.programs[0].executable == f"x '{n} {scope}'"


def test_each_copy_equals_the_task_written_out():
    """Copies skip validation where they can, and must not pick up anything of the one before."""

    def task(n, word):
        fields = {"name": f"{word}{n}", "command": f"x {word}", "pre_exec": [f"y {n}", {"0": f"z {word}"}]}
        return fields | {"cpu_reqs": {"cpu_processes": n}, "stdout": f"{word}.out", "post_exec": f"w {word}"}

    copies = tasks({"tasks": [task("{{n}}", "{{w}}") | {"sweep": {"w": ["x", "y", "x"], "n": [1, 2]}}]})
    copies = [replace(each, values=()) for each in copies]
    assert copies == tasks({"tasks": [task(n, word) for word in "xyx" for n in (1, 2)]})


@pytest.mark.parametrize(
    "key", ["ranks", "retries", "priority", "timeout", "mem_per_process", "gpus_per_rank"]
)
def test_a_number_takes_placeholders_and_defaults(key):
    filled = tasks({"defaults": {key: "{{n}}"}, "tasks": [{"command": "x", "sweep": {"n": [4, 5]}}]})
    written = tasks({"tasks": [{"command": "x", key: 4}, {"command": "x", key: 5}]})
    first, second = ((task.shape, task.retries, task.timeout) for task in filled)
    assert first != second
    assert [first, second] == [(task.shape, task.retries, task.timeout) for task in written]


def test_the_nearest_default_wins_and_mappings_merge():
    first, second = tasks("""
        defaults: {executable: top, ranks: 2, environment: {A: top, B: top}, pre_exec: [load]}
        pipelines:
          - defaults: {ranks: 3, environment: {B: pipeline}}
            stages:
              - defaults: {command: stage, arguments: ["{{x}}"]}
                tasks: [{sweep: {x: [1]}, environment: {C: task}, pre_exec: []}]
              - tasks: [{ranks: 4}]
    """)
    assert (first.recipe.programs[0].executable, arguments(first), first.shape.ranks) == ("stage", ["1"], 3)
    assert dict(first.recipe.environment) == {"A": "top", "B": "pipeline", "C": "task"}
    assert (second.recipe.programs[0].executable, second.shape.ranks) == ("top", 4)
    assert (first.recipe.pre_exec, second.recipe.pre_exec) == ((), ("load",))


def test_variables_reach_the_top_level():
    ensemble = read("""
        variables: {case: a > b, nodes: 2, unset: null}
        name: study-{{nodes}}
        resource: {resource: generic.slurm, nodes: "{{nodes}}", walltime: 01:30:00, setup: "module load {{case}}"}
        shared_data: "{{case}}"
        tasks: [{command: x, environment: {A: "{{unset}}", B: ~, C: 007}}]
    """)
    resource, [task] = ensemble.resource, ensemble.workflow.pipelines[0].stages[0].tasks
    assert (ensemble.name, resource.nodes, resource.walltime) == ("study-2", 2, 90)
    assert resource.setup == [r"module load $'a \x3e b'"]
    assert ensemble.workflow.shared_data[0].parts == (Part("a > b", literal=True),)
    assert [text(value) for _, value in task.recipe.environment] == ["null", "~", "007"]


def test_a_value_is_no_staging_syntax():
    sweep = {"f": ["plain", "$SHARED/a > b "]}
    entries = ["{{f}} > in", {"source": "{{f}}", "target": "in"}]
    task = tasks({"tasks": [{"command": "x", "sweep": sweep, "upload_input_data": entries}]})[1]
    assert [transfer.source for transfer in task.inputs] == [FilePlace("origin", "$SHARED/a > b ")] * 2


def test_later_errors_find_the_line_of_a_copy():
    workflow = read("tasks:\n- {command: x, sweep: {a: [1, 2]}}\n- command: y").workflow
    assert [workflow.place(f"task.00000{i}") for i in range(3)] == ["run.yaml:2: "] * 2 + ["run.yaml:3: "]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            swept("{temperature: [1]}", "{{temprature}}"),
            [":3:", "{{temprature}}", "Did you mean 'temperature'?"],
        ),
        ("tasks: [{command: 'x {{a}}'}]", [":1:", "`sweep` or `variables`"]),
        (swept("{a: [1]}", "{{a + 1}}"), [":3:", "{{{{text}}}}"]),
        (swept("{a: [1]}", "{{a} x"), [":3:", "not closed"]),
        (swept("{a: [x, a/b]}", "{{a}}"), [":3:", "'/'", "the copy with a='a/b'"]),
        (swept("{zip: {a: [1, 2], b: [1]}}", ""), [":4:", "sweep.zip.b", "equally long"]),
        (swept("{a: []}", ""), [":4:", "list of values"]),
        (swept("{a: 1..10}", ""), ["{from: 1, to: 10"]),
        (swept("{a: {range: [1, 10]}}", ""), ["sweep.a.range", "{from: 1, to: 10"]),
        (swept("{product: {a: [1]}}", ""), ["side by side"]),
        (swept("{a: {from: 1}}", ""), ["sweep.a.to", "needs this key"]),
        (swept("{a: {from: 3, to: 1}}", ""), ["negative"]),
        (swept("{a: {from: 1, to: 3, step: 0}}", ""), ["`step`"]),
        (swept("{a: {from: 1, to: 1e3}}", ""), ["expected a number"]),
        (swept("{a: [[1, 2]]}", ""), ["sweep.a[0]", "one value"]),
        (swept('{a: ["\\0"]}', ""), ["NUL"]),
        (swept("{a b: [1]}", ""), ["cannot name a placeholder"]),
        (swept("[1, 2]", ""), ["names with their values"]),
        ("variables: {a: 1}\n" + swept("{a: [2]}", ""), [":5:", "has a value already"]),
        ("variables: {a: [1, 2]}\ntasks: [{command: x}]", [":1:", "`sweep`"]),
        ("variables: {a: '{{b}}', b: 1}\ntasks: [{command: x}]", ["variables.a", "{{b}}"]),
        ("tasks:\n- command: x\n  ranks: {{n}}", [":3:", "quotes"]),
        ("tasks:\n- command: {{program}} -v", [":2:", '"{{name}}"']),
        ("tasks:\n- command: x\n  swep: {a: [1]}", [":3:", "Did you mean 'sweep'?"]),
        ("tasks:\n- command: x {{a}}\n  swep: {a: [1]}", [":3:", "Did you mean 'sweep'?"]),
        (
            "tasks:\n- command: x\n  sweep: {n: [1, two]}\n  ranks: '{{n}}'",
            [":4:", "whole number", "n='two'"],
        ),
        ("stages:\n- sweep: {a: [1]}\n  tasks: [{command: x}]", [":2:", "on its task"]),
        ("sweep: {a: [1]}\npipelines: [{tasks: [{command: x}]}]", [":1:", "one of them"]),
        (
            "defaults:\n  rank: 2\ntasks: [{command: x}]",
            [":2: defaults.rank", "'ranks'?", "task at run.yaml:3"],
        ),
        (
            "defaults:\n  environment: {A: '{{a}}'}\ntasks: [{command: x, environment: {B: 1}}]",
            [":2:", "{{a}}"],
        ),
        ("defaults: {sweep: {a: [1]}}\ntasks: [{command: x}]", ["no default"]),
        ("tasks: [{command: x}]\nshared_data:\n- a\n- b > c > d", [":4:", "`source > target`"]),
        ("tasks: [{command: x}]\noutputs:\n- $HOME/a", [":3:", "expands no variables"]),
        ("tasks:\n- command: x\n  copy_input_data:\n  - a\n  - b >", [":5:", "`source > target`"]),
        ("tasks: [{command: x}]\noutputs: '{{sandbox:*/*}}/STDOUT'", [":2:", "`download_output_data`"]),
        ("tasks: [{command: x}]\nshared_data: '{{sandbox:*/*}}/f'", [":2:", "before any task"]),
        ("name: '{{a}}'\nvariabels: {a: 1}\ntasks: [{command: x}]", [":2:", "Did you mean 'variables'?"]),
        (
            "tasks:\n- &a\n  command: x\n  ranks: '{{n}}'\n  sweep: {n: [1]}\n- {<<: *a, sweep: {m: [1]}}",
            [":4:"],
        ),
        ("tasks:\n- command: x\n  command: y", [":3:", "twice, first in line 2"]),
        ("tasks:\n- command: ! grep a b", [":2:", "drops a `!`"]),
        ("resource: {resource: generic.slurm, walltime: 1:30}\ntasks: [{command: x}]", ["ambiguous"]),
    ],
)
def test_bad_input_has_place_cause_and_remedy(source, words):
    assert_refused(source, *words)


def _laughs(width, levels, leaf="x"):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join([f"a0: &a0 {leaf}", *lines])


_MILLION = "{from: 1, to: 1000000}"
LIMITS = {
    "product": (swept(f"{{a: {_MILLION}, b: {_MILLION}}}", ""), "1,000,000,000,000 tasks"),
    "range": (swept("{a: {from: 1, to: %s}}" % ("9" * 30), ""), "limit is 10,000,000"),
    "nested": (f"sweep: {{a: {_MILLION}}}\n" + swept("{b: {from: 1, to: 11}}", ""), "11,000,000 tasks"),
    "uneven": (
        "sweep: {n: [6000000, 6000000]}\n" + swept("{b: {from: 1, to: '{{n}}'}}", ""),
        "12,000,000 tasks",
    ),
    "aliases": (_laughs(10, 12), "aliases expand"),
    "aliased text": (_laughs(10, 7, "x" * 10000), "aliases expand"),
    "nesting": ("tasks: " + "[" * 100000, "nested more than 50"),
    "nested aliases": (_laughs(1, 3000), "nested more than 50"),
    "own anchor": ("tasks: &a [*a]", "its own anchor"),
    "variables": (
        "variables:\n  v0: xx\n" + "".join(f"  v{n + 1}: '{('{{v%d}}' % n) * 2}'\n" for n in range(60)),  # noqa: UP031
        "characters",
    ),
}


@pytest.mark.parametrize("case", LIMITS)
def test_limits_are_met_before_the_tasks_are_built(case):
    assert_refused(*LIMITS[case])  # For the first time, which also loads modules.
    assert lines_run(lambda: assert_refused(*LIMITS[case])) < 1_000_000


def test_a_slip_in_the_last_stage_does_not_wait_for_the_first():
    def refuse(size):
        first = {"command": "x", "sweep": {"n": {"from": 1, "to": size}}}
        assert_refused({"stages": [{"tasks": [first]}, {"tasks": [{"command": "x", "rank": 2}]}]}, "'ranks'?")

    refuse(2)
    assert lines_run(lambda: refuse(10_000)) < 2 * lines_run(lambda: refuse(2))


def test_a_huge_file_is_not_read():
    with Path("cases.csv").open("wb") as stream:
        stream.truncate(2**28 + 1)
    assert_refused(swept("{file: cases.csv}", ""), "cases.csv", "256 MiB")


def test_copies_that_differ_only_in_text_cost_less_than_those_that_differ_in_shape():
    def sweep(ranks):
        fields = {"name": "{{i}}", "command": "x {{i}}", "arguments": ["{{i}}"], "ranks": ranks}
        return tasks({"tasks": [fields | {"sweep": {"i": {"from": 1, "to": 100}, "n": [1, 2]}}]})

    made = sweep("{{n}}")
    assert (len(made), arguments(made[-1]), made[-1].shape.ranks) == (200, ["100"], 2)
    assert lines_run(lambda: sweep("{{n}}")) < 0.75 * lines_run(lambda: sweep("{{n}}{{i}}"))
