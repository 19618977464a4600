"""Counts what a task asks of the shared file system, since on Lustre that limits the rate of short tasks."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from tests.support import product
from tests.support.needs import need

TASKS = {
    "plain": {"command": "/bin/true"},
    "step": {"command": "/bin/true", "pre_exec": "export A=1"},
    "watched": {"command": "/bin/true", "pre_exec": ". /dev/null"},
    "redirected": {"command": "/bin/true </dev/null >result"},
    "logged": {"command": "/bin/true", "pre_exec": "export A=1", "sandbox": False},
}
IN_MEMORY = Path("/proc/self/fd/200")
# A call with a path: either absolute, or from the directory that strace shows. Others work on open files.
CALL = re.compile(r'^(\d+) +(?!getcwd)(\w+)\((?:AT_FDCWD<([^>]*)>, )?"([^"]+)"', re.MULTILINE)


def test_a_task_makes_only_so_many_calls_on_the_file_system_and_needs_no_taskset():
    need("strace")
    file = product.write({"tasks": [{"name": name, **fields} for name, fields in TASKS.items()]})
    strace = ("strace", "-f", "-y", "--seccomp-bpf", "-e", "trace=%file", "-o", "trace")
    product.finish(product.start(*strace, *product.COMMAND, "run", file))

    paths, programs = defaultdict(list), Counter()
    for pid, call, directory, name in CALL.findall(Path("trace").read_text()):
        paths[pid].append(Path(directory, name))
        programs[name] += call == "execve"

    def count(task):
        """With so few tasks, each has one process from its first file to its program."""
        script = Path(task["sandbox"], f"{task['uid']}.rank.sh")
        (own,) = (each for each in paths.values() if (script if script.exists() else IN_MEMORY) in each)
        return sum(path.is_relative_to(Path.cwd()) for path in own)

    # It makes the sandbox and enters it, and creates its output files and its script. Bash opens that and looks at it.
    counts = {name: count(task) for name, task in product.tasks().items()}
    assert counts == {"plain": 5, "step": 7, "watched": 7, "redirected": 8, "logged": 1}
    assert programs["/bin/true"] == 5 and not any(programs[name] for name in programs if "taskset" in name)
