"""The doctor finds a site's troubles in one job, and the machine file that it prints mends them."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from resource_configs.catalog import load_machine
from tests.support import manual, product
from tests.support.doctor_findings import doctor
from tests.support.resources import SLURM
from tests.support.slurm_runs import opened, sweep, wrap
from tests.support.standins.sites import PROJECT
from tests.support.waiting import wait_for

PROBE = ("--probe", "--mpicc=absent")
ACROSS = {"command": "sleep 1", "ranks": 2, "ranks_per_node": 1}
# A Slingshot card has three ids for launches that span nodes, and a step without --network=no_vni holds one.
THREE_IDS = """
[[ $* != *--job-name=* || $* == *no_vni* ]] || {
    for id in 1 2 3 none; do exec 9>>{here}/id.$id; flock -n 9 && break; done
    [[ $id != none ]] || { echo "srun: error: Error configuring interconnect" >&2; exit 1; }
}
"""


def mend():
    return {
        key: value
        for key, value in yaml.safe_load(Path("mended.yaml").read_text()).items()
        if key != "extends"
    }


def refusing(monkeypatch, rules, also_in_dry_runs=True):
    """Puts a site's filter before sbatch. `rules` has its words for each pattern of a header line."""
    lines = ['[[ -f ${!#} ]] && script=$(<"${!#}") || script=$(cat)']
    lines += [] if also_in_dry_runs else ["[[ $1 != --test-only ]] || exit 0"]
    for pattern, words in rules.items():
        lines.append(
            f"! grep -qE '^#SBATCH {pattern}' <<<$script || {{ echo 'sbatch: error: {words}' >&2; exit 1; }}"
        )
    lines.append(f'[[ $1 == --test-only ]] || echo >>{Path.cwd()}/submitted\nreal "$@" <<<$script')
    wrap(monkeypatch, "sbatch", "\n".join(lines))


def srun_with(monkeypatch, text):
    wrap(monkeypatch, "srun", f'{text.replace("{here}", str(Path.cwd()))}\nexec {shutil.which("srun")} "$@"')


def test_one_job_finds_all_kinds_of_trouble_and_its_lines_mend_them(own_slurm, monkeypatch):
    bed = own_slurm(features="cgroups")
    refusing(monkeypatch, {"--no-requeue": "Access/permission denied"})
    no_memory = '[[ $* != *--mem=* ]] || { echo "srun: error: steps may not ask for memory" >&2; exit 1; }'
    srun_with(monkeypatch, no_memory + THREE_IDS)
    machine = {
        "extends": "generic.slurm",
        "setup": ["export PYTHONHOME=/of/another/module"],
        "launch": {"replace_options": {"--gres": "--gres=gpu:1"}},
    }
    found = doctor(product.write(machine, "site.yaml"), *PROBE, "--write=written.yaml", status=1)
    assert Path("submitted").read_text() == "\n"
    assert re.match("FAIL Slurm refuses `--no-requeue`.* Access/permission denied", found["header"])
    assert re.match("FAIL .*steps may not ask for memory", found["launch"])
    assert re.match("FAIL .*cannot start a Python call", found["node's Python"])
    assert re.match("FAIL .*GPU", found["ranks"])
    assert "every rank may open a device of its own" in found["GPU devices"]
    assert mend() == {
        "batch": {"replace_options": {"--no-requeue": None}},
        "launch": {"replace_options": {"--mem": None, "--gres": "--gres={value}"}},
        "network": "slingshot",
        "setup": [*machine["setup"], "unset PYTHONHOME"],
    }
    written, printed = load_machine("written.yaml"), load_machine("mended.yaml")
    assert written.batch.replace_options == printed.batch.replace_options
    assert (written.launch.replace_options, written.network) == (printed.launch.replace_options, "slingshot")

    call = {"command": f"{sys.executable} -c pass"}
    product.run({"resource": SLURM | {"resource": "mended.yaml"}, "tasks": [*4 * [ACROSS], call]})
    product.run({"resource": SLURM | {"resource": "mended.yaml"}, "tasks": sweep(bed, ranks=8)})
    assert opened() == {0, 1, 2, 3}


