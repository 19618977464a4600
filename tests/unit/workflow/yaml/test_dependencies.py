"""From `after` and references in a file to the groups that tasks wait for."""

import random
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.model.graph import members_of
from tests.support import product


def request(document):
    return request_from_yaml(Path(product.write(document)))


def specs(workflow):
    return [task for pipeline in workflow.pipelines for stage in pipeline.stages for task in stage.tasks]


def graph(document):
    """The names of the tasks that each comes after, for those that do."""
    workflow = request(document).workflow
    names = {task.uid: task.name for task in specs(workflow)}
    return {
        task.name: {names[uid] for each in task.after for uid in members_of(each.group, workflow.groups)}
        for task in specs(workflow)
        if task.after
    }


def refusal(document):
    with pytest.raises(Refused) as caught:
        request(document)
    return str(caught.value)


def task(name, **fields):
    return {"name": name, "command": "x", **fields}


def study(**fields):
    """`it` is in the second stage of the second of two pipelines."""
    runs = task("md-{{n}}", sweep={"n": [1, 2]})
    stages = [
        {"name": "first", "tasks": [task("early")]},
        {"name": "second", "tasks": [task("it", **fields), task("a1"), task("a*", sandbox=False)]},
    ]
    return {
        "variables": {"star": "*", "one": 1},
        "pipelines": [
            {"name": "other", "stages": [{"name": "s", "tasks": [runs]}]},
            {"name": "own", "stages": stages},
        ],
    }


@pytest.mark.parametrize(
    ("fields", "awaited"),
    [
        ({"after": "a{{one}}"}, "a1"),
        ({"after": "*"}, "a1 a*"),
        ({"after": "a{{star}}"}, "a*"),
        ({"after": ["first/early", "o*r/s/*-2"]}, "early md-2"),
        ({"after": "*/*/*"}, "md-1 md-2 early a1 a*"),
        ({"command": "cat {{sandbox:a1}}/x"}, "a1"),
        ({"environment": {"X": "{{sandbox:a{{star}}}}"}}, "a*"),
        ({"arguments": "{{sandbox:*}}"}, "a1 a*"),
        ({"link_input_data": "{{sandbox:a1}}/STDOUT"}, "a1"),
        ({"link_input_data": "{{sandbox:other/s/md-1}}/x"}, "md-1"),
        ({"link_input_data": "{{sandbox:other/s/*}}/STDOUT > {{n}}"}, "md-1 md-2"),
        ({"copy_input_data": "$Pipeline_other_Stage_s_Task_md-2/x"}, "md-2"),
        ({"command": "cat {{sandbox:other/s/*}}/x"}, "md-1 md-2"),
        ({"command": "tail -f {{sandbox:second/a1}}/log"}, ""),
        ({"command": "cat {{sandbox:first/*}}/x", "link_input_data": "{{sandbox:own/first/early}}/x"}, ""),
        ({"link_input_data": "$Pipeline_own_Stage_second_Task_a1/x"}, ""),
        ({"copy_output_data": ["x > {{sandbox:a1}}/x", "x > {{sandbox:other/s/*}}/x"]}, ""),
        ({"copy_output_data": [{"source": "x", "target": "{{sandbox:a1}}/x"}]}, ""),
        ({"copy_output_data": "x > $Pipeline_other_Stage_s_Task_md-2/x"}, ""),
        ({"copy_input_data": "$SHARED/x > {{sandbox:other/s/md-1}}/x"}, ""),
        ({"command": "ls {{sandbox:other/s/md-1}}", "after": "other/s/*"}, "md-1 md-2"),
    ],
)
def test_what_a_task_comes_after(fields, awaited):
    assert graph(study(**fields)) == ({"it": set(awaited.split())} if awaited else {})
    assert not request(study(**fields)).warnings


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "ls {{sandbox:other/s/md-1}} {{sandbox:other/s/md-2}}"},
        {"environment": {"X": "{{sandbox:other/s/md-1}}"}},
        {"arguments": "$Pipeline_other_Stage_s_Task_md-1/x"},
    ],
)
def test_a_plain_path_into_another_pipeline_warns_once_unless_the_order_is_sure(fields):
    document = study(**fields)
    (warning,) = request(document).warnings
    assert warning.startswith("run.yaml:")
    assert "put 'other/s/md-1' under `after`" in warning
    assert graph(document) == {}
    document["pipelines"][1]["stages"][0]["tasks"][0]["after"] = "other/s/*"
    assert not request(document).warnings


