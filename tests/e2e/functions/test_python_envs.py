"""`python_envs`, against an index on loopback."""

import base64
import contextlib
import http.server
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import psutil
import pytest

from ensemble import AppManager, Executor, Pipeline, Stage, Task
from ensemble.client.python.env_build import Build, redact
from ensemble.exceptions import InputError
from tests.support import product

WHEEL = "tinypkg-1.0-py3-none-any.whl"
SECRET = "made-up-password"


def wheel():
    files = {
        "tinypkg.py": "ANSWER = 42\nclass Oops(Exception): pass\ndef main(): print('tool', ANSWER)\n",
        "tinypkg-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tinypkg\nVersion: 1.0\n",
        "tinypkg-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tinypkg-1.0.dist-info/entry_points.txt": "[console_scripts]\ntinytool = tinypkg:main\n",
        "tinypkg-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.set()
        self.server.answering.wait()
        expected = "Basic " + base64.b64encode(f"someone:{SECRET}".encode()).decode()
        body = wheel() if self.path.endswith(".whl") else f'<a href="{WHEEL}">{WHEEL}</a>'.encode()
        self.send_response(200 if self.headers["Authorization"] == expected else 401)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def index(monkeypatch, tmp_path):
    """It wants a password, and pip's configuration file has one. No other index is asked."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index)
    server.asked, server.answering, server.handle_error = (
        threading.Event(),
        threading.Event(),
        lambda *_: None,
    )
    server.answering.set()
    server.url = f"http://127.0.0.1:{server.server_port}/simple"
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with_password = server.url.replace("//", f"//someone:{SECRET}@")
    settings = f"index-url = {with_password}\nextra-index-url =\nproxy =\nno-cache-dir = true\n"
    (tmp_path / "pip.conf").write_text(f"[global]\n{settings}[install]\n{settings}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("ENSEMBLE_PYTHON_ENVS", str(tmp_path / "envs"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.answering.set()
    server.shutdown()
    server.server_close()


def study(env, **more):
    return {
        "python_envs": {"tiny": env},
        "tasks": [{"name": "t", "command": "tinytool", "python_env": "tiny"}],
        **more,
    }


def test_an_environment_is_built_once_for_commands_and_functions(index):
    first = product.run(study(["tinypkg"]))
    assert (
        "python_env tiny: Successfully installed tinypkg-1.0" in first.stderr and SECRET not in first.stderr
    )
    assert product.output(product.tasks()["t"]) == "tool 42\n"
    assert not [
        file for file in Path().glob("[se]*/**/*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ]
    index.asked.clear()

    def look():
        import importlib.util

        import tinypkg

        return tinypkg.ANSWER, importlib.util.find_spec("msgspec"), sys.prefix

    def fail():
        import tinypkg

        raise tinypkg.Oops("only there")

    with Executor(python_envs={"other-name": ["tinypkg"]}) as pool:
        answer, msgspec, prefix = pool.options(python_env="other-name").submit(look).result()
        assert "raised Oops: only there" in str(
            pool.options(python_env="other-name").submit(fail).exception()
        )
        assert type(pool.submit(look).exception()) is ModuleNotFoundError
    assert (answer, msgspec) == (42, None) and prefix.startswith(os.path.abspath("envs"))
    assert not index.asked.is_set()


def test_an_index_that_never_answers_fails_at_the_time_limit(index, slurm):
    index.answering.clear()
    job = {"resource": "generic.slurm", "nodes": 1, "walltime": 5}
    before = slurm.jobs("all")
    for seconds in (4, 9, 30):  # On a busy computer, venv alone can take the first.
        done = product.run(study({"requirements": ["tinypkg"], "timeout": seconds}, resource=job), status=2)
        if "venv module was still at work" not in done.stderr:
            break
    error = done.stderr[done.stderr.index("error: ") :]
    assert (
        "run.yaml:" in error
        and f"python_envs.tiny: it was not built within its time limit, {seconds}" in error
    )
    assert (
        f"The index is {index.url}." in error and SECRET not in done.stderr and "someone" not in done.stderr
    )
    assert set(slurm.jobs("all")) <= set(before) and not os.path.exists("sessions") and not os.listdir("envs")


def test_a_half_built_environment_is_never_used(index):
    index.answering.clear()
    client = product.start(*product.COMMAND, "run", product.write(study(["tinypkg"])))
    assert index.asked.wait(60)
    builders = psutil.Process(client.pid).children(recursive=True)
    for process in [client, *builders]:
        with contextlib.suppress(psutil.NoSuchProcess):  # A waiting pilot ends with the client.
            process.kill()
    product.finish(client, -signal.SIGKILL)
    assert len(os.listdir("envs")) == 1
    index.answering.set()
    assert "building it" in product.ensemble("run", "run.yaml").stderr


def test_pip_never_asks_for_a_password(index, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    Path("pip.conf").write_text(Path("pip.conf").read_text().replace(f"someone:{SECRET}@", ""))
    with pytest.raises(InputError, match=r"(?s)pip failed.*No matching distribution") as caught:
        Executor(python_envs={"tiny": ["tinypkg"]})
    assert index.url in str(caught.value)


def test_the_cache_follows_the_content():
    def directory(*lines):
        return Build("x", lines, sys.executable, "3", Path.cwd(), 1).directory

    Path("more.txt").write_text("b==1")
    Path("requirements.txt").write_text("-r more.txt")
    first = directory("a", "-r requirements.txt")
    assert directory("-r requirements.txt", "a  # why") == first
    Path("requirements.txt").write_text("-r more.txt\r\n", encoding="utf-16")  # As PowerShell saves it.
    assert directory("a", "-r requirements.txt") == first
    Path("more.txt").write_text("b==2")
    assert directory("a", "-r requirements.txt") != first


@pytest.mark.parametrize(
    "url", ["u:p@host/simple", "token@host/simple", "u:p/q@host/simple", "host/simple?key=p"]
)
def test_credentials_are_cut_out(url):
    assert redact(f"at https://{url} it") == "at https://host/simple it"


def test_a_conda_environment_is_found_by_name_and_activated(monkeypatch):
    home = Path("conda envs/science").absolute()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (home / "conda-meta").mkdir()
    (home / "etc/conda/activate.d").mkdir(parents=True)
    (home / "etc/conda/activate.d/hook.sh").write_text("export HOOK=$CONDA_PREFIX")
    monkeypatch.setenv("CONDA_ENVS_PATH", str(home.parent))
    task = Task(function=lambda: (os.environ["HOOK"], shutil.which("python"), sys.prefix), python_env="e")
    manager = AppManager(python_envs={"e": "science"})
    manager.workflow = [Pipeline(stages=[Stage(tasks=[task])])]
    manager.run()
    assert task.result == (str(home), f"{home}/bin/python", str(home))


def test_a_function_for_another_python_version_is_refused():
    Path("old/bin").mkdir(parents=True)
    Path("old/bin/python").write_text("#!/bin/sh\necho 3.6\n")
    Path("old/bin/python").chmod(0o755)
    with pytest.raises(InputError, match=r"'old' has Python 3\.6 and this script has 3\.\d+.*bytecode"):
        Executor(python_envs={"old": "old"}).options(python_env="old")
    assert not os.path.exists("sessions")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("nowhere", "python_envs.tiny: 'nowhere' is neither a directory"),
        ({"path": "x", "requirements": ["y"]}, "keep one"),
        ({"python": "python3"}, "give a list of requirements"),
        ({"requirements": [], "python": "python9"}, "'python9' is no Python 3"),
        (["-r missing.txt"], "missing.txt"),
    ],
)
def test_bad_environments_are_refused_with_their_place(env, words):
    error = product.run(study(env), status=2).stderr
    assert "run.yaml:" in error and words in error


def test_an_unknown_name_is_refused_at_its_task():
    document = {"python_envs": {"tiny": []}, "tasks": [{"command": "true", "python_env": "tinny"}]}
    assert (
        "run.yaml:4" in (error := product.run(document, status=2).stderr) and "Did you mean 'tiny'" in error
    )
