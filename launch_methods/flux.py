"""Flux: the job's own instance, or one that is started inside another system's job.

A task is a Flux job that brings its own resource set, so Flux's scheduler has no say in it.
"""

import json
import pkgutil
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from zlib import crc32

from launch_methods import flux_instance
from launch_methods.base import (
    BASH,
    LauncherCall,
    LaunchMethod,
    LaunchRequest,
    Service,
    Site,
    Verdict,
    workers_name,
)
from launch_methods.layout import Layout
from launch_methods.options import RESET
from launch_methods.rank_variables import name_of
from launch_methods.shell import join, quote
from resource_configs.idlist import format_ids
from resource_configs.own_options import value_of

_BYPASS = "--setattr=system.alloc-bypass.R"
_SHELL_OPTIONS = (
    # The wrapper binds, and LLNL's mpibind would bind anew.
    *("cpu-affinity=off", "gpu-affinity=off", "mpibind=off"),
    # By default Flux kills a job 30 s after its first rank has ended.
    *("exit-timeout=none", "exit-on-error"),
)
_RUNNER = r"""# The run's submitter acts on this `flux run` line, far more quickly. Without one, it is run as it stands.
_ens_flux() {{
    set +eux
    local host port pid key link out err answer
    read -r _ens_host </proc/sys/kernel/hostname
    if {{ read -r host port pid key <{contact} && [[ $host == "$_ens_host" ]] && kill -0 "$pid" &&
        exec {{link}}<>"/dev/tcp/127.0.0.1/$port"; }} 2>/dev/null; then
        trap '_ens_ending=1' HUP INT TERM
        exec {{out}}>&1 {{err}}>&2
        {{ printf '%s\0' "$key" "$BASHPID $out $err $#" "$@" && /usr/bin/env -0 && printf '\0'; }} >&"$link" || exit
        trap '_ens_ending=1; echo cancel >&"$link"' HUP INT TERM
        [[ -z $_ens_ending ]] || echo cancel >&"$link"
        until read -r answer <&"$link"; do
            (($? > 128)) || {{ echo "flux: error: the submitter has ended; see pilot.log" >&2; return 1; }}
        done
        [[ $answer == declined ]] || return "$answer"
        [[ -z $_ens_ending ]] || return 143
        exec {{link}}>&- {{out}}>&- {{err}}>&-
    fi
    {prepare}
    # Until March 2025, `flux run` did not forward TERM, and its job went on without it.
    _ens_cancel() {{ {cancel}; }}
    trap '_ens_cancel; exit 143' HUP INT TERM
    "$@" &
    wait $!
}}"""
_OWN_OUTPUT = r"""# Output through Flux is slow, so ranks append to the files that the submitter names.
{can_append}
! _ens_can_append "${{_ens_stdout-}}" || exec >>"$_ens_stdout"
! _ens_can_append "${{_ens_stderr-}}" || exec 2>>"$_ens_stderr"
[[ -z ${{_ens_umask-}} ]] || umask "$_ens_umask"
unset _ens_stdout _ens_stderr _ens_umask _ens_first_node_writes"""
_ON_ONE_NODE = "_ens_can_append() { [[ -f $1 && -w $1 ]]; }"
_ON_SEVERAL_NODES = """\
_ens_can_append() {{
    [[ -f $1 && -w $1 ]] || return
    [[ ${{_ens_first_node_writes-}} ]] && (({first} <= FLUX_TASK_RANK && FLUX_TASK_RANK < {end})) && return
    # On other file systems, such as NFS, nodes that append to one file overwrite each other's lines.
    [[ $(stat -fc %T "$1") =~ ^(lustre|gpfs|ext2/ext3|xfs|btrfs|zfs|tmpfs|overlayfs)$ ]]
}}"""
_SIGNALS = {signal.strsignal(number): number for number in range(1, 32)}
"""By the words in which Flux reports them."""


