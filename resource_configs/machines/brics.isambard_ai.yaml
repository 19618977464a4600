description: BriCS Isambard-AI (phase 2), 4 NVIDIA GH200 (Arm) per node
node:
  sockets: 4
  cores_per_socket: 72
  memory_mb: 460000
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
  queue: workq
  queues:
    workq: {max_nodes: 1320, max_minutes: 1440, max_submitted: 512, max_running: 256}
    # The site refuses this reservation beside a partition.
    interactive:
      max_nodes: 4
      max_minutes: 480
      options: [--reservation=interactive]
      max_submitted: 2
      max_running: 1
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCHDIR
unconfirmed:
  node.gpu_cores: GPU n belongs to socket n, as on Alps
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
