import json
import os
import re
import shutil
from pathlib import Path

import pytest

from ensemble.client.doctor import machine_file
from ensemble.client.doctor.checks import Doctor
from ensemble.client.doctor.compare import Measured
from ensemble.launching.nodes import ProbedNode
from ensemble.workflow.resource import ResourceDescription
from resource_configs.catalog import load_machine
from resource_configs.schema import NodeSpec
from tests.support import product
from tests.support.doctor_findings import doctor
from tests.support.needs import need, unavailable
from tests.support.product import ensemble, write


def only(*programs, **scripts):
    """An environment whose PATH has nothing else."""
    directory = Path("bin").absolute()
    directory.mkdir()
    for program in programs:
        (directory / program).symlink_to(shutil.which(program))
    for name, text in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (directory / name).chmod(0o755)
    return os.environ | {"PATH": str(directory)}


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        unavailable("needs two CPUs")


def test_a_laptop_without_mpi_passes_with_warnings_and_nothing_is_written():
    found = doctor(env=only("taskset"))
    assert found["machine"] == "ok local.localhost"
    assert found["launcher"].startswith("warn") and "Remedy: For MPI tasks, install" in found["launcher"]
    assert found["MPI"].startswith("warn") and found["session directory"].startswith("ok")
    assert os.listdir() == ["bin"]


def test_another_machine_fails_here_and_no_probe_is_submitted():
    found = doctor("ornl.summit", "--probe", "--project=ABC", status=1, env=only())
    assert re.match("FAIL .*no `bsub` on PATH Remedy: Run this on", found["batch system"])
    assert re.match("FAIL .*no `jsrun` on PATH Remedy", found["launcher"])
    assert "not submitted" in found["probe job"]


def test_a_slurm_that_is_down_is_reported_in_its_words():
    down = "echo 'Unable to contact slurm controller' >&2; exit 1"
    environment = only(sbatch=down, sinfo=down)
    assert "Unable to contact" in doctor("generic.slurm", status=1, env=environment)["batch system"]
    assert "Slurm does not answer" in doctor(env=environment)["machine"]


def test_a_session_directory_that_cannot_be_made_fails(monkeypatch):
    monkeypatch.setenv("ENSEMBLE_SESSIONS", f"{write('', 'a-file')}/sessions")
    assert re.match(
        "FAIL .*Remedy: Set ENSEMBLE_SESSIONS", doctor("local.localhost", status=1)["session directory"]
    )


def test_the_launcher_is_sought_after_the_setup_lines():
    path = only(own_mpirun="echo 'HYDRA build details'")["PATH"]
    machine = {"extends": "local.localhost", "launch": {"command": "own_mpirun"}}
    found = doctor(write(machine | {"setup": [f"export PATH={path}"]}, "good.yaml"))
    assert found["launcher"].startswith("ok") and "MPICH" in found["launcher"]
    found = doctor(write(machine | {"setup": ["true", "ls /no/module"]}, "bad.yaml"), status=1)
    assert found["setup"].startswith("FAIL this line failed here: ls /no/module")


def test_bad_options_are_bad_input():
    assert "ornl.summit" in ensemble("doctor", "ornl.sumit", status=2).stderr
    assert "walltime" in ensemble("doctor", "local.localhost", "--walltime=soon", status=2).stderr


@pytest.mark.usefixtures("two_cores")
def test_the_probe_passes_on_this_computer():
    need("mpicc.openmpi", "mpirun.openmpi")
    found = doctor("local.localhost", "--probe", "--mpicc=mpicc.openmpi", "--launcher-command=mpirun.openmpi")
    assert [found[subject][:2] for subject in ("hosts", "CPUs", "hardware", "MPI world")] == ["ok"] * 4
    assert [name for name in os.listdir("sessions") if not name.startswith("doctor-")] == []


@pytest.mark.usefixtures("two_cores")
def test_the_probe_sees_ranks_that_are_not_pinned():
    environment = only("bash", "env", "rm", taskset="exit 0")
    found = doctor("local.localhost", "--probe", status=1, env=environment)
    assert re.match(r"FAIL .* rank 0 on \S+ was planned on CPUs \S+, and may run on", found["CPUs"])


def test_a_compiler_and_a_launcher_of_different_mpis_fail():
    need("mpicc.mpich", "mpirun.openmpi")
    found = doctor("local.localhost", "--mpicc=mpicc.mpich", "--launcher-command=mpirun.openmpi", status=1)
    assert re.match("FAIL .* builds for MPICH, but mpirun is Open MPI's", found["MPI"])


def test_the_probe_says_which_of_slurms_cpus_do_not_exist(slurm):
    need("mpicc.openmpi")
    found = doctor("--probe", "--mpicc=mpicc.openmpi", "--mpi=pmix", status=None)
    assert found["machine"] == "ok generic.slurm" and found["probe job"] == "ok ran on node1, node2"
    assert [found[subject][:2] for subject in ("hosts", "GPUs", "MPI world")] == ["ok"] * 3
    if (cpus := os.cpu_count()) < 15:
        assert found["CPUs"].startswith("FAIL") and f"CPUs {cpus}-15 do not exist" in found["CPUs"]


def test_the_probe_sees_the_wrong_plugin(slurm):
    need("mpicc.mpich")
    found = doctor("--probe", "--mpicc=mpicc.mpich", "--mpi=pmix", "--nodes=3", status=1)
    assert re.match("FAIL each of the 6 ranks was rank 0 of 1.*pmi2 for MPICH", found["MPI world"])
    assert load_machine("mended.yaml").launch.mpi == "pmi2"


