import time
from pathlib import Path


def wait_for(condition, what, seconds=60):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


def until(name):
    """Shell text that waits for a file in the test's directory."""
    return f"until [ -e {Path(name).absolute()} ]; do sleep 0.05; done"
