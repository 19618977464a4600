import subprocess
import sys

from benchmarks import many_jobs
from tests.support import product


def test_the_simulated_benchmark_still_fits_the_pilots_classes():
    """It builds them itself. It runs in a process of its own, since it tunes the collector."""
    program = "from benchmarks import simulated; print(simulated.one_gpu_tasks(50, 2)['rate'])"
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=product.ROOT)) > 0


def test_the_benchmark_of_many_jobs_adds_up_the_tasks_node_hours():
    found = many_jobs.measure(tasks=2, jobs=1, nodes=1, gpus=[8], has_duration=True, longest=120)
    assert 2 * 60 <= found.busy * 3600 <= 2 * 120
    assert found.busy < found.held
    assert found.cut_off == 0
