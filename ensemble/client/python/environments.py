"""Finds the environments that `python_envs` names, and puts tasks into them."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from ensemble.client.python.env_build import Build, redact
from ensemble.exceptions import Refused
from ensemble.model.task import PipelineSpec, TaskSpec
from ensemble.workflow.compile import TaskProblem
from ensemble.workflow.python_envs import PythonEnv
from ensemble.workflow.sweeps import walks
from launch_methods.recipe import Part, Word
from resource_configs.errors import suggest

OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


class Environments:
    """Holds the Python environments of one run by name: those that exist, and those that are to be built."""

    def __init__(self, wanted: Mapping[str, PythonEnv], origin: Path, place: Callable[[str], str]) -> None:
        """Finds the environments, but builds nothing yet.

        `place` says where an environment is written, as the start of a message.
        """
        self._place = place
        self._directories: dict[str, Path] = {}
        self._builds: dict[str, Build] = {}
        for name, env in wanted.items():
            with self._errors_at(name):
                if env.path:
                    self._directories[name] = _existing(env.path, origin)
                    continue
                python = _interpreter(env.python, origin)
                build = Build(name, env.requirements or [], python, _version(python), origin, env.timeout)
                self._builds[name], self._directories[name] = build, build.directory

    def build(self, stop: threading.Event | None = None) -> None:
        for name, build in self._builds.items():
            with self._errors_at(name):
                build.run(stop or threading.Event())

    def interpreter(self, name: str) -> str:
        """Returns the Python that runs a function in this environment.

        It has to be of the script's version, since a function is sent as bytecode.
        """
        if not name:
            return sys.executable
        python = str(self._directory(name) / "bin/python")
        version = self._builds[name].version if name in self._builds else _version(python)
        # One that does not run here may be for the compute nodes' processors. The runner asks again there.
        if version not in (None, OWN_VERSION):
            raise TaskProblem(
                "python_env",
                f"'{name}' has Python {version} and this script has {OWN_VERSION}, and a function's bytecode "
                f"runs only on the version that made it. Use an environment with Python {OWN_VERSION}, or run "
                "a script there as a command.",
            )
        return python

    def enter(self, task: TaskSpec) -> TaskSpec:
        """Does what `activate` would, before the task's own `environment` and `pre_exec`."""
        if not task.python_env:
            return task
        directory, recipe = self._directory(task.python_env), task.recipe
        is_conda = (directory / "conda-meta").is_dir()
        variables: tuple[tuple[str, Word], ...] = (
            ("CONDA_PREFIX" if is_conda else "VIRTUAL_ENV", (Part(str(directory), True),)),
            ("PATH", (Part(f"{directory}/bin:", True), Part("$PATH", False))),
            ("PYTHONHOME", ""),
        )
        hooks = sorted(directory.glob("etc/conda/activate.d/*.sh")) if is_conda else []
        # As under conda, a hook's last status is no failure.
        steps = (f". {shlex.quote(str(hook))} || :" for hook in hooks)
        recipe = replace(
            recipe, environment=variables + recipe.environment, pre_exec=(*steps, *recipe.pre_exec)
        )
        return replace(task, recipe=recipe)

    def enter_all(self, pipeline: PipelineSpec, place: Callable[[str], str]) -> PipelineSpec:
        def entered(task: TaskSpec) -> TaskSpec:
            try:
                return self.enter(task)
            except TaskProblem as problem:
                raise Refused(f"{place(task.uid)}{problem.key}: {problem.message}") from None

        if not any(task.python_env for task, _ in walks.all_models([pipeline])):
            return pipeline
        stages = tuple(walks.rewritten(stage, entered, lambda sweep: ()) for stage in pipeline.stages)
        return replace(pipeline, stages=stages)

    def _directory(self, name: str) -> Path:
        if name not in self._directories:
            hint = suggest(name, self._directories) if self._directories else "Name it there first."
            raise TaskProblem("python_env", f"`python_envs` has no '{redact(name)}'. {hint}")
        return self._directories[name]

    @contextlib.contextmanager
    def _errors_at(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise Refused(f"{self._place(name)}python_envs.{name}: {redact(str(error))}") from None


def _existing(written: str, origin: Path) -> Path:
    directory = Path(os.path.abspath(origin / os.path.expanduser(os.path.expandvars(written))))
    for candidate in (directory, *(_conda_environments(written) if "/" not in written else ())):
        if os.path.exists(candidate / "bin/python"):
            return candidate
    raise Refused(
        f"'{written}' is neither a directory with bin/python (looked in {origin}) nor the name of a conda "
        "environment. Give an environment's directory, or a list of requirements to build one."
    )


def _conda_environments(name: str) -> list[Path]:
    """Returns where a conda environment of this name may be.

    It does not call conda, which takes seconds and is often only a shell function.
    """
    homes = [os.path.expanduser("~/.conda/envs"), *os.environ.get("CONDA_ENVS_PATH", "").split(":")]
    if program := os.environ.get("CONDA_EXE"):
        homes.append(str(Path(program).parent.parent / "envs"))
    if root := os.environ.get("MAMBA_ROOT_PREFIX"):
        homes.append(f"{root}/envs")
    found = [Path(home, name).absolute() for home in homes if home]
    with (
        contextlib.suppress(OSError, UnicodeDecodeError),
        open(os.path.expanduser("~/.conda/environments.txt")) as listed,
    ):
        found += [path for path in map(Path, listed.read().splitlines()) if path.name == name]
    return found


def _interpreter(written: str, origin: Path) -> str:
    if not written:
        return sys.executable
    found = shutil.which(str(origin / os.path.expanduser(written)) if "/" in written else written)
    if found is None or _version(found) is None:
        raise Refused(
            f"python: '{written}' is no Python 3 that runs here. Give its path, or load its module."
        )
    return found


@cache
def _version(python: str) -> str | None:
    if python == sys.executable:
        return OWN_VERSION
    question = (python, "-I", "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    try:
        answer = subprocess.run(
            question, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.decode(errors="replace").strip() or None
