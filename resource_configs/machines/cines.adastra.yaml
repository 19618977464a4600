description: CINES Adastra's MI250 nodes, 1 EPYC and 4 AMD MI250X (8 GPUs) per node
node:
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  # Slurm calls each of these regions a socket.
  cores_per_cache: 8
  memory_mb: 237568
  gpu_cores: [48-55, 56-63, 16-23, 24-31, 0-7, 8-15, 32-39, 40-47]
smt: 2
smt_levels: [1, 2]
gpus:
  variable: ROCR_VISIBLE_DEVICES
  # Slurm's own list is right in a job that has only part of a node too.
  numbering: launcher
network: slingshot
batch:
  system: slurm
  project_required: true
  gpu_option: --gpus-per-node={gpus}
  # A job names only its kind of node. The site picks the partition and the QOS.
  queue: MI250
  queues:
    MI250: {max_nodes: 356, max_minutes: 1440, options: [--constraint=MI250]}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCHDIR
unconfirmed:
  node.cpu_numbering: core c has the CPUs c and c + 64, as on Frontier
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
