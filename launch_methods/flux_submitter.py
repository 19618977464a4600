"""Does the work of `flux run` for all tasks of a run: `flux python submitter.py DIRECTORY [PLUGIN...]`.

Each `flux run` is a Python program that takes a tenth of a second to load. This one stays. It reads a launch
script's command line with Flux's own parser, so the line means the same here as when it is run.

It is never imported. It runs under the Python that Flux was built with, which may be as old as 3.6. It ends,
with status 0, when the process in the variable `_ENS_PILOT` has.

A launch script connects on loopback and sends fields that each end in a zero byte: the key from the contact
file; its process id, its descriptors for stdout and stderr, and the number of words; the words; its variables;
and an empty field. Anything further, or hanging up, cancels the job. The answer is one line: the exit status,
or `declined` if the script is to run the command line itself.
"""

import base64
import contextlib
import errno
import hmac
import io
import json
import os
import re
import resource
import socket
import stat
import sys
from typing import Any, Dict, List, Optional, Set, Tuple

import flux
import flux.job
import flux.resource
from flux.constants import FLUX_POLLIN

_LOG_LEVELS = ("FATAL", "FATAL", "FATAL", "ERROR", " WARN", "INFO", "DEBUG", "TRACE")
_NEED_FLUX_RUN = ("label_io", "verbose", "input", "output", "error", "dry_run", "wait_event", "unbuffered")
"""The options that `flux run` itself acts on, or that send the output elsewhere."""


class Declined(Exception):
    """The launch script has to run this command line itself."""


class Script:
    """The process of a launch script, whose place the submitter takes."""

    def __init__(self, pid: int, stdout: int, stderr: int) -> None:
        self.pid, self._streams = pid, {"stdout": stdout, "stderr": stderr}
        self.directory = os.readlink(f"/proc/{pid}/cwd")

    def output_files(self) -> Dict[str, str]:
        """Returns the paths of those of its stdout and stderr that are files."""
        files = {}
        for stream, number in self._streams.items():
            link = f"/proc/{self.pid}/fd/{number}"
            mode = os.stat(link).st_mode
            if stat.S_ISSOCK(mode) or (stat.S_ISREG(mode) and not self._flags(number) & os.O_APPEND):
                raise Declined("its output cannot be shared")
            if stat.S_ISREG(mode):
                files[stream] = os.readlink(link)
        return files

    def shares(self, files: Dict[str, str]) -> bool:
        """Says whether Flux can open both streams on any node. It takes `{{` in a path for a template."""
        shared = os.stat(self.directory).st_dev
        return len(files) == 2 and all(
            "{{" not in path and os.stat(path).st_dev == shared for path in files.values()
        )

    def umask(self) -> str:
        found = re.search(r"^Umask:\s*(\d+)", self._read("status"), re.MULTILINE)
        return found.group(1) if found else ""

    def limits(self, own: Dict[str, int]) -> Dict[str, int]:
        """Returns those of the limits that Flux took from this process, as the script has them."""
        numbers = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in own}
        taken = (name for name, number in numbers.items() if own[name] == resource.getrlimit(number)[0])
        return {name: resource.prlimit(self.pid, numbers[name])[0] for name in taken}

    def write(self, stream: str, data: bytes) -> None:
        with open(f"/proc/{self.pid}/fd/{self._streams[stream]}", "ab") as file:
            file.write(data)

    def _flags(self, descriptor: int) -> int:
        found = re.search(r"^flags:\s*(\d+)", self._read(f"fdinfo/{descriptor}"), re.MULTILINE)
        return int(found.group(1), 8) if found else 0

    def _read(self, name: str) -> str:
        with open(f"/proc/{self.pid}/{name}", errors="replace") as file:
            return file.read()


