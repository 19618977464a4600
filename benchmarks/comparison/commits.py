"""Installs commits of Ensemble, each in a virtual environment of its own."""

import sys
from pathlib import Path

from comparison.contender import output_of

ROOT = Path(__file__).resolve().parents[2]


def install(commit: str, environments: Path) -> Path:
    """Returns a directory that has the commit's files, and in `.venv` its installation."""
    tree = environments / output_of("git", "-C", ROOT, "rev-parse", commit).strip()
    if not (tree / "installed").exists():
        tree.mkdir(parents=True, exist_ok=True)
        output_of("git", "-C", ROOT, "archive", "-o", tree / "files.tar", commit)
        output_of("tar", "-x", "-f", tree / "files.tar", "-C", tree)
        output_of(sys.executable, "-m", "venv", tree / ".venv")
        output_of(tree / ".venv/bin/pip", "install", tree)
        (tree / "installed").touch()
    return tree
