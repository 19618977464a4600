"""Renders the lines that start and stop NVIDIA's Multi-Process Service, where users run its daemon themselves."""

import hashlib

from launch_methods.shell import quote


def variables(job: str) -> dict[str, str]:
    """Returns the variables for the daemon and for every rank.

    `job` is a name that no other job on the node has.
    """
    # On the node's own disk: the directory holds sockets, and every node has its own daemon.
    # A socket's path holds 107 bytes, and a job's name may be longer.
    directory = f"/tmp/ensemble-mps-{hashlib.sha256(job.encode()).hexdigest()[:16]}"
    return {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}


def start_lines(job: str) -> list[str]:
    """Returns shell lines for each node, before its first task. The last one's status says whether MPS runs."""
    return [
        *_exports(job),
        '(umask 077 && mkdir -p "$CUDA_MPS_PIPE_DIRECTORY") &&',
        # Clients number the daemon's GPUs, so it must count them as the wrapper does.
        "    CUDA_DEVICE_ORDER=PCI_BUS_ID nvidia-cuda-mps-control -d",
    ]


def stop_lines(job: str) -> list[str]:
    return [*_exports(job), "echo quit | nvidia-cuda-mps-control", 'rm -rf -- "$CUDA_MPS_PIPE_DIRECTORY"']


def _exports(job: str) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in variables(job).items()]
