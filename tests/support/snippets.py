"""Runs the manual's code blocks as a reader would, in order and in the current directory.

Shell and Python are executed. A YAML workflow is run if it is for this computer, and planned if not. A block that has a
file name is only written, if another block uses that file. Each line of a `text` block has to have been printed.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import yaml

from ensemble.workflow.yaml import reader
from tests.support import product

EXEMPT = {
    r"\b(git clone|pip install|micromamba create)\b": "needs the network; .ci/installs checks the installation",
    r"\bpytest\b|^\.ci/run\b": "runs these tests",
    r"\bbenchmarks[/.]": "takes minutes, and needs an idle machine",
    r"^export \w+_URL=.*\.example\.org": "names a server that does not exist; the test has its own MongoDB",
}
"""The shell lines that are left out, and why."""

# The test bed claims 16 CPUs per node, and the probe rightly fails on a computer with fewer.
MAY_FAIL = {"ensemble doctor --probe --write cluster.yaml"}

_SHELL = ("sh", "bash")


def activate(monkeypatch):
    """Puts this Python and its `ensemble` first on PATH."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def program(name, text="echo 1"):
    """Writes a shell script that stands in for one of the reader's programs."""
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)


def run(blocks, not_printed=(), is_measured=False):
    """Returns all that the blocks have printed.

    `not_printed` has the starts of `text` blocks that are not to be compared. With `is_measured`, the others
    may have other decimals than the output.
    """
    everything, latest = "", ""
    for block in blocks:
        print(f"the block at line {block.line}")
        if block.language != "text":
            others = "".join(each.text for each in blocks if each.file != block.file)
            latest = _run_block(block, is_used=bool(block.file) and block.file in others)
            everything += latest
        elif not block.text.startswith(tuple(not_printed)):
            assert unprinted(block.text, latest, is_measured) == [], latest
    return everything


def _run_block(block, is_used):
    if block.language in _SHELL:
        return run_shell(block.text)
    if block.language == "yaml":
        return _run_yaml(product.write(block.text, block.file or f"line-{block.line}.yaml"), is_used)
    assert block.language == "python", "a block has to be sh, python, yaml, or text for output"
    name = product.write(block.text, block.file or f"line_{block.line}.py")
    return "" if is_used else _printed(product.finish(product.start(sys.executable, name)))


def run_shell(text):
    """Runs the lines in one bash, which stops at the first that has another status than the page gives.

    As in the reader's terminal, a `cd` lasts.
    """
    script = ["set -o pipefail"]
    for line in text.replace("\\\n", "").splitlines():
        command = re.split(r"(?:^|\s+)# ", line)[0]
        if command and not any(re.search(pattern, command) for pattern in EXEMPT):
            stated = re.search(r"# exits with (\d+)", line)
            wanted = stated[1] if stated else "[01]" if command in MAY_FAIL else "0"
            script += [line, f'[[ $? == {wanted} ]] || {{ echo "after line $LINENO" >&2; exit 99; }}']
    with tempfile.NamedTemporaryFile("r") as place:
        done = product.finish(product.start("bash", "-v", "-c", "\n".join([*script, f"pwd >{place.name}"])))
        os.chdir(place.read().rstrip("\n"))
    return _printed(done)


def _run_yaml(name, is_used):
    document = yaml.safe_load(Path(name).read_text())
    if document.keys() & {"extends", "batch"}:
        return _printed(product.ensemble("resources", name))
    if is_used:
        return ""
    if "python_envs" in document:  # Going further would install them.
        assert reader.read(Path(name)).workflow.pipelines
        return ""
    return _printed(product.ensemble("plan" if "resource" in document else "run", name))


def _printed(done):
    return done.stdout + done.stderr


def unprinted(text, output, is_measured=False):
    """Returns the lines of a sample that are not in the output. In the sample, `...` stands for any text."""

    def pattern(line):
        exact = ".*".join(map(re.escape, line.split("...")))
        # A longer number widens its column.
        return (
            re.sub(r"(\\ )+", " +", re.sub(r"\d+\\\.\d{3,}", r"[\\d.e-]+", exact)) if is_measured else exact
        )

    lines = (line for line in text.splitlines() if line.strip() not in ("", "[...]"))
    return [line for line in lines if not re.search(f"^{pattern(line)}$", output, re.MULTILINE)]
