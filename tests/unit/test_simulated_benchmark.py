import subprocess
import sys

from tests.support import product


def test_the_simulated_benchmark_still_fits_the_pilots_classes():
    """It builds them itself. It runs in a process of its own, since it tunes the collector."""
    program = "from benchmarks import simulated; print(simulated.one_gpu_tasks(50, 2)['rate'])"
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=product.ROOT)) > 0
