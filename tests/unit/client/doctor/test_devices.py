"""Which files are a node's GPUs, and what it means that a rank may not open some."""

from errno import EACCES, ENXIO, EPERM
from pathlib import Path

import pytest

from ensemble.client.doctor import devices

CUDA, ROCR, LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def make(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("variable", "names"),
    [
        (CUDA, ["nvidia2", "nvidia10"]),
        (ROCR, ["dri/renderD129", "dri/renderD130"]),
        (LEVEL_ZERO, ["dri/renderD131"]),
    ],
)
def test_each_vendors_files(variable, names):
    for name in ("nvidia10", "nvidia2", "nvidiactl", "nvidia-uvm"):
        make(f"dev/{name}")
    for number, vendor in enumerate(["0x1a03", "0x1002", "0x1002", "0x8086"], 128):
        make(f"sys/class/drm/renderD{number}/device/vendor", f"{vendor}\n")
    assert devices.files(variable, True, Path()) == [f"dev/{name}" for name in names]


def test_slurms_files_where_no_vendors_are_found(monkeypatch):
    lines = [
        "#Name=gpu File=/old",
        "NodeName=a[1-2] Name=gpu Type=t4 File=/g[0-1]",
        "name=gpu file=/g1,/h # two",
    ]
    make("etc/gres.conf", "\n".join([*lines, "Name=nic File=/nic0"]))
    monkeypatch.setenv("SLURM_CONF", "etc/slurm.conf")
    assert devices.files(CUDA, True, Path()) == ["/g0", "/g1", "/h"]
    assert devices.files(CUDA, False, Path()) == []


@pytest.mark.parametrize(
    ("value", "errors", "tiles", "device"),
    [
        ("1", {"a": EPERM, "b": 0, "c": ENXIO}, 1, "c"),
        ("2", {"a": EPERM, "b": 0, "c": 0}, 1, None),
        ("3", {"a": 0, "b": 0}, 2, "b, tile 1"),
        ("2", {"a": 0, "b": EACCES}, 2, None),
        ("GPU-1f", {"a": EPERM, "b": 0}, 1, "GPU-1f"),
        ("GPU-1f", {"a": EPERM}, 1, None),
        ("-1", {"a": 0}, 1, None),
        ("", {"a": 0}, 1, None),
    ],
)
def test_a_number_counts_only_the_devices_that_may_be_opened(value, errors, tiles, device):
    assert devices.device(value, errors, tiles) == device
    assert (devices.fault(value, errors, tiles) is None) == (device is not None)


def test_amds_gpus_need_the_drivers_file_too():
    assert devices.fault("0", {"a": 0, "/dev/kfd": EACCES}, 1) == "may not open /dev/kfd"
    assert devices.fault("1", {"a": 0, "/dev/kfd": 0}, 1) == "may open 1 of the node's 1 GPUs"