@pytest.mark.parametrize(
    ("given", "count"), [(0, 0), (4, 4), ("50%", 2), ("50.1 %", 3), ("100%", 4), ("{{one}}", 1)]
)
def test_at_least_counts_each_task_once(given, count):
    document = study(after=["other/*/*", "*/*/*1", "a1"], arguments="{{sandbox:a*}}", after_at_least=given)
    assert {each.name: each.at_least for each in specs(request(document).workflow)}["it"] == count


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("after:\n    - solver\n    - solvr", 7, "there is no task 'solvr'. Did you mean 'solver'?"),
        ("after: mesh", 5, "Did you mean 'prepare/mesh'?"),
        ("after: prepar/*", 5, "there is no stage 'prepar'. Did you mean 'prepare'?"),
        ("after: a/b/c/d", 5, "expected task, stage/task or pipeline/stage/task"),
        ("after: ''", 5, "expected task, stage/task or pipeline/stage/task"),
        ("after: it", 5, "matches only this task itself"),
        ("after: {a: b}", 5, "expected a task's name"),
        ("after: '{{sandbox:solver}}'", 5, "works only in staging lists"),
        ("after: '{{nothing}}'", 5, "has no value here"),
        ("arguments: '{{sandbox:it}}'", 5, "only this task itself"),
        ("after_at_least: 1", 5, "comes after no other"),
        ("after: solver\n    after_at_least: 2", 6, "it is 2, and this task comes after 1 task"),
        ("after: solver\n    after_at_least: 0.9", 6, "such as '90%'"),
        ("after: solver\n    after_at_least: 101%", 6, "at most 100%"),
        ("after: last/*", 5, "/last/end is in a later stage than pipeline.0000/s/it"),
    ],
)
def test_a_mistake_is_refused_with_its_line(text, line, words):
    message = refusal(
        "stages:\n- {name: prepare, tasks: [{name: mesh, command: x}]}\n- tasks:\n  - name: it\n"
        f"    {text}\n    command: x\n  - {{name: solver, command: x}}\n  name: s\n"
        "- tasks: [{command: x}]\n- {name: last, tasks: [{name: end, command: x}]}\n"
    )
    assert message.startswith(f"run.yaml:{line}: ")
    assert words in message


def test_a_pipeline_s_name_in_the_place_of_a_stage_s_is_pointed_out():
    assert "Did you mean 'other/*/md-*'?" in refusal(study(after="other/md-*"))


def test_a_default_is_refused_where_it_is_written():
    assert refusal("tasks: [{command: x}]\ndefaults:\n  after: nothing\n").startswith("run.yaml:3: ")


def test_a_cycle_is_shown():
    tasks = [
        task("a", after="b*"),
        task("b1", arguments="{{sandbox:c}}"),
        task("b2"),
        task("c", after=["b2", "d"]),
    ]
    tasks.append(task("d", link_input_data="{{sandbox:a}}/x"))
    first, *steps = refusal(
        {"pipelines": [{"name": "p", "stages": [{"name": "s", "tasks": tasks}]}]}
    ).splitlines()
    assert "cycle" in first
    assert steps == [
        "  p/s/a comes after p/s/b1 (after: b*)",
        "  p/s/b1 comes after p/s/c ({{sandbox:c}})",
        "  p/s/c comes after p/s/d (after: d)",
        "  p/s/d comes after p/s/a ({{sandbox:a}})",
    ]


def test_a_long_chain_is_taken_and_a_long_cycle_is_shortened():
    sweep = {"zip": {"n": {"from": 1, "to": 1500}, "m": {"from": 0, "to": 1499}}}
    tasks = [task("t0"), task("t{{n}}", sweep=sweep, after="t{{m}}")]
    assert graph({"tasks": tasks})["t1500"] == {"t1499"}
    tasks[0]["after"] = "t1500"
    lines = refusal({"tasks": tasks}).splitlines()
    assert (len(lines), lines[11]) == (14, "  ... 1,489 more ...")


