"""A sweep's copy is compiled from the one before it where that is quicker, and has to come out the same."""

import pytest
from msgspec.structs import replace

from tests.support.yaml_reading import assert_refused, tasks

OWN = {
    "name": "run-{{a}}-{{b}}",
    "command": "./md {{b}}",
    "arguments": ["--a={{a}}", "{{b}}"],
    "environment": {"B": "{{b}}"},
    "creates": "out-{{b}}",
}


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"ranks": "{{a}}", "workdir": "{{here}}/{{a}}"},
        {"sandbox": "{{b}}", "creates": ["$SHARED/{{b}}"], "stdout": "{{a}}.log"},
        {"pre_exec": "echo {{a}}", "results": {"e": "{{a}}=(.*)"}, "metadata": {"b": "{{b}}"}},
        {"rank_groups": [{"ranks": 1}, {"ranks": 2, "arguments": ["{{a}}"]}]},
        {"templates": ["deck"], "copy_input_data": ["{{a}}.in"]},
    ],
)
def test_each_copy_is_as_if_it_were_the_only_one(others, tmp_path):
    (tmp_path / "deck").write_text("{{b}}")

    def compiled(a, b):
        found = tasks({"tasks": [{"sweep": {"a": a, "b": b}, **OWN, **others}]})
        return [replace(task, uid="") for task in found]

    first, second = ["1", "2"], ["x", "y z", "false", "w"]
    assert compiled(first, second) == [compiled([a], [b])[0] for a in first for b in second]


@pytest.mark.parametrize(
    ("key", "bad", "words"),
    [
        ("name", "a/b", "'/'"),
        ("creates", "*.log", "`*` is not expanded"),
        ("command", "-n", "begins with the option"),
    ],
)
def test_a_later_copy_is_checked_like_the_first(key, bad, words):
    task = {"sweep": {"x": ["good", "fine", bad]}, "command": "true", key: "{{x}}"}
    assert_refused({"tasks": [task]}, words, f"x='{bad}'")
