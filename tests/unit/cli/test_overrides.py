"""The resource's options and `--set`."""

from pathlib import Path

import pytest

from ensemble.cli import ensemble
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.workflow.overrides import Overrides
from tests.support import product
from tests.support.yaml_reading import HOSTILE, arguments

PERLMUTTER = {
    "resource": "nersc.perlmutter",
    "cpus": 512,
    "walltime": 30,
    "project": "m1",
    "queue": "debug",
    "setup": ["module load x"],
}


def request(document, *assignments, name="run.yaml", **options):
    file = Path(product.write({"tasks": [{"command": "true"}], **document}, name))
    return request_from_yaml(file, Overrides.parse(options, assignments))


@pytest.mark.parametrize(
    ("options", "gone", "warned"),
    [
        ({"queue": "regular", "project": "m2"}, [], ""),
        ({"resource": "nersc.perlmutter"}, [], ""),
        ({"nodes": 3}, ["cpus"], ""),
        ({"resource": "nersc.perlmutter_gpu"}, ["queue", "setup"], "`queue`, `setup`"),
        ({"resource": "ornl.frontier", "queue": "batch"}, ["project", "setup"], "`project`, `setup`"),
        (
            {"resource": "local.localhost"},
            ["cpus", "project", "queue", "setup"],
            "`cpus`, `project`, `queue`, `setup`",
        ),
    ],
)
def test_what_holds_of_the_file_s_resource(options, gone, warned):
    made = request({"resource": PERLMUTTER}, **{key: str(value) for key, value in options.items()})
    kept = {key: value for key, value in PERLMUTTER.items() if key not in gone}
    assert made.resource.model_dump(exclude_defaults=True) == kept | options
    assert [warning.rpartition(": ")[2] for warning in made.warnings] == [f"{warned}."] * bool(warned)


def test_options_complete_a_resource_and_name_a_machine_file_from_the_current_directory():
    Path("study").mkdir()
    made = request({"resource": {"queue": "q"}}, name="study/run.yaml", resource="mine.yaml", walltime="1h")
    assert made.resource.model_dump(exclude_defaults=True) == {
        "resource": str(Path("mine.yaml").absolute()),
        "queue": "q",
        "walltime": 60,
    }


def test_a_variable_is_set_before_others_use_it_and_stays_text():
    document = {
        "variables": {"a": None, "b": "<{{a}}>"},
        "tasks": [{"command": "echo", "arguments": ["{{b}}"]}],
    }
    [pipeline] = request(document, "a=first", f"a={{{{b}}}}={HOSTILE}").workflow.pipelines
    assert arguments(pipeline.stages[0].tasks[0]) == [f"<{{{{b}}}}={HOSTILE}>"]


@pytest.mark.parametrize(
    ("assignments", "options", "message"),
    [
        (["step=2"], {}, "--set step: run.yaml has no variable of that name. Did you mean 'steps'?"),
        (["steps"], {}, "--set: expected NAME=VALUE"),
        ([], {"nodes": "two"}, "--nodes: expected a whole number"),
        ([], {"walltime": "1:30"}, "--walltime: '1:30' is ambiguous"),
        ([], {"project": ""}, "--project: the value is empty"),
        ([], {"queue": "debug"}, "--queue: the run is on this computer"),
    ],
)
def test_a_bad_option_is_named(assignments, options, message):
    with pytest.raises(Refused) as caught:
        request({"variables": {"steps": 1}}, *assignments, **options)
    assert str(caught.value).startswith(message)


def test_options_after_a_script_are_its_own():
    words = ["--nodes", "2", "s.py", "--nodes", "9", "--task", "a", "--set", "--json", "--", "--all"]
    given = ensemble.commands["plan"].make_context("plan", words).params
    assert given["arguments"] == ("--nodes", "9", "--set", "--all")
    assert (given["given_nodes"], given["task"], given["as_json"], given["everything"]) == (
        "2",
        "a",
        True,
        False,
    )
    assert (
        ensemble.commands["plan"].make_context("plan", ["a.yaml", "--nodes", "9"]).params["given_nodes"]
        == "9"
    )
