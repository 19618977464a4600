"""The pilot and its workers start whatever the user's shell, modules and paths are like, and on the nodes that work."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.resources import SLURM
from tests.support.slurm_runs import wrap

ACROSS = {"name": "across", "command": "echo $ENSEMBLE_NODE", "ranks": 2, "ranks_per_node": 1}


def on_node(bed, node, text):
    """Runs shell text with the node's own mounts and host name."""
    need("nsenter")
    keeper = (bed.directory / "pids" / node).read_text().split()[0]
    subprocess.run(["nsenter", "--mount", "--uts", "-t", keeper, "sh", "-ec", text], check=True)


@pytest.mark.parametrize("driver", ["srun -n1 --mpi=pmix", "mpirun.openmpi -n 1"])
def test_tasks_are_no_ranks_of_the_launch_that_started_the_client(slurm, allreduce, driver):
    tasks = [{"command": str(allreduce("openmpi")), "ranks": ranks} for ranks in (1, 1, 2)]
    document = product.write({"resource": {"resource": "generic.slurm", "mpi": "pmix"}, "tasks": tasks})
    command = f"{driver} {shlex.join(product.COMMAND)} run {document}; echo $? >status"
    slurm.output("sbatch", "-N2", "--exclusive", "-o", "job.out", "--wrap", command)
    assert product.wait_for_file("status") == "0\n", Path("job.out").read_text()


def test_exported_shell_options_and_what_setup_does_to_its_shell_change_nothing(slurm, monkeypatch):
    monkeypatch.setenv("SHELLOPTS", "errexit:nounset:noclobber")
    setup = ["set -eu; export SHELLOPTS", "trap 'echo cleaned >$OLDPWD/cleaned' EXIT"]
    product.run({"resource": SLURM | {"setup": setup}, "tasks": [ACROSS, {"command": "false; true"}]})
    assert product.wait_for_file("cleaned")
    assert next(Path("sessions").glob("*/jobs/1/exit")).read_text() == "0\n"


@pytest.mark.parametrize("line", ["source ./env.sh", "exec bash --norc"])
def test_a_setup_line_that_ends_the_script_is_named(slurm, line):
    product.write("exit 0\n", "env.sh")
    done = product.run({"resource": SLURM | {"setup": [line]}, "tasks": [ACROSS]}, status=1)
    assert f"the job's script ended in this setup line: {line}" in done.stdout


def test_setup_can_activate_an_environment_without_the_shell_hook(slurm, tmp_path):
    need("micromamba")
    (tmp_path / "env/conda-meta").mkdir(parents=True)
    resource = SLURM | {"setup": [f"micromamba activate {tmp_path}/env"]}
    product.run({"resource": resource, "tasks": [{"name": "where", "command": "echo $CONDA_PREFIX"}]})
    assert product.output(product.tasks()["where"]) == f"{tmp_path}/env\n"


def test_of_several_ranks_that_start_the_client_only_the_first_runs(slurm):
    task = {"command": f"echo ran >>{Path.cwd()}/runs"}
    document = product.write({"resource": "generic.slurm", "tasks": [task]})
    command = f"srun {shlex.join(product.COMMAND)} run {document}; echo $? >status"
    slurm.output("sbatch", "-N1", "-n2", "-c2", "-o", "job.out", "--wrap", command)
    product.wait_for_file("status")
    assert Path("runs").read_text() == "ran\n"
    assert "rank 1 of a launch" in Path("job.out").read_text()


def test_a_run_in_the_shell_of_salloc_uses_that_allocation(slurm):
    document = product.write({"resource": {"resource": "generic.slurm", "mpi": "pmix"}, "tasks": [ACROSS]})
    slurm.output("salloc", "-w", "node[2-3]", "-N2", *product.COMMAND, "run", document)
    assert sorted(product.output(product.tasks()["across"]).split()) == ["node2", "node3"]


