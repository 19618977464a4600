description: NCSA DeltaAI, 4 NVIDIA GH200 (Arm) per node
node:
  sockets: 4
  cores_per_socket: 72
  memory_mb: 480000
  scratch_mb: 3900000
  gpu_cores: [0-71, 72-143, 144-215, 216-287]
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
  queue: ghx4
  queues:
    ghx4: {max_minutes: 2880}
    ghx4-interactive: {max_nodes: 4, max_minutes: 120}
  other_queues: ask
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
unconfirmed:
  node.gpu_cores: the cores of GPUs 2 and 3 follow the pattern of 0 and 1
  node.memory_mb: the nominal size, of which the system takes a part
  batch.queues: from users' scripts
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
