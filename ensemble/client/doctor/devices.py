"""Whether a rank may open the GPU that its variable names. A cgroup can deny it, whatever the variable says."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ensemble.batch import hostlist

_SLURM_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")
_PCI_VENDORS = {
    "ROCR_VISIBLE_DEVICES": "0x1002",
    "HIP_VISIBLE_DEVICES": "0x1002",
    "ZE_AFFINITY_MASK": "0x8086",
}
_DENIED = (errno.EPERM, errno.EACCES)
AMD_DRIVER = "/dev/kfd"
"""A program needs this besides its GPU's own file."""


def files(variable: str, under_slurm: bool, root: Path = Path("/")) -> list[str]:
    """Returns the device files of this node's GPUs, in the order in which `variable` counts them."""
    if vendor := _PCI_VENDORS.get(variable):
        found = [
            root / "dev/dri" / entry.name
            for entry in root.glob("sys/class/drm/renderD*")
            if _text(entry / "device/vendor").strip() == vendor
        ]
    else:
        found = [path for path in root.glob("dev/nvidia*") if re.fullmatch(r"nvidia\d+", path.name)]
    of_vendor = sorted(map(str, found), key=lambda path: (len(path), path))
    return of_vendor or (list(dict.fromkeys(_from_gres_conf())) if under_slurm else [])


def fault(value: str, errors: Mapping[str, int], tiles: int) -> str | None:
    """Returns why a rank whose GPU variable has `value` gets no GPU. `errors` has the errno of opening each file."""
    if errors.get(AMD_DRIVER) in _DENIED:
        return f"may not open {AMD_DRIVER}"
    if device(value, errors, tiles):
        return None
    denied = next(((path, number) for path, number in errors.items() if number in _DENIED), None)
    why = f" ({denied[0]}: {os.strerror(denied[1])})" if denied else ""
    return f"may open {len(_allowed(errors))} of the node's {len(errors.keys() - {AMD_DRIVER})} GPUs{why}"


def device(value: str, errors: Mapping[str, int], tiles: int) -> str | None:
    """Returns the GPU that `value` means, or None. Runtimes count only the devices that they may open."""
    allowed = _allowed(errors)
    if not value.isdecimal():
        return value if allowed and value.startswith(("GPU-", "MIG-")) else None
    index, tile = divmod(int(value), tiles)
    return None if index >= len(allowed) else allowed[index] + f", tile {tile}" * (tiles > 1)


def _allowed(errors: Mapping[str, int]) -> list[str]:
    return [path for path, number in errors.items() if number not in _DENIED and path != AMD_DRIVER]


def _from_gres_conf() -> Iterator[str]:
    """Yields the files of all nodes' GPUs. A rank passes over those that its node lacks."""
    own = [os.path.dirname(path)] if (path := os.environ.get("SLURM_CONF")) else []
    texts = (_text(Path(directory, "gres.conf")) for directory in (*own, *_SLURM_DIRECTORIES))
    for line in next(filter(None, texts), "").splitlines():
        keys = {key.lower(): value for key, value in re.findall(r"(\w+)=(\S+)", line.partition("#")[0])}
        if keys.get("name") == "gpu" and "file" in keys:
            yield from hostlist.expand(keys["file"])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
