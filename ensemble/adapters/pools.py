"""Checks the pool that a script gives to an adapter, and takes its options apart."""

import copy
from typing import Any

from ensemble.client.executor.pool import Executor
from ensemble.exceptions import EnTKTypeError


def checked(pool: object, adapter: str) -> Executor:
    """Returns `pool`, or refuses it in the name of `adapter` if it is not one of ours."""
    if not isinstance(pool, Executor):
        raise EnTKTypeError(
            f"{adapter}: expected an ensemble.Executor, not {type(pool).__name__}. "
            f'Write {adapter}(Executor("generic.slurm", nodes=4, walltime=60)).'
        )
    return pool


def without_options(pool: Executor) -> tuple[Executor, dict[str, Any]]:
    """Returns the same pool as `submit_task` needs it, and the task fields that `options` had given it."""
    plain = copy.copy(pool)
    plain._configure({})
    return plain, dict(pool._fields)