class FluxRun(LaunchMethod):
    name = "flux"
    program = "flux"
    has_subcommands = True
    rank_variable = "FLUX_TASK_RANK"
    ordered_nodes = True  # So that rank 0, which writes most, is on the node that may always append.
    may_let_ranks_wait = True  # `exit-on-error` looks only at the rank that exits first.

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        layout, brokers = request.layout, site.brokers or site.positions
        flux, *options = self.head(site)
        # Two runs in one instance have the same uids.
        name = f"{request.uid}-{crc32(request.sandbox.encode(errors='replace')):08x}"
        nodes = sorted(layout.node_names, key=brokers.__getitem__)
        if _bypasses_scheduler(site):
            where = [f"{_BYPASS}={_compact(_resource_set(layout, site, nodes))}"]
        else:
            where = [
                f"--nodes={len(nodes)}",
                f"--requires=rank:{format_ids(brokers[node] for node in nodes)}",
            ]
        own = site.own_options(
            *(f"--job-name={name}", f"--ntasks={layout.size}", *where),
            f"--taskmap=manual:{_compact(_task_map(layout, nodes))}",
            "--flags=novalidate",  # The validator is a Python process that every job would wait for.
            *(("-o", option) for option in _SHELL_OPTIONS),
        )
        # By a relative path, since Flux takes `{{` in a command for a template.
        directory, _, wrapper = request.file("rank.sh").rpartition("/")
        runner = _RUNNER.format(
            contact=quote(f"{site.service}/submitter.contact"),
            prepare=f"{quote(flux)} jobtap load alloc-bypass.so 2>/dev/null"
            if _bypasses_scheduler(site)
            else ":",
            cancel=join((flux, "pkill", "--wait", "--max-entries=1000000", f"name:^{re.escape(name)}$")),
        )
        before = [f"cd -- {quote(directory)} || exit", *flux_instance.connect(site), runner]
        argv = [flux, "run", *options, *own, BASH, f"./{wrapper}"]
        return LauncherCall(argv, before=before, runner="_ens_flux")

    def rank_prelude(self, request: LaunchRequest, site: Site) -> list[str]:
        layout, can_append = request.layout, _ON_ONE_NODE
        if len(counts := layout.counts) > 1:
            # The job's first node is the one with the lowest broker.
            index = layout.node_names.index(
                min(layout.node_names, key=(site.brokers or site.positions).__getitem__)
            )
            can_append = _ON_SEVERAL_NODES.format(first=sum(counts[:index]), end=sum(counts[: index + 1]))
        last_ranks = zip(layout.node_names, (end - 1 for end in accumulate(counts)), strict=True)
        gpu_lists = flux_instance.gpu_lists(site, last_ranks, self.rank_variable)
        return [_OWN_OUTPUT.format(can_append=can_append), *gpu_lists]

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        """`flux exec` starts them as children of the brokers, which takes nothing from Flux's scheduler."""
        flux, brokers = self.head(site)[0], site.brokers or site.positions
        file = f"{site.shared}/{workers_name(site, nodes)}.sh"
        script = [
            "#!/bin/bash",
            RESET,
            f"nodes=({' '.join(f'[{brokers[node]}]={quote(node)}' for node in nodes)})",
            f"rank=$({quote(flux)} getattr rank) || exit",
            "rank=${rank##*$'\\n'}  # Without a site's banner.",
            'umask "${_ens_umask?}" && unset _ens_umask',
            *flux_instance.gpu_lists(site, ((node, brokers[node]) for node in nodes), "rank"),
            f"{name_of('node')}=${{nodes[rank]}} exec {join(command)}",
            "",
        ]
        own = site.own_options("--noinput", f"--rank={format_ids(brokers[node] for node in nodes)}")
        before = [*flux_instance.connect(site), "_ens_umask=$(umask) && export _ens_umask"]
        return LauncherCall([flux, "exec", *own, BASH, file], files={file: "\n".join(script)}, before=before)

    def service(self, site: Site, batch_system: str, directory: str) -> Service | None:
        """The submitter, and before it an instance where the job is not one."""
        flux, submitter = self.head(site)[0], f"{directory}/submitter.py"
        source = pkgutil.get_data("launch_methods", "flux_submitter.py") or b""
        plugins = ["alloc-bypass.so"] if _bypasses_scheduler(site) else []
        ready = f"{directory}/submitter.ready"
        service = flux_instance.around(
            replace(site, batch_system=batch_system, service=directory),
            flux,
            [flux, "python", submitter, directory, *plugins],
            ready,
        )
        return replace(
            service, call=replace(service.call, files={**service.call.files, submitter: source.decode()})
        )

    def connected(self, site: Site, announcement: str) -> Site:
        """The submitter announces each broker's host name and rank."""
        ranks = {host.partition(".")[0]: rank for host, rank in json.loads(announcement)}
        brokers = {node: ranks.get(node.partition(".")[0], -1) for node in site.nodes}
        # Where the batch system has names of its own for the nodes, the brokers were started in its order.
        return replace(site, brokers={} if -1 in brokers.values() else brokers)

    def verdict(self, stderr: str) -> Verdict | None:
        if first := re.search(r"task rank (\d+) on host \S+ failed(?: \((.*?)\))? and exit-on-error", stderr):
            return Verdict(int(first[1]), _SIGNALS.get(first[2]))
        if last := re.search(r"^flux-job: task\(s\) (?:ended by signal (\d+)|(.*))$", stderr, re.MULTILINE):
            number = int(last[1]) if last[1] else _SIGNALS.get(last[2])
            return Verdict(None, number) if number else None
        return None


