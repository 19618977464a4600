"""The stand-ins refuse what the real launchers refuse; without that, passing through them proves little."""

import os
import subprocess

import pytest

from launch_methods.layout import Layout, Slot
from resource_configs.topology import Topology, regular_cores, spread_gpus
from tests.support.launch_harness import recipe
from tests.support.launch_jobs import make_job, standin_variables, until
from tests.support.standins.cluster import SUMMIT

LOGICAL = "cpu_index_using: logical\n"
LINE = "rank: 0 : { host: 1; cpu: {0-3}; gpu: {0} }\n"


@pytest.fixture
def run(tmp_path):
    def run(batch_system, script):
        env = os.environ | standin_variables(tmp_path, batch_system, hardware=SUMMIT)
        env.pop("TMPDIR", None)
        return subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (LOGICAL + LINE.rstrip(), "newline"),
        (LOGICAL + LINE.replace("host: 1", "host: 0"), "launch node"),
        (LOGICAL + LINE.replace("0-3", "168"), "no such cpu"),
        ("cpu_index_using: physical\n" + LINE.replace("0-3", "84"), "no such cpu"),
        (LOGICAL + LINE + LINE.replace("0-3", "4-7"), "multiple resource sets"),
        (LOGICAL + LINE + "rank: 1 : { host: 1; cpu: {4-7}; gpu: {0} }\n", "overlap"),
        (LOGICAL + LINE.replace("gpu: {0}", "gpu: {}"), "cannot parse"),
    ],
)
def test_bad_resource_files(run, tmp_path, text, why):
    (tmp_path / "erf").write_text(text)
    done = run("lsf", "jsrun --erf_input erf true")
    assert done.returncode != 0 and why in done.stderr


@pytest.mark.parametrize(
    ("batch_system", "script", "why"),
    [
        ("lsf", "TMPDIR=/tmp jsrun -n 1 true", "not responding"),
        ("lsf", "jsrun -n 3 -r 2 true", "multiple"),
        ("lsf", "jsrun -n 1 -c 43 true", "cannot be met"),
        ("pbs", "mpiexec -n 2 --hosts node1:2 true", "bare name"),
        ("pbs", "mpiexec -n 2 --map-by=slot true", "unrecognized"),
        ("pbs", "mpiexec -n 7 --ppn 2 true", "Cannot place"),
        ("flux", "flux mini run true", "not a flux command"),
        ("flux", "flux run true", "Unable to connect"),
        ("flux", "flux start flux run -N2 -n1 true", "node count"),
        ("flux", "flux start flux run -n2 --taskmap='manual:[[0,1,3,1]]' true", "taskmap"),
        ("flux", "flux start flux exec --rank=1 true", "invalid --ranks"),
        ("flux", "flux start flux run -N2 -n2 true", "unsatisfiable"),
        ("lsf", "prun --dvm-uri file:none --host node1 -n 1 true", "no DVM"),
    ],
)
def test_bad_command_lines(run, batch_system, script, why):
    done = run(batch_system, script)
    assert done.returncode != 0 and why in done.stderr


def test_pterm_ends_the_dvm(run):
    start = "echo node1 >hosts; prte --hostfile hosts --report-uri uri >log & dvm=$!"
    done = run("lsf", f"{start}; {until('grep -qs ready log')}; pterm --dvm-uri file:uri; wait $dvm")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("smt", [1, 2, 4])
@pytest.mark.parametrize("cgroup", ["y", "n"])
def test_summits_logical_ids_lead_to_the_planned_cpus_and_six_gpus(request, smt, cgroup):
    cores = regular_cores(2, 22, 4)
    summit = Topology(cores, spread_gpus(6, cores), reserved=(21, 43)).at_smt(smt)
    job = make_job(request, "jsrun", summit, SUMMIT)
    job.env |= {"STANDIN_SMT": str(smt), "STANDIN_STEP_CGROUP": cgroup, "TMPDIR": "/tmp"}
    slots = tuple(Slot(summit.cores[core].cpus, (gpu,)) for gpu, core in enumerate((0, 1, 20, 22, 23, 42)))
    show = "echo $JSM_GPU_ASSIGNMENTS $CUDA_VISIBLE_DEVICES $STANDIN_CPUS $ENSEMBLE_CPUS"
    outcome = job.run(recipe(show), Layout.from_nodes([("node2", slots)]))
    cpus = [",".join(map(str, slot.cpus)) for slot in slots]
    assert outcome.lines == [f"{gpu} {0 if cgroup == 'y' else gpu} {c} {c}" for gpu, c in enumerate(cpus)]