def test_the_probe_sees_wrong_hosts_gpus_and_hardware(slurm):
    # A site's wrapper that swaps the hosts, and lists one GPU four times.
    Path("site-srun").write_text(
        "#!/bin/bash\n"
        f'[[ $1 == --overlap ]] || exec {shutil.which("srun")} "$@"\n'
        'sort -r -o "$SLURM_HOSTFILE" "$SLURM_HOSTFILE"\n'
        'exec srun "${@:1:$#-2}" env CUDA_VISIBLE_DEVICES=0,0,0,0 "${@: -2}"\n'
    )
    Path("site-srun").chmod(0o755)
    node = {
        "sockets": 2,
        "cores_per_socket": 4,
        "threads_per_core": 2,
        "gpu_cores": ["0-3", "0-3", "4-7", "4-7"],
    }
    launch = {"command": str(Path("site-srun").absolute()), "mpi": "pmix"}
    found = doctor(write({"extends": "generic.slurm", "node": node, "launch": launch}), "--probe", status=1)
    assert re.match("FAIL 8 of 9 .* rank 0 was planned on node1, and ran on node2", found["hosts"])
    assert "rank 1 on node1 has CUDA_VISIBLE_DEVICES=0, as rank 0 does" in found["GPUs"]
    if os.cpu_count() < 16:
        assert found["hardware"].startswith("FAIL")


def test_a_refused_probe_shows_slurms_words(slurm):
    found = doctor("--probe", "--batch-option=--constraint=absent", status=1)
    assert re.match("FAIL Slurm refused the job: .*Invalid feature", found["probe job"])
    assert "no partition 'bacth'" in doctor("--queue=bacth", status=1)["batch system"]


def test_the_written_file_runs_and_is_never_overwritten(slurm):
    assert doctor("--write", "cluster.yaml")["machine file"].startswith("ok")
    text = Path("cluster.yaml").read_text()
    assert load_machine("cluster.yaml").batch.queues["batch"].max_nodes == 4
    assert "never overwritten" in ensemble("doctor", "--write", "cluster.yaml", status=2).stderr
    assert Path("cluster.yaml").read_text() == text

    # With its `node` section switched on, it also gives a plan where there is no Slurm.
    write(re.sub(r"^#(node:|  )", r"\1", text, flags=re.MULTILINE), "described.yaml")
    for machine in ("cluster.yaml", "described.yaml"):
        task = {"name": "t", "command": "true", "ranks": 8, "gpus_per_rank": 1}
        product.run({"resource": {"resource": machine, "walltime": 5}, "tasks": [task]})
        assert len({(rank["node"], *rank["gpus"]) for rank in product.tasks()["t"]["ranks"]}) == 8
    assert json.loads(ensemble("plan", "run.yaml", "--json", env=only()).stdout)["nodes"] == 2


@pytest.mark.parametrize("numbering", ["strided", "adjacent"])
def test_a_measured_node_is_written_as_it_is(slurm, numbering):
    real = NodeSpec(
        sockets=2, cores_per_socket=4, threads_per_core=2, cpu_numbering=numbering, numa_per_socket=2,
        cores_per_cache=1, gpu_cores=["6-7", "4-5", "2-3", "0-1"], memory_mb=16000,
    ).topology()  # fmt: skip
    measured = Measured("node1", ProbedNode(real, real.usable_cpus, "nvidia"))
    text = machine_file.extending(Doctor(ResourceDescription(resource="generic.slurm"), None), measured)
    assert load_machine(write(text, "cluster.yaml")).topology() == real


@pytest.mark.parametrize(
    ("programs", "system", "method"),
    [(("bsub", "jsrun"), "lsf", "jsrun"), (("qsub",), "pbs", "mpirun"), (("flux",), "flux", "flux")],
)
def test_a_file_is_written_for_other_batch_systems(programs, system, method):
    doctor("--write", "cluster.yaml", env=only(**dict.fromkeys(programs, "exit 0")))
    machine = load_machine("cluster.yaml")
    assert (machine.batch.system, machine.launch.method) == (system, method)
    assert len(machine.topology().usable_cpus) == os.cpu_count()


@pytest.mark.parametrize("machine", ["ornl.summit", "anl.polaris", "llnl.tuolumne"])
def test_the_probe_goes_through_the_other_batch_systems(site, machine):
    site(machine)
    found = doctor(machine, "--probe", "--project=ABC123", "--mpicc=absent", status=1)
    subjects = ("batch system", "launcher", "probe job", "hosts", "GPUs")
    assert [found[subject][:2] for subject in subjects] == ["ok"] * len(subjects)
    assert found["MPI world"].startswith("warn not tried")


def test_the_file_that_is_written_under_lsf_runs(site):
    site("llnl.lassen", project="P")
    doctor("--write", "cluster.yaml", "--queue=pdebug", status=None)
    wanted = {"resource": "cluster.yaml", "project": "ABC123", "walltime": 5}
    task = {"name": "t", "command": "hostname", "ranks": 2, "ranks_per_node": 1}
    product.run({"resource": wanted, "tasks": [task]})
    assert sorted(product.output(product.tasks()["t"]).split()) == ["cn1", "cn2"]
