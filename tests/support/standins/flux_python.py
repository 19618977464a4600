"""`flux python SCRIPT ...`, with as much of Flux's Python package as Ensemble's submitter uses."""

import errno
import json
import os
import resource
import runpy
import select
import signal
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

from tests.support.standins import flux_jobtap, flux_run
from tests.support.standins.flux import Instance
from tests.support.standins.flux_shell import Job

_POLLIN = 1


def main(argv):
    job = SimpleNamespace(event_watch_async=Handle.watch, cancel_async=Handle.cancel)
    listing = SimpleNamespace(resource_list=Handle.resource_list)
    sys.modules |= {
        "flux": SimpleNamespace(Flux=Handle, job=job, resource=listing),
        "flux.job": job,
        "flux.resource": listing,
        "flux.constants": SimpleNamespace(FLUX_POLLIN=_POLLIN),
        "flux.cli.run": SimpleNamespace(RunCmd=RunCmd),
    }
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
    return 0


class Future:
    """Calls back once for each entry of `results`, a list that may grow. An entry that is an error is raised."""

    def __init__(self, handle, results):
        self._handle, self._results, self._next, self._callback = handle, results, 0, None

    def then(self, callback, *arguments):
        self._callback = lambda: callback(self, *arguments)
        self._handle.futures.append(self)

    def get(self):
        if isinstance(result := self._results[self._next], OSError):
            raise result
        return result

    get_id = get_event = get

    def deliver(self):
        while self._next < len(self._results):
            self._callback()
            self._next += 1


class Watcher:
    def __init__(self, active, key, callback):
        self._active, self._key, self._callback = active, key, callback

    def start(self):
        self._active[self._key] = self._callback

    def stop(self):
        self._active.pop(self._key, None)
        return self

    def destroy(self):
        self._active = None


class Handle:
    _is_stopped = False

    def __init__(self):
        self.instance, self.futures = Instance.connect(), []
        self._readers, self._timers, self._logs = {}, {}, {}

    def rpc(self, topic, payload):
        assert topic == "job-manager.jobtap", topic
        try:
            return Future(self, [flux_jobtap.load(self.instance, payload["load"])])
        except OSError as error:
            return Future(self, [error])

    def fd_watcher_create(self, descriptor, callback, events=None):
        assert events == _POLLIN, "by default Flux also calls back whenever the descriptor can be written to"
        return Watcher(self._readers, descriptor, lambda: callback(self, None, descriptor, events, None))

    def timer_watcher_create(self, after, callback, repeat):
        return Watcher(self._timers, repeat, lambda: callback(self, None, 0, None))

    def reactor_run(self):
        due = {}
        while self.instance.is_running():
            for descriptor in select.select(list(self._readers), [], [], 0.1)[0]:
                self._readers.get(descriptor, lambda: None)()
            for seconds, callback in self._timers.items():
                if time.monotonic() > due.setdefault(seconds, time.monotonic() + seconds):
                    del due[seconds]
                    callback()
            for future in self.futures:
                future.deliver()
            if self._is_stopped:
                return
        raise OSError(errno.ECONNRESET, "Connection reset by peer")

    def reactor_stop(self):
        self._is_stopped = True

    def resource_list(self):
        nodes = self.instance.nodes
        return Future(
            self, [SimpleNamespace(all=SimpleNamespace(ranks=nodes.keys(), nodelist=nodes.values()))]
        )

    def submit(self, spec):
        read, write = os.pipe()
        if not (job := os.fork()):
            os.setsid()
            os.closerange(3, write)
            os.closerange(write + 1, 4096)
            for name, limit in spec["options"]["rlimit"].items():
                number = getattr(resource, f"RLIMIT_{name.upper()}")
                resource.setrlimit(number, (limit, resource.getrlimit(number)[1]))
            for event in Job(self.instance, spec).events():
                with suppress(BrokenPipeError):
                    os.write(write, json.dumps(event).encode() + b"\n")
            os._exit(0)
        os.close(write)
        self._logs[job], unread = {"eventlog": []}, bytearray()
        self._readers[read] = lambda: self._read_events(job, read, unread)
        return Future(self, [job])

    def watch(self, job, eventlog="eventlog"):
        missing = [OSError(errno.ENOENT, "No such file or directory")]
        return Future(self, self._logs[job].get(eventlog, missing))

    def cancel(self, job):
        with suppress(ProcessLookupError):
            os.kill(job, signal.SIGTERM)

    def _read_events(self, job, descriptor, unread):
        logs = self._logs[job]
        unread += (data := os.read(descriptor, 1 << 20))
        *lines, unread[:] = unread.split(b"\n")
        for name, context in map(json.loads, lines):
            if name == "start":
                logs["guest.output"] = []
            logs["guest.output" if name == "data" else "eventlog"].append(
                SimpleNamespace(name=name, context=context)
            )
        if not data:
            os.close(descriptor)
            os.waitpid(job, 0)
            del self._readers[descriptor]
            for log in logs.values():
                log.append(None)


class RunCmd:
    flux_handle = None

    def __init__(self, prog):
        self._parser = flux_run.parser()

    def get_parser(self):
        return self._parser

    def jobspec_create(self, args):
        spec = flux_run.jobspec(args)
        options = spec["options"]
        options["rlimit"] = {
            name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0]
            for name in ("core", "nofile", "stack")
        }
        return SimpleNamespace(
            spec=spec,
            environment=spec["environment"],
            attributes={"system": {"shell": {"options": options}}},
            setattr_shell_option=options.__setitem__,
        )

    def submit_async(self, args, jobspec):
        return self.flux_handle.submit(jobspec.spec)
