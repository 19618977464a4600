"""What an AppManager takes, before anything runs."""

import json
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.client.manager.options import parse
from ensemble.exceptions import EnTKError, EnTKMissingError, EnTKTypeError, EnTKValueError
from ensemble.workflow.resource import from_python

LOCAL = {"resource": "local.localhost", "walltime": 10, "cpus": 1}


def chosen(*arguments, **keywords):
    return parse(arguments, keywords)[0].model_dump(exclude_defaults=True)


def test_both_orders_of_arguments():
    cleanup = {"sandbox_cleanup": False, "db_cleanup": False}
    expected = {"reattempts": 2, "resubmit_failed": True, "autoterminate": False, "write_workflow": True}
    expected |= {"rts": "mock", "rts_config": cleanup, "name": "n"}
    assert chosen(None, 2, True, False, True, "mock", cleanup, "n") == expected
    assert (
        chosen(None, "host", "5672", "u", "pw", 2, True, False, True, "mock", True, cleanup, "n") == expected
    )
    assert chosen(None, None, 5672) == chosen(None, "host") == chosen(*[None] * 13) == {}
    assert chosen(None, None, None, None, None, 2) == {"reattempts": 2}
    assert chosen(reattempts=None, rts=None, name=None, port=None) == {}


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((None, "host", 5672, "user", "hunter2"), {}),
        ((None, None, None, None, 4321), {}),
        ((), {"hostname": "host", "password": "hunter2", "rmq_password": "hunter2", "rmq_cleanup": True}),
    ],
)
def test_a_password_is_neither_shown_nor_kept(arguments, keywords, capsys):
    kept = repr(vars(AppManager(*arguments, **keywords)).get("_AppManager__options"))
    said = capsys.readouterr().err
    assert said.count("no server is needed") == 1
    assert "autoterminate" in kept and not any(secret in said + kept for secret in ("hunter2", "4321"))


def test_an_unknown_keyword_is_ignored_with_a_hint(capsys):
    AppManager(autoterminat=False)
    assert (
        "ignoring the unknown keyword 'autoterminat'. Did you mean 'autoterminate'?"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "words"),
    [
        ((), {"rts": "other"}, ValueError, "mock"),
        ((), {"reattempts": "many"}, EnTKTypeError, "reattempts"),
        ((None, 2), {"reattempts": 3}, EnTKTypeError, "both in order and by keyword"),
        ([None] * 14, {}, EnTKTypeError, "at most 13"),
        (("nowhere",), {}, EnTKValueError, "cannot read nowhere/config.json"),
    ],
)
def test_refused_arguments(arguments, keywords, kind, words):
    with pytest.raises(kind, match=words):
        AppManager(*arguments, **keywords)


def test_config_path_holds_the_defaults():
    stored = {"password": "hunter2", "reattempts": 2, "autoterminate": False, "pending_qs": 1}
    Path("config.json").write_text(json.dumps(stored))
    assert chosen(Path.cwd(), reattempts=5) == {"reattempts": 5, "autoterminate": False}
    Path("config.json").write_text("{")
    with pytest.raises(EnTKValueError, match="is not JSON"):
        AppManager(config_path=".")


def test_the_name_is_the_sid():
    named = AppManager(name="mine")
    named.name = "later"
    assert (named.sid, named.name) == ("mine", "later")
    assert AppManager().sid.startswith("re.session.") and AppManager().sid != AppManager().sid
    assert not any(Path.cwd().iterdir())


@pytest.mark.parametrize("collection", [list, set, tuple])
def test_the_workflow_is_the_very_object(collection):
    manager = AppManager()
    batches = [collection([Pipeline(stages=Stage(tasks=Task(executable="x")))]) for _ in range(2)]
    for batch in batches:
        manager.workflow = batch
    assert manager.workflow is batches[1] and manager.workflows == batches


def test_run_needs_a_workflow_and_terminate_needs_nothing():
    manager = AppManager()
    with pytest.raises(EnTKError, match="no workflow"):
        manager.run()
    manager.terminate()
    manager.resource_terminate()
    assert manager.session is None


def test_lone_values_become_lists():
    manager, service = AppManager(), Task(executable="x")
    manager.shared_data, manager.outputs, manager.services = Path("a"), "b", service
    manager.resource_desc = LOCAL
    assert (manager.shared_data, manager.outputs, manager.services) == (["a"], ["b"], [service])
    assert manager.resource_desc is LOCAL


@pytest.mark.parametrize(
    ("description", "kind", "words"),
    [
        ("local.localhost", EnTKTypeError, "must be a dict"),
        ({"walltime": 1, "cpus": 1}, EnTKMissingError, "resource"),
        (LOCAL | {"resource": 1}, EnTKTypeError, "resource"),
        (LOCAL | {"cpus": "many"}, EnTKTypeError, "cpus"),
        (LOCAL | {"walltime": "long"}, EnTKTypeError, "walltime"),
        (LOCAL | {"project": 1}, EnTKTypeError, "project"),
        (LOCAL | {"resource": "ornl.sumit"}, EnTKError, "Did you mean 'ornl.summit'"),
        (LOCAL | {"resource": "xsede.comet"}, EnTKError, "login node, with generic.slurm"),
        (LOCAL | {"resource": "anl.theta"}, EnTKError, "path of its .yaml file"),
    ],
)
def test_resource_desc_is_checked_when_it_is_assigned(description, kind, words):
    with pytest.raises(kind, match=words):
        AppManager().resource_desc = description


def test_unknown_keys_make_one_warning():
    wanted, warning = from_python(LOCAL | {"gpu": 1, "project_id": "x", "num_nodes": 2, "cores": 4})
    assert wanted == from_python(LOCAL)[0]
    assert all(f"Did you mean '{key}'?" in warning for key in ("gpus", "project", "nodes", "cpus"))


@pytest.mark.parametrize(
    ("keys", "schema"),
    [
        ({"schema": "local"}, "local"),
        ({"schema": "local", "access_schema": None}, "local"),
        ({"schema": "gsissh", "access_schema": "batch"}, "batch"),
        ({"schema": None, "access_schema": "", "project": "", "queue": None}, None),
    ],
)
def test_schema_is_the_other_name_of_access_schema(keys, schema):
    wanted, warning = from_python(LOCAL | keys)
    assert (wanted.access_schema, warning) == (schema, None)


@pytest.mark.parametrize("label", ["local.localhost_anaconda", "local.localhost_test"])
def test_the_variants_of_localhost_are_this_computer(label):
    assert from_python({"resource": label})[0].resource == "local.localhost"


@pytest.mark.parametrize(
    ("label", "host", "variable", "machine"),
    [
        ("access.bridges2", "br012.ib.bridges2.psc.edu", "", "generic.slurm"),
        ("tacc.frontera_rtx", "login1", "frontera", "generic.slurm"),
        ("access.expanse", "br012.ib.bridges2.psc.edu", "", "access.expanse"),
    ],
)
def test_a_site_without_a_file_is_asked_only_at_that_site(label, host, variable, machine, monkeypatch):
    monkeypatch.setattr("platform.node", lambda: host)
    monkeypatch.setenv("TACC_SYSTEM", variable)
    wanted, warning = from_python({"resource": label})
    assert (wanted.resource, warning is None) == (machine, machine == label)
