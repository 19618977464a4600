"""Habits of a user's shell, in whole runs: sourced files, traps, locales and conda."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need, unavailable
from tests.support.resources import for_launcher


@pytest.fixture(params=["fork", "mpirun.openmpi", "mpiexec.hydra", "srun"])
def resource(request):
    return for_launcher(request)


def test_a_task_is_done_only_if_its_command_ran_or_its_entry_says_so(resource, tmp_path):
    Path("exits.sh").write_text("trap 'echo cleaned' EXIT\nexit 0\n")
    Path("execs.sh").write_text("exec true\n")
    exits, execs = f"source {tmp_path}/exits.sh", f"source {tmp_path}/execs.sh"
    cases = {
        "alone": {"pre_exec": [exits]},
        "logged": {"pre_exec": [exits], "sandbox": False},
        "ranks": {"pre_exec": [{1: exits}], "ranks": 2, "command": "sleep 300"},
        "once": {"pre_exec": [execs], "ranks": 2, "exec_scope": "task"},
        "launch": {"pre_launch": [exits], "ranks": 2},
        "meant": {"pre_exec": ["exit 0"], "ranks": 2},
        "trapped": {
            "pre_exec": ["trap 'echo cleaned $?; exit 0' EXIT"],
            "command": "if ((ENSEMBLE_RANK)); then exit 3; fi; sleep 300",
            "post_exec": ["echo post"],
            "ranks": 2,
        },
    }
    tasks = [{"name": name, "command": "echo ran", **fields} for name, fields in cases.items()]
    done = product.run({"resource": resource, "on_failure": "continue", "tasks": tasks}, status=1)

    tasks = product.tasks()
    meant, trapped = tasks.pop("meant"), tasks.pop("trapped")
    assert {(task["state"], task["cause"]["kind"]) for task in tasks.values()} == {("FAILED", "pre_exec")}
    assert "exits.sh, line 2: exit 0" in tasks["alone"]["cause"]["message"]
    assert "`exec` replaces the shell" in tasks["once"]["cause"]["message"]
    assert tasks["ranks"]["cause"]["rank"] == 1
    assert (meant["state"], product.output(meant)) == ("DONE", "")
    assert "meant was skipped" in done.stdout + done.stderr
    assert (trapped["exit_code"], trapped["cause"]["kind"], trapped["cause"]["rank"]) == (3, "exit", 1)
    assert "post\ncleaned 3\n" in product.output(trapped)


def test_a_function_behind_such_a_step_fails_too():
    Path("env.sh").write_text("exit 0\n")
    done = product.script("""
        import os
        from ensemble import Executor

        with Executor(cpus=2) as pool:
            for ranks in ({}, {"ranks": 2}):
                call = pool.options(pre_exec=[f"source {os.getcwd()}/env.sh"], **ranks).submit(os.getpid)
                print(call.exception().kind)
    """)
    assert done.stdout.split()[:2] == ["pre_exec"] * 2


def test_unsetting_the_gpu_variable_in_an_old_style_task_gives_the_warning():
    done = product.script("""
        from ensemble import AppManager, Pipeline, Stage, Task

        task = Task(executable="true", pre_exec=["unset CUDA_VISIBLE_DEVICES"])
        task.cpu_reqs = {"processes": 2, "process_type": None, "threads_per_process": 1, "thread_type": None}
        manager = AppManager()
        manager.workflow = [Pipeline(stages=[Stage(tasks=task)])]
        manager.run()
    """)
    said = done.stdout + done.stderr
    assert "unsets CUDA_VISIBLE_DEVICES" in said and "gpu_visibility: unmanaged" in said


def test_causes_are_found_in_any_language(tmp_path, monkeypatch):
    need("localedef")
    needed = ["/usr/share/i18n/locales/de_DE", "/usr/share/locale/de/LC_MESSAGES/bash.mo"]
    if not all(map(os.path.exists, needed)):
        unavailable("needs the package `locales`, and bash's translations")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"], check=True)
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    monkeypatch.delenv("LANGUAGE", raising=False)
    Path("data").write_text("")
    Path("japanese.sh").write_text("export LANGUAGE=ja\n")
    cases = {
        "plain": {"command": "no-such-solver"},
        "ranks": {"command": "cd . && no-such-solver", "ranks": 2},
        "path": {"command": "/no/such/solver"},
        "prefix": {"command": "no-such-solver", "prefix": "env"},
        "mode": {"command": f"{tmp_path}/data"},
        "french": {"command": "env no-such-solver", "environment": {"LANGUAGE": "fr"}},
        "japanese": {"command": "no-such-solver", "pre_exec": [f". {tmp_path}/japanese.sh"]},
        "files": {"command": "(ulimit -n 8; paste /dev/null{,,,,,,,,})"},
        "status": {"command": "exit 127"},
    }
    tasks = [{"name": name, **fields} for name, fields in cases.items()]
    product.run({"resource": {"resource": "local.localhost", "cpus": 2}, "tasks": tasks}, status=1)

    tasks = product.tasks()
    assert "Kommando nicht gefunden" in Path(tasks["plain"]["stderr"]).read_text()
    causes = {name: task["cause"] for name, task in tasks.items()}
    assert "ulimit -n" in causes.pop("files")["message"]
    assert causes.pop("status")["kind"] == "exit"
    assert {name: cause["kind"] for name, cause in causes.items()} == dict.fromkeys(causes, "not_found")
    assert "chmod +x" in causes["mode"]["message"]


@pytest.mark.parametrize("program", ["conda", "mamba", "micromamba"])
def test_conda_activate_works_without_conda_init(program, tmp_path, monkeypatch):
    if program == "micromamba":
        need(program)
    elif not shutil.which(program):
        pytest.skip(f"{program} is optional, as micromamba takes the same path through the wrapper")
    for directory in ("conda-meta", "etc/conda/activate.d"):
        (tmp_path / "env" / directory).mkdir(parents=True)
    (tmp_path / "env/conda-meta/history").touch()
    (tmp_path / "env/etc/conda/activate.d/own.sh").write_text("export ACTIVATED=yes\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    activate, show = f"{program} activate {tmp_path}/env", "echo $CONDA_PREFIX $ACTIVATED"
    Path("env.sh").write_text(f"set -e\n{activate}\n")
    cases = {
        "entry": {"pre_exec": [activate]},
        "file": {"pre_exec": [f"source {tmp_path}/env.sh"], "exec_scope": "task", "ranks": 2},
        "command": {"command": f"{activate} && {show}"},
        "absent": {"pre_exec": ["PATH=/nowhere; unset CONDA_EXE MAMBA_EXE", activate]},
        "script": {"command": f"bash {tmp_path}/env.sh"},
    }
    tasks = [{"name": name, "command": show, **fields} for name, fields in cases.items()]
    product.run({"resource": {"resource": "local.localhost", "cpus": 2}, "tasks": tasks}, status=1)

    tasks = product.tasks()
    for name in ("absent", "script"):
        message = tasks.pop(name)["cause"]["message"]
        assert "shell.bash hook" in message and "python_env" in message
    for task in tasks.values():
        assert set(product.output(task).splitlines()) == {f"{tmp_path}/env yes"}
