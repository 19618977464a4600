"""The batch header of every shipped machine. `UPDATE_GOLDEN=1` rewrites the golden files; read the diff."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

import resource_configs
from ensemble.batch.registry import SYSTEMS
from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from tests.support import product
from tests.support.standins.sites import PROJECT, SITES

GOLDEN = Path(__file__).parent / "golden"
MACHINES = sorted(file.stem for file in Path(resource_configs.__path__[0], "machines").glob("*.yaml"))


# machine: the keys that it needs, and the pretended site with its rules
SHARING = {
    "ncsa.delta": ({}, None, {}),
    "csc.lumi": ({"queue": "small-g"}, None, {}),
    "ncar.derecho_gpu": ({"queue": "develop"}, "ncar.derecho_gpu", {}),
    "llnl.tuolumne": ({}, "llnl.tuolumne", {}),
    "plain-lsf.yaml": ({}, "llnl.lassen", {"launch_node": False, "project": None}),
}
PLAIN_LSF = """\
batch: {system: lsf}
launch: {method: mpirun}
node: {cores_per_socket: 32, gpu_cores: [0-15, 16-31], memory_mb: 128000}
"""


def job_on(machine, **keys):
    size = {} if machine == "local.localhost" else {"project": PROJECT, "walltime": 45, "nodes": 2}
    document = {
        "name": "melt",
        "resource": {"resource": machine, **size, **keys},
        "tasks": [{"command": "true"}],
    }
    return resolve(request_from_yaml(Path(product.write(document))), here=False).config.job


def reviewed_header(job, name):
    """Returns the job's header, after checking it against the golden file."""
    text = "\n".join(SYSTEMS[job.system].header(job, Path("/scratch/melt/pilot.log"))) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{name}.txt").write_text(text)
    assert text == (GOLDEN / f"{name}.txt").read_text()
    return text


@pytest.mark.parametrize("machine", MACHINES)
def test_the_header_is_the_reviewed_one(request, machine):
    if machine == "generic.slurm":
        request.getfixturevalue("slurm")
    reviewed_header(job_on(machine), machine)


@pytest.mark.parametrize("machine", SITES)
def test_the_site_takes_the_header(site, machine):
    spool, job = site(machine), job_on(machine)
    spool.switch("hold")
    script, log = Path("job.sh").absolute(), Path("pilot.log").absolute()
    script.write_text("\n".join(SYSTEMS[job.system].header(job, log)) + "\n")
    SYSTEMS[job.system].submit(job, script, log)
    record = spool.jobs()[0].read()
    assert (len(record["hosts"]), record["seconds"]) == (2 + job.launch_node, 45 * 60)


@pytest.mark.parametrize("machine", SHARING)
def test_the_header_for_part_of_a_node_is_the_reviewed_one(site, machine):
    keys, pretended, rules = SHARING[machine]
    Path("plain-lsf.yaml").write_text(PLAIN_LSF)
    job = job_on(machine, nodes=None, exclusive=False, cpus=8, gpus=1, memory="16G", **keys)
    job = replace(job, mark="ensemble-1-melt", min_minutes=10)
    text = reviewed_header(job, f"shared.{machine.removesuffix('.yaml')}")
    if pretended:
        spool = site(pretended, **rules)
        spool.switch("hold")
        Path("job.sh").write_text(text)
        SYSTEMS[job.system].submit(job, Path("job.sh").absolute(), Path("pilot.log").absolute())
        assert len(spool.jobs()[0].read()["hosts"]) == 1
