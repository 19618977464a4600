"""Reads the hardware of the node that this runs on, from the kernel's own files."""

import os
import re
from glob import glob
from typing import TypedDict

_ABOUT_GPUS = re.compile(r"SLURM_STEP_(ID|GPUS)|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK")


class Probe(TypedDict):
    cores: list[tuple[list[int], int, int, int]]
    """In hwloc's order, which is Slurm's and Flux's: the CPU ids, socket, NUMA domain and last-level cache."""
    open_cpus: list[int]
    gpus: list[list[int]]
    """In the order of the vendor's ids: the CPUs near each, where that is known."""
    vendor: str | None
    memory_mb: int


def probe(root: str | os.PathLike[str] = "") -> Probe:
    root = os.fspath(root)
    open_cpus = sorted(os.sched_getaffinity(0))
    nvidia, amd = _nvidia_gpus(root), _amd_gpus(root)
    memory = re.search(r"MemTotal:\s*(\d+)", _text(f"{root}/proc/meminfo"))
    vendor = None
    if nvidia:
        vendor = "nvidia"
    elif amd:
        vendor = "amd"
    return Probe(
        cores=_cores(f"{root}/sys/devices/system", open_cpus),
        open_cpus=open_cpus,
        gpus=[_ids(f"{root}/sys/bus/pci/devices/{address}/local_cpulist") for address in nvidia or amd],
        vendor=vendor,
        memory_mb=int(memory[1]) // 1024 if memory else 0,
    )


def gpu_variables() -> dict[str, str]:
    """Returns the variables by which the launcher has told this process its GPUs."""
    return {name: value for name, value in os.environ.items() if _ABOUT_GPUS.fullmatch(name)}


def _cores(system: str, open_cpus: list[int]) -> list[tuple[list[int], int, int, int]]:
    domains = sorted(glob("node[0-9]*", root_dir=f"{system}/node"))
    numa = {cpu: int(domain[4:]) for domain in domains for cpu in _ids(f"{system}/node/{domain}/cpulist")}
    online = _ids(f"{system}/cpu/online") or open_cpus
    cores, seen = [], set[int]()
    for cpu in online:
        if cpu in seen:
            continue
        directory = f"{system}/cpu/cpu{cpu}"
        threads = [t for t in _ids(f"{directory}/topology/thread_siblings_list") if t in online] or [cpu]
        socket = max(0, int(_text(f"{directory}/topology/physical_package_id") or 0))
        # Named by its first CPU. Without the file, a NUMA domain stands for the cache.
        cache = min(_ids(f"{directory}/cache/index3/shared_cpu_list"), default=-1 - numa.get(cpu, 0))
        cores.append((threads, socket, numa.get(cpu, 0), cache))
        seen.update(threads)
    # hwloc orders the sockets by their first CPU, and likewise the domains and the caches within each.
    first: dict[object, int] = {}
    keys = [[first.setdefault(core[1:depth], core[0][0]) for depth in (2, 3, 4)] + core[0] for core in cores]
    return [core for _, core in sorted(zip(keys, cores, strict=True))]


def _nvidia_gpus(root: str) -> list[str]:
    """Returns the GPUs' PCI addresses.

    The driver lists every GPU of the host, also in a container that has only some.
    """
    addresses, gpus = [], f"{root}/proc/driver/nvidia/gpus"
    for gpu in sorted(glob("*", root_dir=gpus)):
        minor = re.search(r"Device Minor:\s*(\d+)", _text(f"{gpus}/{gpu}/information"))
        if minor is None or os.path.exists(f"{root}/dev/nvidia{minor[1]}"):
            addresses.append(gpu.lower())
    # Sandboxed kernels pass the devices on without the driver's files.
    return addresses or [f"unknown{n}" for n, _ in enumerate(glob("nvidia[0-9]*", root_dir=f"{root}/dev"))]


def _amd_gpus(root: str) -> list[str]:
    addresses, nodes = [], f"{root}/sys/class/kfd/kfd/topology/nodes"
    for node in sorted(glob("[0-9]*", root_dir=nodes), key=int):
        values = {k: int(v) for k, v in re.findall(r"(\w+) (\d+)", _text(f"{nodes}/{node}/properties"))}
        if values.get("simd_count"):
            place = values.get("location_id", 0)
            addresses.append(
                f"{values.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"
            )
    return addresses


def _text(path: str) -> str:
    try:
        with open(path) as stream:
            return stream.read().strip()
    except OSError:
        return ""


def _ids(path: str) -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return [cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)]