def test_copies_that_match_each_other_are_a_cycle():
    message = refusal({"tasks": [task("t{{n}}", sweep={"n": {"from": 1, "to": 50}}, after="t*")]})
    assert "/t2 comes after pipeline.0000/stage.0000/t1 (after: t*)" in message


def test_references_that_would_close_a_cycle_do_not_wait_as_in_the_first_release():
    def pipeline(name, **fields):
        return {"name": name, "tasks": [task(name, **fields)]}

    pipelines = [
        pipeline("a", arguments="{{sandbox:*/*/*}}"),
        pipeline("b", link_input_data="{{sandbox:a/stage.0000/a}} > there"),
        pipeline("c"),
        pipeline("d", link_input_data="$Pipeline_c_Stage_None_Task_c/x"),
    ]
    assert graph({"pipelines": pipelines}) == {"a": {"c", "d"}, "d": {"c"}}
    (warning,) = request({"pipelines": pipelines}).warnings
    assert "cycle" in warning
    pipelines[2] = pipeline("c", after="a/*/a")
    assert "cycle" in refusal({"pipelines": pipelines})


def test_random_graphs_are_refused_just_if_after_closes_a_cycle():
    chance, outcomes = random.Random(3), set()
    paths = [f"{p}/{s}/{p}{s}{t}" for p in "abc" for s in "12" for t in "xy"]

    def pattern(path):
        return "/".join(name if chance.random() < 0.85 else "*" for name in path.split("/"))

    def closure(edges):
        for _ in range(4):
            edges = {path: found.union(*(edges[each] for each in found)) for path, found in edges.items()}
        return edges

    for _ in range(60):
        fields = {path: {} for path in paths}
        stages = {a: {b for b in paths if b[0] == a[0] and b[2] < a[2]} for a in paths}
        listed, referred = ({path: set() for path in paths} for _ in range(2))
        for path in chance.sample(paths, chance.randint(0, 3)):
            text = fields[path]["after"] = pattern(chance.choice([each for each in paths if each != path]))
            listed[path] = {each for each in paths if fnmatchcase(each, text)} - {path}
        for path in chance.sample(paths, 3):
            other = chance.choice([each for each in paths if each[0] != path[0]])
            fields[path]["link_input_data"] = f"{{{{sandbox:{other}}}}}/x"
            referred[path] = {other}
        reach = closure({path: stages[path] | referred[path] for path in paths})
        awaited = {a: listed[a] | {b for b in referred[a] if a not in reach[b]} for a in paths}
        reach = closure({path: stages[path] | awaited[path] for path in paths})
        has_cycle = any(path in reach[path] for path in paths)
        outcomes.add(has_cycle)

        def stage(p, s, fields=fields):
            return {"name": s, "tasks": [task(f"{p}{s}{t}", **fields[f"{p}/{s}/{p}{s}{t}"]) for t in "xy"]}

        document = {"pipelines": [{"name": p, "stages": [stage(p, s) for s in "12"]} for p in "abc"]}
        if has_cycle:
            assert "cycle" in refusal(document)
        else:
            assert graph(document) == {a[4:]: {b[4:] for b in awaited[a]} for a in paths if awaited[a]}
    assert outcomes == {True, False}


def test_producers_and_consumers_add_up():
    many = {"n": {"from": 1, "to": 100}}
    named = [f"p{n}/stage.{n - 1:04}/md" for n in range(1, 51)]
    workflow = request(
        {
            "pipelines": [
                {"name": "p{{n}}", "sweep": many, "tasks": [task("md")]},
                {"name": "c{{n}}", "sweep": many, "tasks": [task("fit", after=["p*/*/md", *named])]},
            ]
        }
    ).workflow
    assert sorted(map(len, workflow.groups.values())) == [50, 100]
    assert sum(len(each.after) for each in specs(workflow)) == 200
    assert workflow.entry_graph == [
        ("c{{n}}/fit", 100, [(f"{named[0]} and 49 more", 50, False), ("p*/*/md", 100, False)])
    ]