def test_the_manual_shows_what_is_printed(slurm, monkeypatch):
    refusing(monkeypatch, {"--no-requeue": "Access/permission denied"})
    srun_with(monkeypatch, THREE_IDS)
    printed = product.ensemble("doctor", *PROBE, status=1).stdout
    manual.assert_sample("doctor.md", "FAIL  header", printed)


def test_a_gpu_that_its_variable_names_and_its_cgroup_denies(own_slurm, monkeypatch):
    own_slurm(features="cgroups")
    # The site's srun gives a task's step one GPU, and its ranks the variables of a step with all.
    lie = "CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_GPUS=0,1,2,3"
    changed = f'set -- "${{@:1:$#-2}}" --gres=gpu:1 env {lie} "${{@: -2}}"'
    srun_with(monkeypatch, f"[[ $* != *name=task*rank.sh || $* != *--gres=* ]] || {changed}")
    found = doctor(*PROBE, status=1)
    assert found["GPUs"].startswith("ok")
    assert re.match(
        r"FAIL 6 of 9 .* rank 1 on node1 has CUDA_VISIBLE_DEVICES=1, and may open 1 of the node's 4 GPUs "
        r"\(\S+gpu1: Operation not permitted\)",
        found["GPU devices"],
    )
    assert mend() == {"launch": {"replace_options": {"--gres": "--gpus-per-node=4"}}}


@pytest.mark.parametrize(
    ("rules", "replaced"),
    [
        ({"--mem=": "no memory requests", "--gres": "bad gres"}, {"--mem": None, "--gres": "--gpus-per-node=4"}),
        ({"--no-kill": "denied", "--comment": "denied"}, {"--no-kill": None, "--comment": None}),
    ],
)  # fmt: skip
def test_a_refused_header_is_mended_without_a_job(slurm, monkeypatch, rules, replaced):
    refusing(monkeypatch, rules)
    assert doctor(status=1)["header"].startswith("FAIL Slurm refuses")
    assert mend() == {"batch": {"replace_options": replaced}}
    assert not Path("submitted").exists()
    product.run(
        {"resource": SLURM | {"resource": "mended.yaml"}, "tasks": [{"command": "true", "gpus_per_rank": 1}]}
    )


def test_a_refusal_that_is_not_about_our_options_gets_no_lines(slurm):
    found = doctor("--batch-option=--constraint=absent")
    assert re.match("warn .* with or without Ensemble's own options: .*Invalid feature", found["header"])
    assert not Path("mended.yaml").exists()


@pytest.mark.parametrize(
    ("wrapper", "finding"),
    [
        ('real "$@"', "ok it passes Slurm's dry run. Only --probe"),
        ("echo Job rejected by site policy", "warn .* not confirm .* rejected by site policy Remedy: --probe"),
        ("exit 0", "warn Slurm did not confirm .* no answer Remedy: --probe"),
        (
            '[[ $* != *--test-only* ]] || { echo "unknown option --test-only" >&2; exit 1; }\nreal "$@"',
            "warn it could not be tried without a job.* unknown option --test-only Remedy: --probe",
        ),
    ],
)  # fmt: skip
def test_the_header_passes_only_on_slurms_own_word(slurm, monkeypatch, wrapper, finding):
    wrap(monkeypatch, "sbatch", wrapper)
    assert re.match(finding, doctor()["header"])


def test_a_site_that_wants_an_account_gets_no_all_clear(slurm, monkeypatch):
    needs = "grep -q -e --account <<<$script || { echo 'You must specify an account' >&2; exit 1; }"
    wrap(monkeypatch, "sbatch", f'script=$(cat)\n{needs}\nreal "$@" <<<$script')
    text = product.ensemble("doctor", status=0).stdout
    assert re.search("specify an account Remedy: Name an account .* --project", " ".join(text.split()))
    assert re.match(r"\d warnings? \(.*header\): runs may fail", text.splitlines()[-1])
    assert doctor("--project=ABC")["header"].startswith("ok")


