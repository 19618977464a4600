"""From real Snakefiles to the batch job that they would get. Nothing is submitted."""

import shlex
from fractions import Fraction
from pathlib import Path

import pytest
from snakemake import api
from snakemake.resources import Resources
from snakemake.scheduling import greedy
from snakemake.settings import types
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_ensemble import Executor, ExecutorSettings, launcher, mpi, survey
from snakemake_executor_plugin_ensemble.demand import Demand, SlurmPlace
from tests.support import product

FRONTIER = {"resource": "ornl.frontier", "project": "ABC123", "walltime": "60"}
SLURM = {"resource": "generic.slurm", "walltime": "60"}
SRUN, MPIRUN = frozenset({"srun"}), frozenset({"mpirun"})
USUAL = "{resources.mpi} -n {resources.tasks} solve"


class Prepared(Exception):
    pass


def rule(name="a", resources="", shell="true", more=""):
    return f"rule {name}:\n  output: '{name}.{{n}}'\n  resources: {resources or 'x=1'}\n  {more}\n  shell: {shell!r}\n"


@pytest.fixture
def prepare(monkeypatch):
    """`prepare(rules, ...)` returns the demands of the rules a and b, and the plan of their batch job."""

    def stop(executor, job):
        [allocation] = executor._dispatcher._allocations
        raise Prepared([each.demand for each in survey.work_of(executor.dag, False)], allocation.plan)

    def prepared(*rules, copies=1, cores=None, jobs=100, methods=(), **settings):
        names = "ab"[: len(rules)]
        wanted = [f"{name}.{n}" for name in names for n in range(copies)]
        Path("Snakefile").write_text("".join([f"rule all:\n  input: {wanted}\n", *rules]))
        with api.SnakemakeApi(types.OutputSettings(quiet={types.Quietness.ALL})) as snakemake:
            workflow = snakemake.workflow(
                types.ResourceSettings(nodes=jobs, cores=cores, default_resources=Resources.default("full")),
                deployment_settings=types.DeploymentSettings(deployment_method=set(methods)),
                snakefile=Path("Snakefile"),
            )
            with pytest.raises(Prepared) as raised:
                workflow.dag().execute_workflow(
                    "ensemble",
                    executor_settings=ExecutorSettings(**settings),
                    scheduling_settings=types.SchedulingSettings(scheduler="greedy"),
                    scheduler_settings=greedy.SchedulerSettings(),
                )
        assert not Path("sessions").exists()
        return raised.value.args

    monkeypatch.setattr(Executor, "run_job", stop)
    return prepared


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (rule(), Demand()),  # Snakemake's own guess of 1,000 MB holds no memory.
        (rule("a", "mem_mb=1000, runtime='1h'", more="threads: 4"), Demand(1, 4, memory_mb=1000, minutes=60)),
        (rule("a", "mem='2GB', cpus_per_task=3"), Demand(threads=3, memory_mb=2000)),
        (rule("a", "mem_mb_per_cpu=100, mem_mb=5", more="threads: 3"), Demand(threads=3, memory_mb=300)),
        (rule("a", "gpu=2, cpus_per_gpu=3"), Demand(threads=6, gpus=2)),
        (rule("a", "gres='gpu:a100:2'"), Demand(gpus=2, unused=("gres",))),
        (rule("a", "slurm_extra=\"'--gres=gpu:3'\""), Demand(gpus=3)),
        (rule("a", "tasks=4"), Demand()),
        (rule("a", "mpi='srun'", "mpirun --version"), Demand()),
        (
            rule(
                "a", "mpi='srun --mpi=pmix', tasks=8, nodes=2, mem_mb=800, gres='gpu:2'", USUAL, "threads: 2"
            ),
            Demand(8, 2, Fraction(1, 2), 200, 4, is_mpi=True, launchers=SRUN, plugins=frozenset({"pmix"})),
        ),
        (
            rule("a", "mpi='srun', tasks_per_node=3, nodes=2", "./calls-it.sh"),
            Demand(6, ranks_per_node=3, is_mpi=True, launchers=SRUN),
        ),
        (
            rule("a", "gpu=2, tasks_per_gpu=1", "srun train"),
            Demand(2, gpus=1, is_mpi=True, launchers=SRUN),
        ),
        (
            rule("a", "", "cd x && /usr/bin/time -v mpirun -np {threads} solve | tee log", "threads: 4"),
            Demand(4, is_mpi=True, launchers=MPIRUN),
        ),
        (
            rule("a", "slurm_account='other', constraint='nvme'"),
            Demand(place=SlurmPlace("", "other", ("--constraint=nvme",))),
        ),
    ],
)
def test_resources_become_the_shape(prepare, monkeypatch, text, expected):
    monkeypatch.setenv("ENSEMBLE_REHEARSE", "1")  # Frontier's launcher is not here.
    assert prepare(text, **FRONTIER)[0] == [expected]


def test_an_mpi_rule_in_a_container_is_refused(prepare, monkeypatch):
    monkeypatch.setattr("snakemake.dag.DAG.pull_container_imgs", lambda dag: None)
    text = rule("a", "mpi='srun', tasks=2", USUAL, "container: 'solver.sif'")
    with pytest.raises(WorkflowError, match="rule a: it would call its launcher inside its container"):
        prepare(text, methods=[types.DeploymentMethod.APPTAINER])


