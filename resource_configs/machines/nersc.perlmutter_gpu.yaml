extends: nersc.perlmutter
description: NERSC Perlmutter's GPU nodes, 1 EPYC and 4 NVIDIA A100 per node
node:
  sockets: 1
  numa_per_socket: 4
  memory_mb: 256000
  gpu_cores: [48-63, 32-47, 16-31, 0-15]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # Slurm's own list is right in a job that has only part of a node too.
  numbering: launcher
  mps: daemon
batch:
  options: [--constraint=gpu]
  gpu_option: --gpus-per-node={gpus}
  queues:
    regular: {max_nodes: 1792}
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
