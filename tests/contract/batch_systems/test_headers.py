"""The batch header of every shipped machine. `UPDATE_GOLDEN=1` rewrites the golden files; read the diff."""

import os
from pathlib import Path

import pytest

import resource_configs
from ensemble.batch.registry import SYSTEMS
from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from tests.support import product
from tests.support.standins.sites import PROJECT, SITES

GOLDEN = Path(__file__).parent / "golden"
MACHINES = sorted(file.stem for file in Path(resource_configs.__path__[0], "machines").glob("*.yaml"))


def job_on(machine):
    size = {} if machine == "local.localhost" else {"project": PROJECT, "walltime": 45, "nodes": 2}
    document = {"name": "melt", "resource": {"resource": machine, **size}, "tasks": [{"command": "true"}]}
    return resolve(request_from_yaml(Path(product.write(document))), here=False).config.job


@pytest.mark.parametrize("machine", MACHINES)
def test_the_header_is_the_reviewed_one(request, machine):
    if machine == "generic.slurm":
        request.getfixturevalue("slurm")
    job = job_on(machine)
    text = "\n".join(SYSTEMS[job.system].header(job, Path("/scratch/melt/pilot.log"))) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{machine}.txt").write_text(text)
    assert text == (GOLDEN / f"{machine}.txt").read_text()


@pytest.mark.parametrize("machine", SITES)
def test_the_site_takes_the_header(site, machine):
    spool, job = site(machine), job_on(machine)
    spool.switch("hold")
    script, log = Path("job.sh").absolute(), Path("pilot.log").absolute()
    script.write_text("\n".join(SYSTEMS[job.system].header(job, log)) + "\n")
    SYSTEMS[job.system].submit(job, script, log)
    record = spool.jobs()[0].read()
    assert (len(record["hosts"]), record["seconds"]) == (2 + job.launch_node, 45 * 60)
