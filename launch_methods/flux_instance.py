"""How a run gets its Flux instance: the job is one, or one is started with a broker on each of its nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from launch_methods.base import BASH, LauncherCall, Service, Site
from launch_methods.environment import DEFAULT_GPU_VARIABLE
from launch_methods.jsrun import BREAKS_JSRUN
from launch_methods.launch import call_lines
from launch_methods.options import RESET
from launch_methods.shell import indent, join, quote
from launch_methods.slurm_steps import one_per_node

WIDE_TREE = "--broker-opts=-Stbon.topo=kary:256"
"""An instance outlives a lost node unless its broker routes for others, and in a wide tree few do."""

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_READ_HOST = "read -r _ens_host </proc/sys/kernel/hostname"


def around(site: Site, flux: str, command: Sequence[str], ready: str) -> Service:
    """Returns the service that runs `command` beside the pilot, as a client of the instance.

    `command` makes the file `ready`. If it fails after that, the instance goes on without it.
    """
    script = f"{site.service}/flux.sh"
    contact = quote(f"{site.service}/submitter.contact")
    lines = ["#!/bin/bash", RESET, f"remove_contact() {{ rm -f -- {contact}; }}", "trap remove_contact EXIT"]
    lines.append("trap 'wait; exit 143' TERM")
    start = f"_ENS_PILOT=$PPID {join(command)} &"
    if site.batch_system == "flux":
        return Service(
            LauncherCall((BASH, script), files={script: "\n".join([*lines, start, "wait $!", ""])}), ready
        )
    brokers = _brokers(site, flux)
    lines += [
        "(",
        *indent(call_lines(brokers)),
        ") &",
        "brokers=$!",
        f"until [[ -e {quote(_address(site))} ]]; do",
        "    kill -0 $brokers 2>/dev/null || { wait $brokers; exit; }",
        "    sleep 0.05",
        "done",
        *connect(site),
        start,
        f"if wait $! || [[ ! -e {quote(ready)} ]]; then kill $brokers; fi",
        "wait $brokers",
        "",
    ]
    return Service(
        LauncherCall((BASH, script), files={**brokers.files, script: "\n".join(lines)}), ready, brokers
    )


def connect(site: Site) -> list[str]:
    """Returns shell lines that set `FLUX_URI`. Under LSF the caller is on a launch node, which has no broker."""
    if site.batch_system == "flux":
        return []
    return [
        f"read -r _ens_broker _ens_socket <{quote(_address(site))} || exit",
        _READ_HOST,
        'export FLUX_URI="ssh://$_ens_broker$_ens_socket"',
        '[[ $_ens_host != "$_ens_broker" ]] || FLUX_URI=local://$_ens_socket',
    ]


def gpu_lists(site: Site, numbers: Iterable[tuple[str, int]], number: str) -> list[str]:
    """Returns shell lines that list the GPUs of the node that they run on, in place of the pilot's node's.

    `numbers` gives each node a number, in rising order. The shell variable `number` is then no higher than that
    of its node, and above those of the nodes before.
    """
    if site.batch_system == "local":
        return []
    if site.batch_system != "flux":
        kept = f'. {quote(f"{site.service}/gpus.")}"$_ens_host" || exit'
        lines = [
            "# The GPUs that the node's broker was given.",
            _READ_HOST,
            "# shellcheck disable=SC1090",
            kept,
        ]
        return lines if site.settings.gpu_numbering == "launcher" else []
    variable = site.settings.gpu_variable or DEFAULT_GPU_VARIABLE
    lists = [(",".join(str(gpu.id) for gpu in site.nodes[node].gpus), last) for node, last in numbers]
    if not any(ids for ids, _ in lists):
        return []
    lasts = [list(alike)[-1] for _, alike in groupby(lists, key=itemgetter(0))]
    return [
        "# The GPUs that Flux has granted on the node.",
        f"unset {DEFAULT_GPU_VARIABLE}",
        *(f"(({number} > {last})) || export {variable}={ids}" for ids, last in reversed(lasts)),
    ]


def _address(site: Site) -> str:
    return f"{site.service}/flux.address"


def _brokers(site: Site, flux: str) -> LauncherCall:
    broker, first, address = f"{site.service}/broker.sh", f"{site.service}/first.sh", quote(_address(site))
    names = " ".join(dict.fromkeys(filter(None, (site.settings.gpu_variable, *_GPU_VARIABLES))))
    keep_gpu_lists = [
        _READ_HOST,
        f'{{ echo unset {names}; declare -p {names}; }} 2>/dev/null >{quote(f"{site.service}/gpus.")}"$_ens_host"',
    ]
    broker_lines = [
        "#!/bin/bash",
        RESET,
        *keep_gpu_lists,
        f"exec {join([flux, 'start', *site.own_options(WIDE_TREE), BASH, first])}",
        "",
    ]
    first_lines = [
        "#!/bin/bash",
        RESET,
        "# The instance's first program. Says where the instance is; it lasts as long as this script.",
        _READ_HOST,
        f'echo "$_ens_host ${{FLUX_URI#local://}}" >{address}.new && mv {address}.new {address} || exit',
        "trap 'exit 0' HUP TERM  # Or the broker would log an error.",
        "sleep infinity & wait",
        "",
    ]
    call = _on_every_node(site, (BASH, broker))
    return replace(call, files={**call.files, broker: "\n".join(broker_lines), first: "\n".join(first_lines)})


def _on_every_node(site: Site, command: Sequence[str]) -> LauncherCall:
    """Unbound, since ranks can use only the cores and GPUs that are open to their broker."""
    count = str(len(site.nodes))
    if site.batch_system == "slurm":
        step = one_per_node(site, list(site.nodes), command, "flux", ["--mpi=pmi2"])
        return replace(step, before=[f"cd -- {quote(site.shared)} || exit"])  # Where its host file is.
    if site.batch_system == "lsf":
        whole_nodes = ("-n", count), ("-r", "1"), ("-a", "1"), ("-c", "ALL_CPUS"), ("-g", "ALL_GPUS")
        own = site.own_options(*whole_nodes, ("-b", "none"), "--smpiargs=-disable_gpu_hooks")
        return LauncherCall(("jsrun", *own, *command), unset=BREAKS_JSRUN)
    if site.batch_system == "pbs":
        own = site.own_options(("-n", count), ("--ppn", "1"), ("--cpu-bind", "none"))
        return LauncherCall(("mpiexec", *own, *command))
    return LauncherCall(command)
