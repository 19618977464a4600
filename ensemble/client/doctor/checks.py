"""Checks, without a job, that this computer has what a run on a machine needs."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from shlex import quote

import psutil

from ensemble import paths
from ensemble.batch.registry import SYSTEMS
from ensemble.batch.slurm import Slurm
from ensemble.batch.slurm_cluster import SlurmCluster
from ensemble.client.doctor import starts
from ensemble.client.job import target
from ensemble.exceptions import Refused
from ensemble.launching import launchers
from ensemble.model.job import JobHandle
from ensemble.model.shape import RankShape, Shape
from ensemble.session import store
from ensemble.text import count
from ensemble.views.doctor import Finding
from ensemble.workflow.resource import ResourceDescription
from launch_methods.base import BASH, Settings
from launch_methods.mpirun import Hydra, OpenMpi
from launch_methods.registry import METHODS

_AN_MPI_TASK = Shape((RankShape(count=2),), mpi=True)
_PLUGIN_OF = {"Open MPI": "pmix", "MPICH": "pmi2"}
_PRIVATE_FILE_SYSTEMS = {"tmpfs", "ramfs"}
_ALLOW_ROOT = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
_LITTLE_SPACE = 100 * 10**6
_SECONDS = 120


def machine_here() -> tuple[str, Finding | None]:
    """The machine to check where none is named, with a finding if that may be the wrong one."""
    if shutil.which(Slurm.program):
        if Slurm().ask(["sinfo", "--noheader"]).status == 0:
            return "generic.slurm", None
        text = "there is an `sbatch` here, but Slurm does not answer, so this checks local.localhost"
        return "local.localhost", Finding(
            "warn", "machine", text, "On a cluster, name generic.slurm to see why."
        )
    if system := other_batch_system():
        text = f"there is a `{SYSTEMS[system].program}` here, but no machine is named, so this checks local.localhost"
        remedy = "Name one from `ensemble resources`, or describe this cluster with --write FILE."
        return "local.localhost", Finding("warn", "machine", text, remedy)
    return "local.localhost", None


def other_batch_system() -> str | None:
    """One that is installed here and, unlike Slurm, needs a machine file."""
    return next((name for name in ("lsf", "pbs", "flux") if shutil.which(SYSTEMS[name].program)), None)


class Doctor:
    def __init__(self, wanted: ResourceDescription, mpicc: str | None) -> None:
        self.wanted, self.machine = wanted, target.machine_of(wanted, paths.current_directory(), "")
        self.is_local = self.machine.batch.system == "local"
        self.environment: Mapping[str, str] = dict(os.environ)
        """As the machine's `setup` lines leave it."""
        self.compiler: str | None = None
        self.library: str | None = None
        """The MPI that the compiler builds for: a key of `_PLUGIN_OF`, or None if it is another."""
        self._mpicc = mpicc
        self._launcher: launchers.Launcher | None = None

    def findings(self) -> Iterator[Finding]:
        with _environment(dict(os.environ)):
            interpreter = starts.interpreter_here()
        yield interpreter
        yield self._batch_system()
        if self.machine.setup:
            yield self._setup()
        with _environment(self.environment):
            found = [self._launch_method(), self._mpi(), self._tools()]
        yield from found
        yield self._sessions()

    @property
    def plugin(self) -> str | None:
        """The srun plugin that this MPI needs, where neither the machine nor the site names one."""
        if chosen := self.wanted.mpi or self.machine.launch.mpi:
            return chosen
        guess = self._launcher.settings.mpi if self._launcher else None
        return guess and _PLUGIN_OF.get(self.library or "", guess)

    @property
    def sessions(self) -> Path:
        return store.proposed("doctor", self._scratch()).parent

    def _batch_system(self) -> Finding:
        subject, machine, system = "batch system", self.machine, SYSTEMS[self.machine.batch.system]
        if self.is_local:
            return Finding("ok", subject, "none is needed: runs start on this computer")
        if not (path := shutil.which(system.program)):
            text = f"{machine.name} takes jobs through {system.title}, and there is no `{system.program}` on PATH"
            return Finding(
                "FAIL", subject, text, "Run this on the machine's login node, or name another machine."
            )
        if isinstance(system, Slurm) and machine.node is None:
            try:
                partition = SlurmCluster().partition(self.wanted.queue or machine.batch.queue)
            except Refused as error:
                return Finding(
                    "FAIL", subject, str(error), "Name a partition that `sinfo` lists with --queue."
                )
            size = count(partition.size, "node")
            return Finding("ok", subject, f"Slurm answers; the partition '{partition.name}' has {size}")
        # Any job will do: a system that is up answers even for an id that it does not know.
        if system.status(JobHandle(system.name, "1")) is None:
            text = f"{path} is there, but {system.title} gives no usable answer about jobs"
            return Finding(
                "FAIL", subject, text, "Check that you can list your jobs, and the site's status page."
            )
        return Finding("ok", subject, f"{system.title} answers ({path})")

    def _setup(self) -> Finding:
        lines = [
            f"eval {quote(line)} >&2 || {{ echo {quote(line)}; exit 1; }}" for line in self.machine.setup
        ]
        status, out, err = run([BASH, "-c", "\n".join([*lines, "exec /usr/bin/env -0"])])
        if status != 0 or "\0" not in out:
            text = "\n".join([f"this line failed here: {out.strip()}", *err.splitlines()[-3:]])
            return Finding("FAIL", "setup", text, "Repair it in the machine file: it would end every job.")
        self.environment = dict(entry.split("=", 1) for entry in out.split("\0") if "=" in entry)
        return Finding("ok", "setup", f"ran {count(len(self.machine.setup), 'line')}")

    def _launch_method(self) -> Finding:
        subject, launch, wanted = "launcher", self.machine.launch, self.wanted
        command = wanted.launcher_command or launch.command
        settings = Settings(launch.method, command, tuple(launch.options), wanted.mpi or launch.mpi)
        program = command or METHODS[launch.method].program
        remedy = "Load its module in the machine's `setup`, or choose another with --launch-method."
        if not (path := shutil.which(program)):
            text = f"there is no `{program}` on PATH"
            if self.is_local and launch.method == "mpirun" and not (command or wanted.launch_method):
                text += ", so ranks start without MPI between them"
                return Finding("warn", subject, text, "For MPI tasks, install Open MPI or MPICH.")
            batch_is_here = not self.is_local and shutil.which(SYSTEMS[self.machine.batch.system].program)
            if batch_is_here and launch.method in ("jsrun", "jsrun_flags", "pals") and not command:
                return Finding(
                    "warn", subject, f"{text}; sites may have it only in jobs", "--probe will tell."
                )
            return Finding("FAIL", subject, text, remedy)
        try:
            if launch.method == "srun" and settings.mpi:
                launchers.check_plugin(settings.mpi)
            self._launcher = found = launchers.find(settings, [_AN_MPI_TASK], self.is_local)
        except Refused as error:
            return Finding(
                "FAIL", subject, str(error), "Set --mpi or --launcher-command, or the machine's `launch`."
            )
        if found.warning:
            remedy = (
                "Set `mpi` in the workflow's resource, or give --mpi. In a machine file it is launch.mpi."
            )
            return Finding("warn", subject, f"{path}. {found.warning}", remedy)
        if isinstance(found.method, OpenMpi) and _refuses_root(settings):
            remedy = f"Run as another user, or set {' and '.join(_ALLOW_ROOT)} to 1."
            return Finding("FAIL", subject, f"{path} is Open MPI's, which refuses to run as root", remedy)
        speaks = f", which is {self._launchers_mpi()}'s" if launch.method == "mpirun" else ""
        return Finding("ok", subject, f"{launch.method} ({path}){speaks}")

    def _launchers_mpi(self) -> str | None:
        if self._launcher is None:
            return None
        method, plugin = self._launcher.method, self._launcher.settings.mpi or ""
        if method.name == "mpirun":
            return "MPICH" if isinstance(method, Hydra) else "Open MPI"
        known = (mpi for mpi, its in _PLUGIN_OF.items() if method.name == "srun" and plugin.startswith(its))
        return next(known, None)

    def _mpi(self) -> Finding:
        named = self._mpicc or os.environ.get("MPICC")
        # On Crays the plain compiler's wrapper brings MPI.
        usual = ["cc", "mpicc"] if os.environ.get("CRAY_MPICH_DIR") else ["mpicc"]
        if not (path := next(filter(None, map(shutil.which, [named] if named else usual)), None)):
            remedy = "For MPI tasks, load or install an MPI, or name its compiler with --mpicc."
            return Finding(
                "FAIL" if named else "warn", "MPI", f"there is no `{named or 'mpicc'}` on PATH", remedy
            )
        status, macros, err = run([path, "-E", "-dM", "-x", "c", "-"], "#include <mpi.h>\n")
        if status != 0:
            text = "\n".join([f"{path} cannot read mpi.h", *err.splitlines()[:2]])
            return Finding(
                "warn", "MPI", text, "Install the MPI's headers, or name another compiler with --mpicc."
            )
        self.compiler = path
        if found := re.search(r"#define (OPEN_MPI|MPICH_VERSION|I_MPI_VERSION)\b", macros):
            self.library = "Open MPI" if found[1] == "OPEN_MPI" else "MPICH"
        text = f"{path} builds for {self.library or 'an MPI that is neither Open MPI nor MPICH'}"
        if not self.library or (other := self._launchers_mpi()) in (None, self.library):
            return Finding("ok", "MPI", text)
        if self.machine.launch.method == "mpirun":
            text += f", but mpirun is {other}'s, so its ranks would not find each other"
            return Finding("FAIL", "MPI", text, "Put one MPI on PATH, or set --launcher-command or --mpicc.")
        # Either MPI can be built for the other plugin, so only a job can tell.
        remedy = f"Set `mpi` to {_PLUGIN_OF[self.library]}, unless --probe shows that a world forms."
        return Finding("warn", "MPI", f"{text}, but srun's plugin is the usual one for {other}", remedy)

    def _tools(self) -> Finding:
        if path := shutil.which("taskset"):
            return Finding("ok", "pinning", f"through {path}")
        return Finding(
            "warn", "pinning", "there is no `taskset` on PATH, so ranks run unpinned", "Install util-linux."
        )

    def _scratch(self) -> Path | None:
        return target.scratch_sessions(self.machine, self.wanted.project)

    def _sessions(self) -> Finding:
        subject = "session directory"
        remedy = "Set ENSEMBLE_SESSIONS to a directory that you and the compute nodes can write to."
        try:
            root = self.sessions
            there = next(path for path in (root, *root.parents) if os.path.lexists(path))
            # Permissions say nothing of quotas and read-only mounts.
            with tempfile.TemporaryFile(dir=there) as stream:
                stream.write(b"ensemble doctor")
                stream.flush()
                os.fsync(stream.fileno())
        except Refused as error:
            return Finding("FAIL", subject, str(error), remedy)
        except OSError as error:
            return Finding("FAIL", subject, f"cannot write under {root}: {error.strerror}", remedy)
        if (free := shutil.disk_usage(there).free) < _LITTLE_SPACE:
            return Finding("warn", subject, f"{root} has only {free // 10**6} MB free", remedy)
        if self.machine.scratch and not (self._scratch() or os.environ.get("ENSEMBLE_SESSIONS")):
            text = f"the scratch directory {self.machine.scratch} is not there, so sessions go to {root}"
            needs_project = "{project" in self.machine.scratch and not self.wanted.project
            return Finding("warn", subject, text, "Give --project." if needs_project else remedy)
        if not self.is_local and _is_private(there.resolve()):
            return Finding(
                "warn",
                subject,
                f"{root} seems to be on a local disk, which the compute nodes would not see",
                remedy,
            )
        return Finding("ok", subject, f"{root} can be written, with {free / 10**9:,.1f} GB free")


def run(
    argv: list[str], stdin: str = "", environment: Mapping[str, str] | None = None
) -> tuple[int, str, str]:
    """The exit status, stdout and stderr."""
    try:
        done = subprocess.run(
            argv, input=stdin.encode(), capture_output=True, env=environment, timeout=_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return 124, "", f"no answer in {_SECONDS} s"
    except OSError as error:
        return 127, "", f"{argv[0]}: {error.strerror}"
    return done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """The pilot looks for its launcher in its own environment, so the same code needs that one here."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _refuses_root(settings: Settings) -> bool:
    allowed = (
        all(os.environ.get(name) == "1" for name in _ALLOW_ROOT) or "--allow-run-as-root" in settings.options
    )
    return os.geteuid() == 0 and not allowed


def _is_private(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind in _PRIVATE_FILE_SYSTEMS or path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp")
