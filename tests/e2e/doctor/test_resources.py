import json

import pytest

from ensemble.views import resources
from resource_configs.catalog import load_machine, machine_names
from tests.support.product import ensemble, write


def test_all_machines_are_listed():
    text = ensemble("resources").stdout
    assert [line.split()[0] for line in text.splitlines()[1:-3]] == machine_names()
    assert [
        machine["name"] for machine in json.loads(ensemble("resources", "--json").stdout)
    ] == machine_names()


def test_one_machine_is_shown_in_full():
    text = " ".join(ensemble("resources", "ornl.frontier").stdout.split())
    for fact in (
        "cores 0-15 x . . . . . . . x . . . . . . . GPU 4 [near 0-7] GPU 5 [near 8-15]",
        "SMT 1 (default), 2",
        "batch (default) 1-91 120 min (2 h) 100 92-183 360 min (6 h) 184-9,472 720 min",
        "srun; at most 100 calls at once",
        "$MEMBERWORK/{project_lower}",
    ):
        assert fact in text


@pytest.mark.parametrize("name", machine_names())
def test_every_machine_fits_80_columns(name):
    machine = load_machine(name)
    text = resources.details(machine, machine.node.topology() if machine.node else None)
    assert text.isascii() and max(map(len, text.splitlines())) <= 80


def test_unconfirmed_facts_are_named():
    text = " ".join(ensemble("resources", "ncar.derecho_gpu").stdout.split())
    assert "These facts are unconfirmed: node.cpu_numbering" in text and "node.gpu_cores: GPU 3 - n" in text
    assert "node.numa_per_socket" not in text
    described = [machine for machine in map(load_machine, machine_names()) if machine.node]
    assert [machine.name for machine in described if not machine.unconfirmed] == []


def test_a_file_and_this_computer_are_shown_too():
    write({"extends": "ornl.frontier", "node": {"reserved_cores": []}}, "mine.yaml")
    assert "64 cores, 8 GPUs" in ensemble("resources", "mine.yaml").stdout
    assert "socket 0" in ensemble("resources", "local.localhost").stdout


def test_an_unknown_machine_gets_a_suggestion():
    assert "ornl.frontier" in ensemble("resources", "ornl.fronteir", status=2).stderr
