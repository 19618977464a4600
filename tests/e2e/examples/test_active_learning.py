"""Runs examples/active_learning on real Slurm, with real LAMMPS and scikit-learn."""

import sys
from pathlib import Path

import pytest

import ensemble
from tests.support import product, slurm_runs
from tests.support.needs import need, need_modules
from tests.support.waiting import until

# Where the equation of state of Johnson, Zollweg and Gubbins (1993) gives a pressure of 3 at a temperature of 2.
PUBLISHED_DENSITY = 0.697


def test_the_loop_finds_the_published_density_and_waits_for_no_round(slurm, monkeypatch):
    need("lmp")
    need_modules("sklearn")
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")  # The bed has fewer CPUs than it claims.
    # The first run lasts until the last has begun, so a loop with any barrier would never end.
    last = Path("last").absolute()
    hold = f'case $ENSEMBLE_TASK in */md-1) {until(last)};; */md-12) touch {last};; esac\nreal "$@"'
    slurm_runs.wrap(monkeypatch, "lmp", hold)
    script = product.ROOT / "examples/active_learning/learn.py"
    done = product.finish(product.start(sys.executable, script, "generic.slurm"))
    assert float(done.stdout.split()[-1]) == pytest.approx(PUBLISHED_DENSITY, abs=0.02)

    session = product.inspect()
    assert (session["state"], len(session["jobs"]), len(session["tasks"])) == ("DONE", 1, 12)
    assert all("on 2 procs" in product.output(task) for task in session["tasks"])
    rows = ensemble.results("last")
    # The first runs span the range, and the last have learnt where to look.
    first, latest = [row["density"] for row in rows[:4]], rows[-3:]
    assert max(first) - min(first) > 0.7
    assert [row["pressure"] for row in latest] == pytest.approx([3] * 3, rel=0.25)
