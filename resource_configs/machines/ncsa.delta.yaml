description: NCSA Delta's A100x4 and A40x4 nodes, 1 EPYC and 4 NVIDIA GPUs per node
node:
  cores_per_socket: 64
  numa_per_socket: 4
  cores_per_cache: 8
  memory_mb: 256000
  scratch_mb: 1500000
  gpu_cores: [48-63, 32-47, 16-31, 0-15]
smt: 1
smt_levels: [1]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # Slurm's own list is right in a job that has only part of a node too.
  numbering: launcher
  mps: daemon
network: slingshot
batch:
  system: slurm
  gpu_option: --gpus-per-node={gpus}
  queue: gpuA100x4
  queues:
    gpuA100x4: {max_minutes: 2880}
    gpuA100x4-interactive: {max_nodes: 4, max_minutes: 60}
    gpuA100x4-preempt: {max_minutes: 2880}
    gpuA40x4: {max_minutes: 2880}
    gpuA40x4-interactive: {max_nodes: 4, max_minutes: 60}
    gpuA40x4-preempt: {max_minutes: 2880}
  # The nodes of cpu, gpuA100x8 and gpuH200x8 are of other kinds.
  other_queues: ask
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
