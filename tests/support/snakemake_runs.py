"""Runs Snakemake as a user does, in the test's directory."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import unavailable

COMMAND = (sys.executable, "-m", "snakemake", "--scheduler", "greedy")
ON_SLURM = ("--ensemble-resource", "generic.slurm", "--ensemble-walltime", "10")


def need_snakemake():
    if sys.version_info < (3, 11):
        pytest.skip("Snakemake 9 needs Python 3.11")
    if not find_spec("snakemake_interface_executor_plugins"):
        unavailable("needs the Python package snakemake")


@pytest.fixture
def snakemake_is_there(tmp_path, monkeypatch):
    need_snakemake()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def start(snakefile, *options):
    if snakefile:
        product.write(snakefile, "Snakefile")
    return product.start(*COMMAND, "--executor", "ensemble", "--jobs", "20", *options)


def run(snakefile, *options, status=0):
    """Returns what it has printed."""
    done = product.finish(start(snakefile, *options), status)
    assert status or "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def words(name):
    return Path(name).read_text().split()
