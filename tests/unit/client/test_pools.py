"""From a description with pools to the kinds of job, its refusals, its warnings and its plan."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from ensemble import AppManager, Executor, Pipeline, Stage, Task
from ensemble.client import plan_hook
from ensemble.client.job import local_pools, rehearse, target
from ensemble.client.plan import planner
from ensemble.client.yaml_request import request_from_yaml
from ensemble.coordinator.core.idling import Idling
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.core.step_context import StepContext
from ensemble.exceptions import InputError, Refused
from ensemble.journal.pools import Pools
from ensemble.journal.records import JobIdle, PoolsDefined
from ensemble.journal.state import SessionState
from ensemble.views import plan as view
from ensemble.worker.probe import probe
from ensemble.workflow.overrides import NO_OVERRIDES, Overrides
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.yaml.schema import json_schema
from tests.support import product

ADASTRA = {"resource": "cines.adastra", "project": "ABC", "walltime": 60}
STUDY = """\
resource: {resource: cines.adastra, project: ABC, walltime: 60, nodes: 2}
pools:
  sim: {nodes: 8, min_nodes: 2, min_walltime: 20m, max_jobs: 4, shrink: true}
  post:
    resource: cines.adastra_genoa
    cpus: 16
tasks:
  - {name: "md-{{n}}", sweep: {n: {from: 1, to: 80}}, command: md, gpus_per_rank: 1}
  - {name: mean, command: mean, after: "md-*", pool: post}
  - {name: plot, command: plot, after: mean}
