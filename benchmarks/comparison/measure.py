"""One checked run of one contender."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from comparison.contender import Contender, Failure, expect, last_line
from comparison.sealed import Timing, plain_environment, read_timing, seal
from comparison.work import OUTPUT, SET_UP, SET_UP_TEXT, Work


class TimedOut(Failure):
    """A command has been stopped at its time limit."""


@contextmanager
def _directory(contender: Contender, scratch: Path) -> Iterator[Path]:
    """A new directory, which is kept only if the run in it fails."""
    directory = Path(tempfile.mkdtemp(prefix=f"{contender.name}-", dir=scratch))
    kept = False
    try:
        yield directory
    except Failure as failure:
        kept = True
        raise Failure(f"{failure} (see {directory})") from None
    finally:
        if not kept:
            shutil.rmtree(directory, ignore_errors=True)


def timed(
    command: Sequence[str], directory: Path, own_variables: Mapping[str, str], timeout: float
) -> Timing:
    """Runs a command sealed in `directory`, and raises `Failure` unless it exits with 0."""
    log, result = directory / "log", directory / "timing.json"
    result.unlink(missing_ok=True)
    argv = seal(command, result)
    variables = {**plain_environment(directory), **own_variables}
    with log.open("wb") as file:
        try:
            subprocess.run(
                argv, cwd=directory, env=variables, stdout=file, stderr=file, timeout=timeout, check=False
            )
        except subprocess.TimeoutExpired:
            raise TimedOut(f"not finished after {timeout:g} s") from None
    timing = read_timing(result)
    if timing is None or timing.status != 0:
        what = f"exit status {timing.status}" if timing else "not started"
        raise Failure(f"{what}: {last_line(log.read_text(errors='replace'))}")
    return timing


def _run(contender: Contender, setup: str, work: Work, directory: Path, timeout: float) -> float:
    (directory / OUTPUT).mkdir()
    (directory / SET_UP).write_text(SET_UP_TEXT)
    timing = timed(contender.command(work, setup, directory), directory, contender.variables(), timeout)
    if timing.forks < work.tasks and not work.detached:
        raise Failure(f"only {timing.forks} processes were started for {work.tasks} tasks")
    contender.check(work, directory)
    return timing.seconds


def measure(contender: Contender, setup: str, work: Work, scratch: Path, timeout: float) -> float:
    """The seconds from the command's start to its exit."""
    with _directory(contender, scratch) as directory:
        return _run(contender, setup, work, directory, timeout)


def audit(contender: Contender, setup: str, work: Work, scratch: Path, timeout: float) -> None:
    """An untimed run, which also warms the caches. /bin/true leaves no trace, so a witness takes its place.

    It shows that the set-up runs every task once, and no more at a time than there are slots. Shell text has to run
    in a directory of its own, and to have its effect.
    """
    if work.detached:
        measure(contender, setup, work._replace(tasks=min(work.tasks, 10)), scratch, timeout)
        return
    width = 1 if work.chain else min(work.slots, work.tasks)
    tasks = min(work.tasks, 3 * width)
    with _directory(contender, scratch) as directory:
        witness, trace = directory / "witness", directory / "trace"
        seen = directory / "seen"
        witness.write_text(
            f"#!/bin/sh\necho 1 >>'{trace}'\nsleep 0.5\necho -1 >>'{trace}'\n"
            f"echo \"$A:$(pwd -P)\" >>'{seen}'\necho witness\n"
        )
        witness.chmod(0o755)
        trace.touch()
        _run(contender, setup, work._replace(tasks=tasks, program=str(witness)), directory, timeout)
        changes = [int(word) for word in trace.read_text().split()]
        expect("tasks seen to end", changes.count(-1), tasks)
        if (peak := max(accumulate(changes))) > width:
            raise Failure(f"{peak} tasks ran at a time instead of {width}")
        variables, _, places = zip(
            *(line.partition(":") for line in seen.read_text().splitlines()), strict=True
        )
        expect("tasks with the variable", variables.count("1"), tasks if work.pre_exec else 0)
        if work.is_shell_text:
            expect("directories", len(set(places)), tasks)
        texts = [file.read_text() for file in contender.results(directory)]
        expect("redirected outputs", texts.count("witness\n"), tasks if work.redirected else 0)
