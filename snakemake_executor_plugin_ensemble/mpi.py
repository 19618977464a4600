"""Finds a rule's calls of launchers, and makes the task in which those calls start ranks that Ensemble has placed.

The rule itself runs once, as the task's driver, with `launcher.py` in place of each launcher.
"""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from posixpath import basename
from shlex import join, quote
from typing import Any

from ensemble.workflow.yaml.shellscan import outline
from launch_methods import driver
from launch_methods.base import BASH
from launch_methods.environment import LEVEL_ZERO_VARIABLE, NO_LEVEL_ZERO_DEVICE
from snakemake_executor_plugin_ensemble import launcher
from snakemake_executor_plugin_ensemble.launcher import CALL_VARIABLE, DRIVER_VARIABLE, NAMES, Call

_LAUNCHER = re.compile(rf"({'|'.join(NAMES)})(\.(openmpi|mpich|hydra))?")
_WRAPPERS = {"time", "env", "timeout", "nice", "nohup", "stdbuf", "exec"}
_NO_GPUS = f"export CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES= {LEVEL_ZERO_VARIABLE}={NO_LEVEL_ZERO_DEVICE}"


def calls_in(text: str) -> list[Call]:
    """Returns the calls in shell text that start a program. Raises `ValueError` for one that cannot be carried out."""
    if not _LAUNCHER.search(text):
        return []
    found, calls = outline(text), []
    for command in found.commands:
        words = [word.text for word in command.call]
        may_be_it = words if words and basename(words[0]) in _WRAPPERS else words[:1]
        at = next((at for at, word in enumerate(may_be_it) if _LAUNCHER.fullmatch(basename(word))), None)
        if at is not None and (call := launcher.parse(words[at:])).command:
            calls.append(call)
    return calls + [call for _, code in found.code for call in calls_in(code)]


def as_driver(text: str, launchers: Iterable[str], folder: Path) -> str:
    """Returns shell text that runs `text` with stand-ins for the usual launchers and for these, made in `folder`."""
    names = sorted({*NAMES, *map(basename, launchers)})
    folder.mkdir(exist_ok=True)
    for name in names:
        if not (path := folder / name).exists():
            python = join([sys.executable, "-I", "-S", launcher.__file__, str(path)])
            path.write_text(f'#!{BASH}\nexec {python} "$@"\n')
            path.chmod(0o700)
    return "\n".join(
        [
            # The functions hold after `module load` and `conda activate`, and PATH behind `time` or in Python.
            f'export PATH={quote(str(folder))}:"$PATH"',
            *(f'{name}() {{ {quote(str(folder / name))} "$@"; }}' for name in names),
            f"export -f {' '.join(names)}",
            _NO_GPUS,  # Those beside the pilot are other rules'.
            text,
        ]
    )


def task_fields(argv: Iterable[str]) -> dict[str, Any]:
    """Returns the fields of the task whose driver is this command."""
    return {
        "pre_launch": [driver.entry(join(argv), DRIVER_VARIABLE, CALL_VARIABLE)],
        "executable": join([BASH, "-c", f'eval "${{{CALL_VARIABLE}:?the launcher has not passed it on}}"']),
    }