"""


def request(document, **options):
    overrides = Overrides.parse(options, ()) if options else NO_OVERRIDES
    return request_from_yaml(Path(product.write(document)), overrides)


def resolved(document, **options):
    return target.resolve(request(document, **options), here=False)


def on(resource, *tasks, **top):
    return {"resource": {**ADASTRA, **resource}, **top, "tasks": list(tasks) or [{"command": "x"}]}


def sizes(job_plan):
    jobs = {pool.name: pool.settings.job for pool in job_plan.config.pools.pools}
    return {name: (job.min_nodes, job.nodes, job.min_minutes, job.minutes) for name, job in jobs.items()}


def test_each_pool_has_the_common_keys_and_its_own():
    job_plan = resolved(STUDY)
    sim, post = job_plan.config.pools.pools
    assert sizes(job_plan) == {"sim": (2, 8, 20, 60), "post": (0, 1, 0, 60)}
    assert (sim.max_jobs, sim.shrink, len(sim.node.gpus)) == (4, True, 8)
    assert (post.max_jobs, post.shrink, len(post.node.gpus)) == (1, False, 0)
    assert job_plan.warnings == []
    jsonschema.validate(yaml.safe_load(STUDY), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(STUDY.replace("max_jobs", "max_job")), json_schema())


def test_the_stored_description_gives_the_same_pools():
    written = request(
        on({"max_jobs": 3, "shrink": True}, pools={"a": {"max_jobs": 1, "shrink": False}, "b": None})
    )
    stored = target.resolve(written, here=False).config.wanted
    assert ResourceDescription.model_validate(stored).by_pool() == written.resource.by_pool()
    assert [job.max_jobs for job in written.resource.by_pool().values()] == [1, 3]


@pytest.mark.parametrize(
    ("resource", "top", "limits"),
    [
        ({}, {"max_allocations": 3}, None),
        ({"max_jobs": 1}, {}, None),
        ({"max_jobs": 3}, {"idle_timeout": 5}, (3, 0, 5, True)),
        ({"shrink": True}, {"max_allocations": 7}, (7, 0, 600, True)),
        ({}, {"max_node_hours": 2.5}, (0, 2.5, 600, True)),
        ({"max_node_hours": 2.5}, {"max_allocations": 2}, (2, 2.5, 600, True)),
        ({"max_jobs": 2}, {"pools": {"a": None, "b": {"max_jobs": 3}}}, (5, 0, 600, False)),
    ],
)
def test_the_limits_of_all_pools(resource, top, limits):
    pools = resolved(on(resource, **top)).config.pools
    found = pools and (
        pools.max_allocations,
        pools.max_node_hours,
        pools.idle_seconds,
        pools.counts_every_job,
    )
    assert found == limits


def test_a_pool_grows_only_for_tasks_that_may_go_to_it_and_that_its_queue_takes():
    def wide(nodes, **fields):
        return {"command": "x", "ranks": nodes, "ranks_per_node": 1, **fields}

    pools = {"small": {"queue": "small-g"}, "large": {"queue": "standard-g"}, "fixed": {"nodes": 1}}
    tasks = wide(2), wide(3), wide(5), wide(9, pool="large")
    job_plan = resolved(on({"resource": "csc.lumi"}, *tasks, pools=pools))
    assert {name: size[1] for name, size in sizes(job_plan).items()} == {"small": 3, "large": 9, "fixed": 1}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pool: post", "pool: psot", r":9: .*/mean: pool: there is no pool 'psot'. Did you mean 'post'"),
        (
            "pool: post",
            "pool: post, gpus_per_rank: 1",
            ":9: .*does not fit the pool 'post': each rank needs 1 GPU",
        ),
        (
            "gpus_per_rank: 1",
            "gpus_per_rank: 9",
            r":8: .*fits no pool.\n  sim: .* has 8.*\n  post: .* has none",
        ),
        ("command: plot", "command: plot, duration: 2h", r":10: .*fits no pool.\n  sim: duration"),
        ("min_nodes: 2", "min_nodes: 9", ":3: pools.sim.min_nodes: 9 is more than the `nodes`"),
        ("20m", "2h", ":3: pools.sim.min_walltime: 120 is more than the `walltime`"),
        ("nodes: 2}", "nodes: 2, min_nodes: 2}", ":4: pools.post: min_nodes: 2 is more than the 1 node"),
        ("cpus: 16", "cpu: 16", ":6: pools.post.cpu: unknown key. Did you mean 'cpus'"),
        ("cpus: 16", "max_node_hours: 9", ":6: pools.post.max_node_hours: this holds for all pools"),
        ("cines.adastra_genoa", "anl.polaris", ":4: pools.post: anl.polaris does not have the batch system"),
        ("  post:", "  po/st:", ":4: pools.po/st: 'po/st' cannot name a pool"),
        (
            "tasks:",
            "max_node_hours: 0.9\ntasks:",
            ":7: max_node_hours: 0.9 is less than one job of the pool 'post'",
        ),
        ("tasks:", "max_jobs: 2\ntasks:", ":7: max_jobs: .* under `resource`"),
        ("nodes: 2}", "pools: {a: {}}}", ":2: pools: `resource` has this too"),
    ],
)
def test_a_mistake_is_refused_with_its_line(old, new, message):
    assert old in STUDY
    with pytest.raises(Refused, match=f"^run.yaml{message}"):
        resolved(STUDY.replace(old, new, 1))


def test_a_budget_for_the_smallest_job_is_enough_and_a_task_cannot_name_a_pool_without_any():
    assert resolved(on({"nodes": 8, "min_nodes": 2, "min_walltime": 30}, max_node_hours=1)).config.pools
    for resource in ({}, {"max_jobs": 2}):
        with pytest.raises(Refused, match=r"there is no pool 'a'. Describe it under `pools`"):
            resolved(on(resource, {"command": "x", "pool": "a"}))


@pytest.mark.parametrize(
    ("resource", "top", "warnings"),
    [
        (
            {"resource": "anl.polaris", "nodes": 20, "min_nodes": 2, "min_walltime": 10, "shrink": True},
            {},
            [
                "no such job below 10",
                "`min_nodes` fills no gaps",
                "`shrink` has no effect",
            ],
        ),
        (
            {"resource": "ornl.frontier", "queue": "debug", "max_jobs": 2},
            {},
            ["forbid chains of jobs in the queue 'debug'", "takes 1 job of yours", "cannot submit the next"],
        ),
        ({"resource": "ornl.summit", "min_walltime": 10}, {}, ["`min_walltime` fills no gaps"]),
        ({"resource": "tacc.frontera", "max_jobs": 2}, {}, ["cannot submit other jobs"]),
        ({"resource": "tacc.frontera", "shrink": True}, {}, []),
        ({"max_jobs": 3}, {"max_allocations": 2}, ["the 3 jobs that `max_jobs` allows"]),
    ],
)
def test_what_the_site_cannot_do_is_said_before_the_first_job(resource, top, warnings):
    found = resolved(on(resource, **top)).warnings
    assert len(found) == len(warnings) and all(map(str.__contains__, found, warnings)), found


def test_durations_that_pass_the_budget_are_warned_of():
    task = {"command": "x", "gpus_per_rank": 4, "duration": "30m", "sweep": {"n": {"from": 1, "to": 12}}}
    [warning] = resolved(on({}, task, max_node_hours=2.9)).warnings
    assert "at least 3 node hours" in warning
    assert resolved(on({}, task, max_node_hours=3.1)).warnings == []


def test_options_hold_for_every_pool():
    alone = {"pools": {"a": ADASTRA | {"project": None}}, "tasks": [{"command": "x"}]}
    assert "--account=XYZ" in resolved(alone, project="XYZ").config.job.directives
    assert sizes(resolved(STUDY, nodes="1", walltime="10")) == {"sim": (1, 1, 10, 10), "post": (0, 1, 0, 10)}
    here = resolved(
        STUDY.replace(", gpus_per_rank: 1", "") + "max_node_hours: 9\n", resource="local.localhost"
    )
    assert [(pool.name, pool.max_jobs) for pool in here.config.pools.pools] == [("sim", 1), ("post", 1)]
    assert "`max_node_hours`" in here.warnings[0] and not here.config.pools.max_node_hours


def test_pools_on_this_computer_get_different_cpus_and_gpus():
    tasks = [{"command": "x", "gpus_per_rank": 1, "pool": name} for name in "ab"]
    pools = {"a": {"cpus": 3, "gpus": 2}, "b": {"gpus": 1, "max_jobs": 2}, "c": None}
    a, b, c = (pool.settings for pool in resolved({"pools": pools, "tasks": tasks}).config.pools.pools)
    cpus = [cpu for each in (a, b, c) for cpu in each.topology.usable_cpus]
    assert len(a.topology.usable_cpus) == 3 and len(cpus) == len(set(cpus)) >= 5 and not b.launch.pin
    assert [[gpu.id for gpu in each.topology.gpus] for each in (a, b, c)] == [[0, 1], [2], []]


def test_a_pool_with_real_gpus_has_one_job_at_a_time_here():
    node = resolved(on({})).config.topology
    wanted = {
        name: ResourceDescription(resource="local.localhost", max_jobs=2, gpus=n)
        for name, n in (("a", 2), ("b", 0))
    }
    parts, warnings = local_pools.divide(wanted, {"a": [], "b": []}, probe(), node)
    assert (parts["a"].max_jobs, parts["b"].max_jobs) == (1, 2) and "the same GPUs" in warnings[0]
    assert [len(part.host.topology.usable_cpus) for part in parts.values()] == [
        len(node.usable_cpus) // 2
    ] * 2


def test_a_rehearsal_plays_one_job_of_each_pool():
    config = rehearse.resolve_here(request(STUDY + "max_node_hours: 9\n")).config
    jobs = [(p.settings.job.system, p.settings.job.nodes, p.max_jobs, p.shrink) for p in config.pools.pools]
    assert jobs == [("local", 8, 1, False), ("local", 1, 1, False)] and not config.pools.max_node_hours
    assert [len(pool.settings.topology.gpus) for pool in config.pools.pools] == [8, 0]


def test_the_plan_has_the_first_jobs_their_cost_and_each_task_in_its_pool():
    plan = planner.make(request(STUDY + "max_node_hours: 40\n"))
    found = json.loads(b"".join(view.as_json(plan, plan.placed())))
    assert [(job["pool"], job["nodes"]) for job in found["jobs"]] == [("sim", 8), ("sim", 2)]
    assert (found["node_hours"], found["max_node_hours"], found["max_allocations"]) == (10, 40, None)
    assert ["--nodes=2-8" in pool["batch_script"] for pool in found["pools"]] == [True, False]
    assert [task["pools"] for task in found["tasks"]] == [["sim"]] * 80 + [["post"], ["sim", "post"]]
    text = view.overview(plan, False, False)
    assert "1 job of sim: 2-8 nodes for 20-60 min" in text and text.count("#!/bin/bash") == 2
    assert "Pool     post" in view.details(plan, view.select(plan, "mean"), False, False)


class Seen(Exception):
    pass


@pytest.fixture
def requested(monkeypatch):
    """Returns the plan of the run that a function starts, which is not submitted."""

    def stop(run):
        raise Seen(run)

    def plan_of(start):
        with pytest.raises(Seen) as seen:
            start()
        return target.resolve(seen.value.args[0], here=False)

    monkeypatch.setattr(plan_hook, "on_run", stop)
    return plan_of


def manager(description, *tasks, **keywords):
    made = AppManager(**keywords)
    made.resource_desc = description
    made.workflow = [Pipeline(stages=Stage(tasks=tasks or Task(command="x")))]
    return made


def test_scripts_take_the_same_keys(requested):
    keys = {"pools": {"a": {"nodes": 2}, "b": {"max_jobs": 2}}, "max_node_hours": 9}
    expected = resolved(on({}, **keys) | {"name": "n"}).config.pools
    assert requested(manager(ADASTRA, name="n", reattempts=3, **keys).run).config.pools == expected
    assert requested(manager(ADASTRA | keys, name="n").run).config.pools == expected
    executor = Executor(name="n", **ADASTRA, **keys)
    assert requested(lambda: executor.options(pool="b").submit(abs, 1)).config.pools == expected
    assert executor.options(pool="b", gpus_per_rank=4)._max_workers == 4
    with pytest.raises(InputError, match="pools: resource_desc has this too"):
        manager(ADASTRA | keys, pools=keys["pools"]).run()


def test_services_do_not_go_with_pools(requested):
    made = manager(ADASTRA | {"max_jobs": 2})
    made.services = Task(name="db", command="serve")
    with pytest.raises(Refused, match="db: services run beside all tasks in one job"):
        requested(made.run)


def test_a_subclass_keeps_its_own_pool(requested):
    class Mine(Task):
        def __init__(self, **fields):
            super().__init__(command="x", **fields)
            self.pool = [1, 2]

    tasks = Mine(name="own"), Mine(name="both", pool="a")
    job_plan = requested(manager(ADASTRA, *tasks, pools={"a": {}}).run)
    specs = job_plan.request.workflow.pipelines[0].stages[0].tasks
    assert {spec.name: spec.pool for spec in specs} == {"own": "", "both": "a"}
    assert [task.pool for task in tasks] == [[1, 2]] * 2 and job_plan.warnings == []


def test_a_new_coordinator_does_not_begin_the_wait_of_an_open_session_again():
    context, given_back = StepContext(SessionState([PoolsDefined(0, Pools(())), JobIdle(100, 160)])), []
    idling = Idling(context, Policy(idle_seconds=60, keeps_open=True), lambda: given_back.append(context.now))
    for context.now in (150, 159, 160):
        context.fire_timers()
        idling.on_nothing_to_do()
    assert given_back == [160] and not any(isinstance(record, JobIdle) for record in context.actions)