def test_cores_cap_the_threads(prepare):
    assert prepare(rule(more="threads: 64"), cores=1)[0] == [Demand()]


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (rule(more="threads: 17"), SLURM, "rule a: each rank needs 17 hardware threads.*Lower its `threads`"),
        (rule("a", "mem_mb=99000"), SLURM, "rule a: each rank needs 99,000 MB.*Lower `mem_mb`"),
        (rule("a", "gpu=1"), {"gpus": "0"}, "rule a: it needs 1 GPU.*give --ensemble-gpus 1"),
        (rule("a", "tasks=40", "srun x"), SLURM | {"nodes": "1"}, "rule a: .*Set --ensemble-nodes to 3"),
        (rule("a", "tasks=99", "srun x"), SLURM, "rule a: the job needs 13 nodes, and the partition"),
        (
            rule("a", "tasks=4", "srun -n 1 x; srun y"),
            {},
            "rule a: it calls srun with -n 1, but has places for 4",
        ),
        (rule("a", "tasks=2", "mpirun x : y"), {}, "rule a: mpirun is given several programs"),
        (rule("a", "tasks=2", "srun --output=o x"), {}, "rule a: .* cannot pass on srun's option `output`"),
        (rule("a", "", "mpirun -n $N x"), {}, "rule a: it calls mpirun with -n \\$N. Give the number"),
        (rule("a", "tasks=2, mpi='jsrun'", USUAL), {}, "rule a: its resource `mpi` is 'jsrun'"),
        (rule("a", "tasks=3, gpu=2", "srun x"), {}, "rule a: its 2 GPUs cannot be divided evenly"),
        (rule("a", "gpu='many'"), {}, "rule a: its resource `gpu` is 'many'. Give a whole number"),
        (rule("a", "tasks=2", "srun x", "group: 'g'"), {}, "group g: its rule a starts MPI ranks"),
        (
            rule("a", "tasks=2", "/opt/mpirun x", "shadow: 'minimal'"),
            {},
            "rule a: it calls /opt/mpirun by its path",
        ),
        (rule(), {"resource": "generic.slurm"}, "^--ensemble-walltime: a job on generic.slurm needs one"),
        (rule(), {"nodes": "two"}, "^--ensemble-nodes: "),
        (rule(), {"queue": "gpu"}, "^--ensemble-queue: the run is on this computer.*--ensemble-resource"),
        (rule(), {"resource": "generic.slrum"}, "generic.slurm"),
        (rule(), {"config": "jobs.yaml"}, "^--ensemble-config: jobs.yaml:1.*Put it under `resource`"),
    ],
)
def test_what_cannot_run_is_refused_before_the_queue(prepare, request, text, settings, words):
    if settings.get("resource") == "generic.slurm":
        request.getfixturevalue("slurm")
    product.write("nodes: 2", "jobs.yaml")
    with pytest.raises(WorkflowError, match=words):
        prepare(text, **settings)
    assert not Path("sessions").exists()


@pytest.mark.parametrize(
    ("resources", "copies", "jobs", "nodes"),
    [
        ("x=1", 60, 100, 1),
        ("runtime=10", 16, 100, 2),  # 80 node-minutes
        ("runtime=60", 60, 100, 4),  # All that the partition has.
        ("runtime=60", 60, 6, 3),  # What six jobs at once can use.
    ],
)
def test_the_job_is_sized_to_finish_within_its_walltime(prepare, slurm, resources, copies, jobs, nodes):
    _, plan = prepare(rule("a", resources, more="threads: 8"), copies=copies, jobs=jobs, **SLURM)
    assert len(plan.nodes) == nodes


def test_the_job_holds_the_largest_rule_in_the_rules_partition_and_with_their_launcher(prepare, slurm):
    where = "slurm_partition='batch', slurm_account='lab'"
    wide = rule("b", f"{where}, mpi='srun --mpi=pmi2', tasks=12, gpu=12", USUAL)
    _, plan = prepare(rule("a", where), wide, **SLURM)
    header = " ".join(plan.config.job.directives)
    assert (len(plan.nodes), plan.config.launch.mpi) == (3, "pmi2")
    assert all(word in header for word in ("batch", "lab", "gpu"))


def test_a_launchers_options_are_taken_or_passed_over():
    line = "mpirun --oversubscribe -np 4 --bind-to core -x A=1 -genv B 2 --mca btl self -wdir sub solve -n 9"
    variables = {"A": "1", "B": "2", "OMPI_MCA_btl": "self"}
    assert launcher.parse(shlex.split(line)) == launcher.Call(
        "mpirun", "4", "", "sub", variables, ["solve", "-n", "9"]
    )
    assert launcher.parse(
        shlex.split("srun -n2 -c4 -K --cpu-bind=cores --export=ALL,A=1 -- x")
    ).variables == {"A": "1"}
    assert mpi.calls_in("echo srun -n 2 x # mpirun y\nwhich mpirun") == []
    assert [call.ranks for call in mpi.calls_in("bash -c 'srun -n 2 x'; e=$(mpiexec -n 3 y)")] == ["3", "2"]
