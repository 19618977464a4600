import os

import pytest

from ensemble import Executor
from tests.support.needs import unavailable


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """Two CPUs and two GPUs, for the tests that leave a pool as they found it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "ENSEMBLE_", "OMP_"))]:
            patch.delenv(name)
        patch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
        patch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
        patch.chdir(tmp_path_factory.mktemp("pool"))
        made = Executor(cpus=2, gpus=2, idle_timeout=7200)  # Other tests can come between two of these.
        made.submit(int).result()
    yield made
    made.shutdown(cancel_futures=True)


@pytest.fixture
def need_module():
    from importlib.util import find_spec

    def need(name):
        if find_spec(name) is None:
            unavailable(f"needs {name}: pip install '.[test-ml]'")

    return need


@pytest.fixture
def gate(tmp_path):
    """A function that says that it has started, and returns when the test calls `gate.open()`."""
    directory = str(tmp_path)

    def held(name="started"):
        import time

        with open(f"{directory}/.{name}", "w") as stream:
            stream.write(str(os.getpid()))
        os.rename(stream.name, f"{directory}/{name}")
        while not os.path.exists(f"{directory}/open"):
            time.sleep(0.01)
        return name

    held.open = lambda: open(f"{directory}/open", "w").close()
    yield held
    held.open()
