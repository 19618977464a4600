"""Defines `python_envs` as the user writes it."""

import os
from typing import Annotated, Any

from ensemble.workflow.fields import Seconds, Text, Texts
from resource_configs.checkers import BeforeValidator, Limits
from resource_configs.inputs import Input
from resource_configs.mistakes import key_error


class PythonEnv(Input):
    """Names an existing Python environment, or lists the requirements to build one from."""

    path: Text = ""
    """The directory of an existing environment, or the name of a conda environment."""
    requirements: Texts | None = None
    """Lines of a requirements file."""
    python: Text = ""
    """The interpreter to build it from."""
    timeout: Annotated[Seconds, Limits(gt=0)] = 1800

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("path"):
            if extra := sorted(data.keys() & {"requirements", "python", "timeout"}):
                raise key_error(
                    extra[0], "this is for building an environment, and `path` names one; keep one"
                )
        elif data.get("requirements") is None:
            raise key_error("requirements", "give a list of requirements, or the `path` of an environment")
        return data


def _spelt_out(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return {"path": value}
    return {"requirements": value} if isinstance(value, list | tuple) else value


PythonEnvs = dict[str, Annotated[PythonEnv, BeforeValidator(_spelt_out)]]