@pytest.mark.parametrize("has_default_memory", [False, True])
def test_the_probe_gives_up_a_job_that_a_limit_holds(own_slurm, has_default_memory):
    # Without a default, a job that names no memory gets all of it, so dropping --mem mends nothing.
    bed = own_slurm(features="accounting", edit="echo DefMemPerCPU=100 >>slurm.conf" * has_default_memory)
    bed.output("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerJob=mem=8000")
    found = doctor(*PROBE, status=1)
    subject = "job's start" if has_default_memory else "probe job"
    assert re.match("FAIL .* QOSMaxMemoryPerJob, so it may never start", found[subject])
    assert not bed.jobs("PENDING")
    if has_default_memory:
        assert found["probe job"].startswith("ok") and mend() == {
            "batch": {"replace_options": {"--mem": None}}
        }
    else:
        assert not Path("mended.yaml").exists()
        assert doctor(*PROBE, "--batch-option=--mem=4000", status=None)["probe job"].startswith("ok")


def test_the_probe_sees_a_job_that_is_smaller_than_planned(slurm, monkeypatch):
    shrink = "-e '/^#SBATCH --(exclusive|.*cpus|ntasks)/d' -e '/^#SBATCH/s/gpu:4/gpu:1/'"
    wrap(monkeypatch, "sbatch", f'[[ ! -f ${{!#}} ]] || sed -E -i {shrink} "${{!#}}"\nreal "$@"')
    found = doctor(*PROBE, status=1)
    assert found["job's cores"].startswith("FAIL the job has 1 core on a node, where it should have 8")
    assert found["job's GPUs"].startswith("FAIL the job has 1 GPU on a node, where it should have 4")


def test_a_header_is_mended_where_only_a_submission_can_tell(site, monkeypatch):
    pbs = site("anl.polaris")
    wrap(
        monkeypatch,
        "qsub",
        '! grep -q "^#PBS -r n" "$1" || { echo "qsub: Request rejected" >&2; exit 1; }\nreal "$@"',
    )
    found = doctor("anl.polaris", *PROBE, f"--project={PROJECT}", status=1)
    assert re.match("FAIL PBS refuses `-r n`.* Request rejected", found["header"])
    assert found["launch"].startswith("ok 4 tasks ran across 2 nodes") and len(pbs.jobs()) == 1
    wanted = {"resource": "mended.yaml", "project": PROJECT, "walltime": 5}
    product.run({"resource": wanted, "tasks": [{"command": "true"}]})


def test_an_interpreter_that_cannot_start_tasks_fails_without_a_job(tmp_path, monkeypatch):
    # It stands for a build that lacks what the worker needs.
    python = own_python(
        tmp_path, monkeypatch, '[[ $* != *" worker "* ]] || { echo "OSError: unavailable" >&2; exit 1; }'
    )
    done = product.finish(product.start(python, "-m", "ensemble", "doctor", "local.localhost", "--probe"), 1)
    assert re.search(
        r"FAIL +interpreter .* cannot start a task: .*unavailable", " ".join(done.stdout.split())
    )
    assert "not submitted" in done.stdout


@pytest.mark.parametrize(("nodes", "words"), [(["node1", "node2"], "in the job"), (["node2"], "on node2")])
def test_an_interpreter_that_nodes_lack(own_slurm, tmp_path, monkeypatch, nodes, words):
    bed, python = own_slurm(), own_python(tmp_path, monkeypatch)
    for node in nodes:
        keeper = (bed.directory / "pids" / node).read_text().split()[0]
        subprocess.run(
            ["nsenter", "-m", "-t", keeper, "mount", "-t", "tmpfs", "x", python.parent], check=True
        )
    done = product.finish(product.start(python, "-m", "ensemble", "doctor", *PROBE), 1)
    said = " ".join(done.stdout.split())
    assert re.search(
        f"FAIL node's Python {python} does not start {words}.*(No such file|not found).* file system that they share",
        said,
    )


def test_ctrl_c_cancels_the_doctors_job(slurm):
    client = product.start(*product.COMMAND, "doctor", *PROBE, "--batch-option=--begin=now+1hour")
    wait_for(slurm.jobs, "the job")
    os.killpg(client.pid, signal.SIGINT)
    product.finish(client, 130)
    assert not slurm.jobs() and os.listdir("sessions") == []


def own_python(tmp_path, monkeypatch, first=""):
    """Returns a Python in a directory of its own, which runs the shell text `first` at each start."""
    python = tmp_path / "python/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/bash\n{first}\nexec -a "$0" {sys.executable} "$@"\n')
    python.chmod(0o755)
    (tmp_path / "python/pyvenv.cfg").write_text(f"home = {Path(sys._base_executable).resolve().parent}\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(product.ROOT), *sys.path]))
    return python
