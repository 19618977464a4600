"""How a run gets its Flux instance: the job is one, or one is started with a broker on each of its nodes."""

from collections.abc import Sequence
from dataclasses import replace

from launch_methods.base import BASH, Call, Site
from launch_methods.jsrun import BREAKS_JSRUN
from launch_methods.launch import call_lines
from launch_methods.options import RESET
from launch_methods.shell import indent, join, quote
from launch_methods.slurm_steps import one_per_node

WIDE_TREE = "--broker-opts=-Stbon.topo=kary:256"
"""An instance outlives a lost node unless its broker routes for others, and in a wide tree few do."""

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_READ_HOST = "read -r _ens_host </proc/sys/kernel/hostname"


def around(site: Site, flux: str, command: Sequence[str], ready: str) -> Call:
    """Returns the call that runs `command` beside the pilot, as a client of the instance.

    `command` makes the file `ready`. If it fails after that, the instance goes on without it.
    """
    script = f"{site.service}/flux.sh"
    contact = quote(f"{site.service}/submitter.contact")
    lines = ["#!/bin/bash", RESET, f"remove_contact() {{ rm -f -- {contact}; }}", "trap remove_contact EXIT"]
    lines.append("trap 'wait; exit 143' TERM")
    start = f"_ENS_PILOT=$PPID {join(command)} &"
    if site.batch_system == "flux":
        return Call((BASH, script), files={script: "\n".join([*lines, start, "wait $!", ""])})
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
    return Call((BASH, script), files={**brokers.files, script: "\n".join(lines)})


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


def gpu_lists(site: Site) -> list[str]:
    """Returns shell lines that restore the lists of GPUs that the batch system gave to this node's broker."""
    if not _keeps_gpu_lists(site):
        return []
    return [
        "# Flux hands on the environment of the pilot's node, whose GPUs may be others.",
        _READ_HOST,
        "# shellcheck disable=SC1090",
        f'. {quote(f"{site.service}/gpus.")}"$_ens_host" || exit',
    ]


def _keeps_gpu_lists(site: Site) -> bool:
    return site.settings.gpu_numbering == "launcher" and site.batch_system not in ("flux", "local")


def _address(site: Site) -> str:
    return f"{site.service}/flux.address"


def _brokers(site: Site, flux: str) -> Call:
    broker, first, address = f"{site.service}/broker.sh", f"{site.service}/first.sh", quote(_address(site))
    names = " ".join(dict.fromkeys(filter(None, (site.settings.gpu_variable, *_GPU_VARIABLES))))
    keep_gpu_lists = [
        _READ_HOST,
        f'{{ echo unset {names}; declare -p {names}; }} 2>/dev/null >{quote(f"{site.service}/gpus.")}"$_ens_host"',
    ]
    broker_lines = [
        "#!/bin/bash",
        RESET,
        *(keep_gpu_lists if _keeps_gpu_lists(site) else ()),
        f"exec {join([flux, 'start', *site.own_options(WIDE_TREE), BASH, first])}",
        "",
    ]
    first_lines = [
        "#!/bin/bash",
        RESET,
        "# The instance's first program. Says where the instance is; it lasts as long as this script.",
        _READ_HOST,
        f'echo "$_ens_host ${{FLUX_URI#local://}}" >{address}.new && mv {address}.new {address} || exit',
        "exec sleep infinity",
        "",
    ]
    call = _on_every_node(site, (BASH, broker))
    return replace(call, files={**call.files, broker: "\n".join(broker_lines), first: "\n".join(first_lines)})


def _on_every_node(site: Site, command: Sequence[str]) -> Call:
    """Unbound, since ranks can use only the cores and GPUs that are open to their broker."""
    count = str(len(site.nodes))
    if site.batch_system == "slurm":
        return one_per_node(site, list(site.nodes), command, "flux", ["--mpi=pmi2"])
    if site.batch_system == "lsf":
        whole_nodes = ("-n", count), ("-r", "1"), ("-a", "1"), ("-c", "ALL_CPUS"), ("-g", "ALL_GPUS")
        own = site.own_options(*whole_nodes, ("-b", "none"), "--smpiargs=-disable_gpu_hooks")
        return Call(("jsrun", *own, *command), unset=BREAKS_JSRUN)
    if site.batch_system == "pbs":
        own = site.own_options(("-n", count), ("--ppn", "1"), ("--cpu-bind", "none"))
        return Call(("mpiexec", *own, *command))
    return Call(command)