def _bypasses_scheduler(site: Site) -> bool:
    """False where the machine file drops the resource set. Flux then holds a core for each rank."""
    return any(value_of(word, _BYPASS) is not None for word in site.own_options(_BYPASS))


def _resource_set(layout: Layout, site: Site, nodes: Sequence[str]) -> Mapping[str, object]:
    """Returns the layout in the format of Flux's RFC 20. `nodes` are in the order of their brokers."""
    brokers = site.brokers or site.positions
    ranks: dict[tuple[str, str], list[int]] = {}
    for run in layout.runs:
        cpus = {cpu for slot in run.slots for cpu in slot.cpus}
        cores = [core.index for core in site.nodes[run.nodes[0]].cores if not cpus.isdisjoint(core.cpus)]
        # Flux wants a core for each rank, also where ranks share one. It binds nothing to these.
        cores += [core for core in range(len(run.slots)) if core not in cores][
            : max(0, len(run.slots) - len(cores))
        ]
        children = format_ids(cores), format_ids(run.gpus)
        ranks.setdefault(children, []).extend(brokers[node] for node in run.nodes)
    entries = [
        {"rank": format_ids(some), "children": {"core": cores, **({"gpu": gpus} if gpus else {})}}
        for (cores, gpus), some in ranks.items()
    ]
    return {"version": 1, "execution": {"R_lite": entries, "nodelist": _host_lists(nodes)}}


def _host_lists(nodes: Iterable[str]) -> list[str]:
    """Returns `n[1,2]` for n1 and n2, since Linux limits the length of one argument."""
    lists = []
    for prefix, names in groupby(nodes, key=lambda node: node.rstrip("0123456789")):
        numbers = [name[len(prefix) :] for name in names]
        is_list = len(numbers) > 1 and all(numbers)
        lists += [f"{prefix}[{','.join(numbers)}]"] if is_list else [prefix + number for number in numbers]
    return lists


def _task_map(layout: Layout, nodes: Sequence[str]) -> list[list[int]]:
    """Returns the blocks of RFC 34: the first node's index, how many nodes, the ranks on each, and 1."""
    indices = {node: index for index, node in enumerate(nodes)}
    blocks: list[list[int]] = []
    for node, slots in layout.nodes():
        if blocks and blocks[-1][0] + blocks[-1][1] == indices[node] and blocks[-1][2] == len(slots):
            blocks[-1][1] += 1
        else:
            blocks.append([indices[node], 1, len(slots), 1])
    return blocks


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
