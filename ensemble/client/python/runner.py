"""Copies the code that runs calls into a session, so that their environment needs neither Ensemble nor cloudpickle."""

import importlib
import shutil
from pathlib import Path

from ensemble.session.directory import Session

_PACKAGES = {"ensemble.functions": "_ensemble_functions", "cloudpickle": "cloudpickle"}
_MAIN = """\
import os
import sys

session = os.path.dirname(os.path.dirname(sys.path[0]))
if sys.argv[1:] == ["warm"]:
    from _ensemble_functions.warm import main
else:
    from _ensemble_functions.alone import main
sys.exit(main(session))
"""


def provide(session: Session) -> None:
    """Gives a session the runner, unless it has one. That suits the job which may be using it."""
    if not (_directory(session) / "__main__.py").exists():
        _copy(_directory(session))


def renew(session: Session) -> None:
    """Replaces the runner, if there is one, for a new job, whose workers may be of a later release."""
    if _directory(session).exists():
        _copy(_directory(session))


def _directory(session: Session) -> Path:
    return session.functions / "runner"


def _copy(directory: Path) -> None:
    for package, name in _PACKAGES.items():
        shutil.rmtree(directory / name, ignore_errors=True)  # An installation's files can be read-only.
        shutil.copytree(importlib.import_module(package).__path__[0], directory / name, dirs_exist_ok=True)
    (directory / "__main__.py").write_text(_MAIN)