class Submission:
    """One launch script's connection, and its job."""

    def __init__(self, submitter: "Submitter", connection: socket.socket) -> None:
        self._submitter, self._handle, self._connection = submitter, submitter.handle, connection
        self._watcher = self._handle.fd_watcher_create(connection.fileno(), self._on_readable, FLUX_POLLIN)
        self._watcher.start()
        self._received = b""
        self._script: Optional[Script] = None
        self._job: Optional[int] = None
        self._is_canceled = self._has_failed = self._has_started = self._has_ended = False
        self._follows_output = self._output_is_whole = False
        self._status: Optional[int] = None
        self._remarks: List[str] = []
        """Flux's own words. They come last, where the pilot looks, and when no rank is writing any more."""

    def follow_output(self) -> None:
        """Starts to pass on the job's output. For a short job a single look at the end is cheaper."""
        if self._has_started and not self._follows_output:
            self._follows_output = True
            events = flux.job.event_watch_async(self._handle, self._job, "guest.output")
            events.then(self._on_output, self._has_ended)

    def _on_readable(self, *_: object) -> None:
        try:
            data = self._connection.recv(1 << 20)
            # The script writes in pieces, and each would wait 40 ms for the acknowledgement of the last.
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        except OSError:
            data = b""
        if self._script:
            self._watcher.stop()
            self._cancel()
            return
        self._received += data
        key = self._submitter.key
        if not data or (
            len(self._received) >= len(key) and not hmac.compare_digest(self._received[: len(key)], key)
        ):
            self._answer("")
            return
        fields = [os.fsdecode(field) for field in self._received.split(b"\0")[1:-1]]
        if fields and not fields[-1]:
            *process, count = map(int, fields[0].split())
            if len(fields) > 1 + count:
                self._is_canceled = not self._received.endswith(b"\0")
                self._submit(process, fields[1 : 1 + count], fields[1 + count : -1])

    def _submit(self, process: List[int], words: List[str], assignments: List[str]) -> None:
        variables = dict(each.partition("=")[::2] for each in assignments)
        try:
            self._script = Script(*process)
            future, flux_writes = self._submitter.submit(self._script, words, variables)
            self._follows_output = self._output_is_whole = flux_writes
            future.then(self._on_submitted)
        except (Exception, SystemExit) as error:  # If the line is at fault, `flux run` will say so.
            self._submitter.note_decline(error)
            self._answer("declined")

    def _on_submitted(self, future: Any) -> None:
        try:
            self._job = future.get_id()
        except OSError as error:
            self._remarks.append(f"flux-run: ERROR: {error.strerror}")
            self._conclude()
            return
        flux.job.event_watch_async(self._handle, self._job).then(self._on_event)
        if self._is_canceled:
            self._cancel()

    def _cancel(self) -> None:
        self._is_canceled = True
        if self._job is not None and not self._has_ended:
            flux.job.cancel_async(self._handle, self._job)

    def _on_event(self, future: Any) -> None:
        event = future.get_event()
        if event is None or self._has_ended:
            return
        if event.name == "start":
            self._has_started = True
        elif event.name == "exception":
            kind, severity, note = (event.context.get(key, "") for key in ("type", "severity", "note"))
            self._has_failed |= severity == 0
            self._remarks.append(f"flux: job.exception type={kind} severity={severity} {note}")
        elif event.name in ("finish", "clean"):
            self._has_ended, self._status = True, event.context.get("status")
            self.follow_output()
            if not self._follows_output or self._output_is_whole:
                self._conclude()

    def _on_output(self, future: Any, is_last_look: bool) -> None:
        try:
            event = future.get_event()
        except OSError as error:
            # Until the job's shell has started, and for good if it fails to, there is no such log.
            if error.errno == errno.ENOENT and not is_last_look:
                self._follows_output = False
                if self._has_ended:
                    self.follow_output()
                return
            if error.errno != errno.ENOENT:
                self._fail(f"the job's output is lost: {error.strerror}")
            event = None
        if event is None:
            self._output_is_whole = True
            if self._has_ended:
                self._conclude()
        elif event.name == "data" and "data" in event.context:
            data = event.context["data"].encode()
            is_encoded = event.context.get("encoding") == "base64"
            self._write(event.context["stream"], base64.b64decode(data) if is_encoded else data)
        elif event.name == "log":
            level, message = _LOG_LEVELS[event.context.get("level", 3)], event.context.get("message")
            self._remarks.append(f"flux-shell[{event.context.get('rank', 0)}]: {level}: {message}")

    def _write(self, stream: str, data: bytes) -> None:
        try:
            if data and self._script:
                self._script.write(stream, data)
        except OSError as error:
            self._fail(f"cannot write the job's {stream}: {error.strerror}")

    def _fail(self, why: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._remarks.append(f"flux: error: {why}")
            self._cancel()

    def _conclude(self) -> None:
        status = 1 if self._status is None else os.WEXITSTATUS(self._status)
        if self._status and os.WIFSIGNALED(self._status):
            status = 128 + os.WTERMSIG(self._status)
        if 128 < status < 160:  # Flux's shell exits so for a rank that a signal has ended.
            self._remarks.append(f"flux-job: task(s) ended by signal {status - 128}")
        self._write("stderr", "".join(f"{line}\n" for line in self._remarks).encode(errors="replace"))
        self._answer(str(status or int(self._has_failed)))

    def _answer(self, text: str) -> None:
        self._watcher.stop().destroy()  # The handle would keep it, and so this object, for good.
        self._submitter.launches.discard(self)
        with contextlib.suppress(OSError), self._connection:
            self._connection.sendall(f"{text}\n".encode())


class Submitter:
    def __init__(self, pilot: int) -> None:
        self.handle, self._pilot = flux.Flux(), pilot
        self.key = base64.b16encode(os.urandom(32))
        self.launches: Set[Submission] = set()
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self._command: Any = None
        self._reasons_given: Set[str] = set()

    def load(self, plugin: str) -> None:
        """Loads a plugin into the job manager, unless another run has."""
        try:
            self.handle.rpc("job-manager.jobtap", {"load": plugin, "conf": {}}).get()
        except OSError as error:
            if "already loaded" not in str(error):
                sys.exit(
                    f"Flux cannot load its plugin {plugin}: {error.strerror}. To go through its scheduler instead, "
                    'put this in a machine file: launch: {replace_options: {"--setattr": null}}'
                )

    def announce(self, directory: str) -> None:
        """Writes the file by which launch scripts connect, and then the one that the pilot waits for."""
        contact = (
            f"{socket.gethostname()} {self._listener.getsockname()[1]} {os.getpid()} {self.key.decode()}"
        )
        _publish(f"{directory}/submitter.contact", contact, 0o600)
        brokers = flux.resource.resource_list(self.handle).get().all
        _publish(
            f"{directory}/submitter.ready", json.dumps(list(zip(brokers.nodelist, brokers.ranks))), 0o666
        )

    def serve(self) -> None:
        with contextlib.suppress(Exception):  # `submit` tries again, and then says why it fails.
            self._command = self._flux_run()
        accepting = self.handle.fd_watcher_create(self._listener.fileno(), self._accept, FLUX_POLLIN)
        timer = self.handle.timer_watcher_create(1.0, self._every_second, repeat=1.0)
        accepting.start()
        timer.start()
        self.handle.reactor_run()

    def submit(self, script: Script, words: List[str], variables: Dict[str, str]) -> Tuple[Any, bool]:
        """Submits the job that `flux run` would for these words, in the script's place.

        Returns its future, and whether Flux writes the output files, so that there is nothing to pass on.
        """
        command = self._command = self._command or self._flux_run()
        own = os.environ
        os.chdir(script.directory)
        try:
            os.environ = variables  # type: ignore[assignment]  # noqa: B003 (only Flux's parser is to see them)
            with contextlib.redirect_stderr(io.StringIO()):
                options = command.get_parser().parse_args(words[2:])
            for name in _NEED_FLUX_RUN:
                if getattr(options, name, None):
                    raise Declined(f"it has the option --{name.replace('_', '-')}")
            jobspec = command.jobspec_create(options)
        finally:
            os.environ = own  # noqa: B003
            os.chdir("/")
        files = script.output_files()
        jobspec.environment.update({f"_ens_{stream}": path for stream, path in files.items()})
        jobspec.environment["_ens_umask"] = script.umask()
        # Otherwise the ranks would wait for input from `flux run`.
        jobspec.setattr_shell_option("input.stdin", {"type": "file", "path": os.devnull})
        flux_writes = script.shares(files)
        if flux_writes:
            # What the ranks do not write themselves is then written on the job's first node, and not here.
            jobspec.environment["_ens_first_node_writes"] = "1"
            jobspec.setattr_shell_option("output.mode", "append")
            for stream, path in files.items():
                jobspec.setattr_shell_option(f"output.{stream}", {"type": "file", "path": path})
        limits = jobspec.attributes["system"]["shell"]["options"].get("rlimit", {})
        limits.update(script.limits(limits))
        return command.submit_async(options, jobspec), flux_writes

    def note_decline(self, error: BaseException) -> None:
        reason = "Flux does not take its options" if isinstance(error, SystemExit) else str(error)
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            print(
                f"a task needs a `flux run` of its own, which is slower: {reason}",
                file=sys.stderr,
                flush=True,
            )

    def _flux_run(self) -> Any:
        from flux.cli.run import RunCmd  # Flux does not promise that this stays as it is.

        command = RunCmd("flux run")
        command.flux_handle = self.handle
        for option in getattr(getattr(command, "plugins", None), "options", ()):
            command.get_parser().add_argument(option.name, **option.kwargs)
        return command

    def _accept(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # None is left; or no descriptor is, and the script waits.
            while True:
                self.launches.add(Submission(self, self._listener.accept()[0]))

    def _every_second(self, *_: object) -> None:
        try:
            os.readlink(f"/proc/{self._pilot}/exe")  # Which fails for a zombie too.
        except OSError:
            self.handle.reactor_stop()
        for launch in self.launches:
            launch.follow_output()


def _publish(path: str, line: str, mode: int) -> None:
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(f"{line}\n")
    os.rename(f"{path}.new", path)


def main(directory: str, *plugins: str) -> None:
    # It holds a connection for each task.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    submitter = Submitter(int(os.environ["_ENS_PILOT"]))
    for plugin in plugins:
        submitter.load(plugin)
    submitter.announce(directory)
    submitter.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
