description: CINES Adastra's MI300 nodes, 4 AMD MI300A per node
node:
  sockets: 4
  cores_per_socket: 24
  threads_per_core: 2
  cores_per_cache: 8
  # The GPUs use this memory too.
  memory_mb: 512000
  gpu_cores: [0-23, 24-47, 48-71, 72-95]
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
  queue: MI300
  queues:
    MI300: {max_nodes: 28, max_minutes: 1440, options: [--constraint=MI300]}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCHDIR
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
