"""The life of one Flux job, as its events: what the job manager, the scheduler and the job's shells do."""

import base64
import json
import os
import re
import select
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial

from tests.support.standins import cluster, ranks
from tests.support.standins.flux import has_crashed

_KILL_SECONDS = 5


class Fatal(Exception):
    """Its arguments are the type and the note of an exception that ends the job before it starts."""


class Job:
    """Runs in a process of its own. A TERM to that cancels it."""

    def __init__(self, instance, spec):
        self._instance, self._spec, self._options = instance, spec, spec["options"]
        self._is_canceled = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_canceled", True))

    def events(self):
        """Yields each event's name and context. Those of the output are among them."""
        record = self._instance.jobs / str(os.getpid())
        record.write_text(self._spec["name"])
        try:
            places = self._places(self._resources())
            yield "start", {}
            yield from self._run(places)
        except Fatal as fatal:
            yield _exception(*fatal.args)
        finally:
            record.unlink(missing_ok=True)
        yield "clean", {}

    def _resources(self):
        """By broker rank, the cores and GPUs. Without the plugin, the job's own set is ignored in silence."""
        spec, nodes = self._spec, self._instance.nodes
        if spec["R"] and self._instance.has("loaded-alloc-bypass.so"):
            entries = spec["R"]["execution"]["R_lite"]
            own = {
                rank: [cluster.ids(entry["children"].get(kind, "")) for kind in ("core", "gpu")]
                for entry in entries
                for rank in cluster.ids(entry["rank"])
            }
            names = [name for text in spec["R"]["execution"]["nodelist"] for name in _hosts(text)]
            if len(names) != len(own) or max(own) >= len(self._instance.hosts):
                raise Fatal("exec", "invalid R")
            return dict(sorted(own.items()))
        kind, _, value = (spec["requires"] or "").partition(":")
        allowed = [rank for rank in nodes if kind != "rank" or rank in cluster.ids(value)]
        each = -(-spec["tasks"] // spec["nodes"]) if spec["nodes"] else None
        cores, count = cluster.Hardware().all_cores, each * spec["nodes"] if each else spec["tasks"]

        def pick(take):
            if self._is_canceled:
                raise Fatal("cancel", "")
            return cluster.fill(take, allowed, cores, [], (1, 0), count, each)

        try:
            pieces = cluster.Ledger(self._instance.directory / "ledger").hold(pick, "")
        except SystemExit:
            raise Fatal("alloc", 'alloc denied due to type="unsatisfiable"') from None
        return {rank: [[core for on, (core,), _ in pieces if on == rank], []] for rank, _, _ in pieces}

    def _places(self, resources):
        brokers, size, hosts = list(resources), self._spec["tasks"], self._instance.hosts
        order = sorted(brokers[task % len(brokers)] for task in range(size))
        if taskmap := self._spec["taskmap"]:
            blocks = json.loads(taskmap.removeprefix("manual:"))
            indices = [
                n
                for first, count, each, _ in blocks
                for n in range(first, first + count)
                for _ in range(each)
            ]
            if len(indices) != size or set(indices) != set(range(len(brokers))):
                raise Fatal("exec", "failed to set new shell taskmap")
            order = [brokers[index] for index in indices]
        if sum(len(cores) for cores, _ in resources.values()) < size:
            raise Fatal("exec", f"error distributing {size} tasks over R")
        places = []
        for broker in order:
            cores, gpus = resources[broker]
            place = ranks.Rank(hosts[broker], {"FLUX_URI": self._instance.uri_of(broker)})
            if self._options.get("cpu-affinity") != "off":
                place.cpus = cluster.Hardware().cpus(cores)
            if self._options.get("gpu-affinity") != "off":
                place.env["CUDA_VISIBLE_DEVICES"] = cluster.commas(gpus) or "-1"
            places.append(place)
        return ranks.number(places, ("FLUX_TASK_RANK",), ("FLUX_TASK_LOCAL_ID",))

    def _run(self, places):
        """A task has ended only when nothing holds its output or its PMI descriptor open any more."""
        pipes, partial_lines, tasks, statuses, ending_since = {}, {}, {}, [], None
        for rank, place in enumerate(places):
            if not has_crashed(place.node):
                tasks[rank] = self._start(rank, place, pipes)
        while True:
            fatal = None
            for descriptor in select.select(list(pipes), [], [], 0.01)[0]:
                data = os.read(descriptor, 1 << 20)
                whole = partial_lines.pop(descriptor, b"") + data
                end = whole.rfind(b"\n") + 1 if data else len(whole)
                yield from self._output(*pipes[descriptor], whole[:end])
                partial_lines[descriptor] = whole[end:]
                if not data:
                    os.close(descriptor)
                    del pipes[descriptor]
            for rank, task in list(tasks.items()):
                if task.poll() is not None and rank not in (owner for owner, _ in pipes.values()):
                    code = tasks.pop(rank).returncode
                    # Flux looks only at the first task that ends.
                    if code and not statuses and "exit-on-error" in self._options:
                        how = signal.strsignal(-code) if code < 0 else f"Exit {code}"
                        where = f"task rank {rank} on host {places[rank].node}"
                        fatal = "exec", f"bash: {where} failed ({how}) and exit-on-error is set"
                    statuses.append(128 - code if code < 0 else code)
            if lost := [place.node for place in places if has_crashed(place.node)]:
                fatal = "exec", f"node failure on {lost[0]} (rank {self._instance.hosts.index(lost[0])})"
            if self._is_canceled or not self._instance.is_running():
                fatal = "cancel", ""
            if fatal and not ending_since:
                ending_since = time.monotonic()
                yield _exception(*fatal)
                _signal(tasks.values(), signal.SIGTERM)
            if ending_since and time.monotonic() > ending_since + _KILL_SECONDS:
                _signal(tasks.values(), signal.SIGKILL)
            if not tasks:
                break
        yield "finish", {"status": max([*statuses, int(bool(lost))]) << 8}

    def _output(self, rank, stream, lines):
        if file := self._options.get(f"output.{stream}"):
            with open(file["path"], {"append": "ab"}.get(self._options.get("output.mode"), "wb")) as opened:
                opened.write(lines)
        elif lines:
            yield "data", _piece(rank, stream, lines)

    def _start(self, rank, place, pipes):
        ends = []
        for stream in ("stdout", "stderr", "pmi"):
            read, write = os.pipe()
            pipes[read] = rank, stream
            ends.append(write)
        own = {
            "FLUX_JOB_SIZE": str(self._spec["tasks"]),
            "FLUX_JOB_ID": f"f{os.getpid()}",
            "PMI_FD": str(ends[2]),
        }
        task = subprocess.Popen(
            [word.replace("{{id}}", own["FLUX_JOB_ID"]) for word in self._spec["command"]],
            cwd=self._spec["cwd"],
            env=self._spec["environment"] | own | place.env,
            stdin=subprocess.DEVNULL if "input.stdin" in self._options else subprocess.PIPE,
            stdout=ends[0],
            stderr=ends[1],
            pass_fds=ends[2:],
            start_new_session=True,
            umask=0o022,
            preexec_fn=partial(ranks._enter, place),  # noqa: PLW1509 (there are no threads)
        )
        for end in ends:
            os.close(end)
        return task


def _hosts(text):
    found = re.fullmatch(r"(.*)\[([\d,]+)\]", text)
    return [found[1] + number for number in found[2].split(",")] if found else [text]


def _exception(kind, note):
    return "exception", {"type": kind, "severity": 0, "note": note}


def _piece(rank, stream, data):
    try:
        return {"stream": stream, "rank": str(rank), "data": data.decode()}
    except UnicodeDecodeError:
        return {
            "stream": stream,
            "rank": str(rank),
            "data": base64.b64encode(data).decode(),
            "encoding": "base64",
        }


def _signal(tasks, number):
    for task in tasks:
        with suppress(ProcessLookupError):
            os.killpg(task.pid, number)
