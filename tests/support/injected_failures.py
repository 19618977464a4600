"""Starts the runs that a test then breaks, and reads how their processes and tasks have ended."""

from pathlib import Path

import psutil

from tests.support import product


def begin(resource, tasks, **more):
    return product.start(
        *product.COMMAND, "run", product.write({"resource": resource, "tasks": tasks, **more})
    )


def here(name):
    return Path(name).absolute()


def pid_in(name):
    return int(product.wait_for_file(name))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ends():
    """By name, each task's state and the kind of its cause."""
    return {name: (t["state"], t["cause"] and t["cause"]["kind"]) for name, t in product.tasks().items()}