def test_a_python_that_needs_its_module_starts_after_setup_has_unloaded_it(slurm, monkeypatch, tmp_path):
    python = tmp_path / "module/bin/python"
    python.parent.mkdir(parents=True)
    # It stands for one whose libpython the loader cannot find, and is its own `sys.executable`.
    python.write_text(
        "#!/bin/bash\n"
        "[[ :$LD_LIBRARY_PATH: == *:/module/lib:* ]] || { echo libpython.so: cannot open; exit 127; }\n"
        f'exec -a "$0" {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    (tmp_path / "module/pyvenv.cfg").write_text(f"home = {Path(sys._base_executable).resolve().parent}\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(product.ROOT), *sys.path]))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/module/lib")
    resource = SLURM | {"setup": ["export LD_LIBRARY_PATH=/of/setup"]}
    script = f"""
        import sys
        from ensemble import AppManager, Pipeline, Stage, Task
        assert sys.executable == {str(python)!r}
        stage, pipeline = Stage(), Pipeline()
        stage.add_tasks([Task(name=f"n{{n}}", executable="echo $LD_LIBRARY_PATH", ranks=n) for n in (1, 2)])
        stage.add_tasks([Task(name="plain", executable="printenv LD_LIBRARY_PATH")])
        stage.add_tasks([Task(name=f"call{{n}}", function=print, ranks=n) for n in (1, 2)])
        pipeline.add_stages(stage)
        manager = AppManager()
        manager.resource_desc, manager.workflow = {resource!r}, [pipeline]
        manager.run()
    """
    product.finish(product.start(python, product.write(script, "script.py")))
    tasks = product.tasks()
    assert {task["state"] for task in tasks.values()} == {"DONE"}
    assert {line for name in ("n1", "n2", "plain") for line in product.output(tasks[name]).split()} == {
        "/of/setup"
    }


def test_a_folder_that_is_a_link_only_on_the_login_node(own_slurm, monkeypatch, tmp_path):
    bed = own_slurm()
    real, typed = tmp_path / "gpfs/project", tmp_path / "mounts/project"
    real.mkdir(parents=True)
    typed.parent.mkdir()
    typed.symlink_to(real)
    for node in ("node1", "node2"):
        mounts = f"mount -t tmpfs x {typed.parent}; mkdir {typed}; mount --bind {real} {typed}"
        mounts += f"; mount -t tmpfs x {real.parent}"
        on_node(bed, node, mounts)
    monkeypatch.chdir(typed)
    monkeypatch.setenv("PWD", str(typed))
    product.write(f"#!/bin/sh\ntest -e {typed}/mended\n", "check.sh")
    Path("check.sh").chmod(0o755)
    product.run({"resource": SLURM, "tasks": [ACROSS, {"command": "./check.sh"}]}, status=1)
    assert product.tasks()["across"]["state"] == "DONE"
    Path("mended").touch()
    product.ensemble("resume", "last", "--retry-failed")
    product.write("def double(x):\n    return 2 * x\n", "beside.py")
    product.script(f"""
        import beside, ensemble
        with ensemble.Executor(**{SLURM!r}) as pool:
            assert pool.submit(beside.double, 2).result() == 4
    """)


def test_ranks_meet_where_slurms_names_for_the_nodes_do_not_resolve(own_slurm):
    bed = own_slurm()
    for number in (1, 2):
        on_node(bed, f"node{number}", f"hostname host{number}")
    (bed.directory / "etc/hosts").write_text("127.0.0.1 localhost controller host1 host2 node2\n")
    task = ACROSS | {"command": "getent ahosts $MASTER_ADDR"}
    product.run({"resource": SLURM, "tasks": [task]})
    assert product.output(product.tasks()["across"]).startswith("127.0.0.1")


@pytest.mark.parametrize("how", ["its worker cannot start", "its slurmd is gone", "srun names no node"])
def test_a_node_that_refuses_the_workers_is_left_out(own_slurm, monkeypatch, how):
    setup, edit = [], "sed -i s/SlurmdTimeout=5/SlurmdTimeout=300/ slurm.conf"
    if how == "its worker cannot start":
        edit = "printf '#!/bin/sh\\n[ $SLURMD_NODENAME != node3 -o -z \"$SLURM_STEP_ID\" ]\\n' >prolog; chmod +x prolog"
        edit += "; echo TaskProlog=$PWD/prolog >>slurm.conf"
    bed = own_slurm(4, edit=edit)
    if how == "its slurmd is gone":
        setup = [f"{shlex.quote(str(product.ROOT))}/tests/testbed/slurm-testbed crash {bed.directory} node3"]
    elif how == "srun names no node":
        hosts = 'hosts=node3; for word; do [[ $word != --nodelist=* ]] || hosts=$(<"${word#*=}"); done'
        refuse = '[[ $* != *name=workers* || $hosts != *node3* ]] || { echo "srun: error: no" >&2; exit 1; }'
        wrap(monkeypatch, "srun", f'{hosts}\n{refuse}\nexec {shutil.which("srun")} "$@"')
    done = product.run({"resource": SLURM | {"nodes": 4, "setup": setup}, "tasks": [ACROSS | {"ranks": 3}]})
    assert sorted(product.output(product.tasks()["across"]).split()) == ["node1", "node2", "node4"]
    assert "Left out 1 node with no worker: node3" in done.stderr


def test_a_refused_step_gives_the_machine_file_that_mends_it(slurm, monkeypatch):
    refuse = '[[ $* != *--mem=* ]] || { echo "srun: error: memory requests are not allowed" >&2; exit 1; }'
    wrap(monkeypatch, "srun", f'{refuse}\nexec {shutil.which("srun")} "$@"')
    product.run({"resource": SLURM, "tasks": [ACROSS]}, status=1)
    message = product.inspect()["cause"]["message"]
    assert "memory requests are not allowed" in message
    assert "This may concern `--mem=0`" in message
    machine = product.write(message[message.index("    extends:") :], "site.yaml")
    product.run({"resource": SLURM | {"resource": machine}, "tasks": [ACROSS]})


def test_a_cluster_with_slingshot_is_recognised(slurm, monkeypatch):
    wrap(monkeypatch, "scontrol", 'real "$@" | sed "/^SwitchType/s/=.*/= switch\\/hpe_slingshot/"')
    wrap(monkeypatch, "srun", f'echo "$*" >>{Path.cwd()}/calls\nexec {shutil.which("srun")} "$@"')
    product.run({"resource": SLURM, "tasks": [ACROSS]})
    steps = [line for line in Path("calls").read_text().splitlines() if "--job-name" in line]
    assert ["--network=no_vni" in line for line in steps] == [True, False]
