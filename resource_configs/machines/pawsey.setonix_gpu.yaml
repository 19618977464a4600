description: Pawsey Setonix's GPU nodes, 1 EPYC and 4 AMD MI250X (8 GPUs) per node
node:
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  # Slurm calls each of these regions a socket.
  cores_per_cache: 8
  memory_mb: 256000
  gpu_cores: [48-55, 56-63, 16-23, 24-31, 0-7, 8-15, 32-39, 40-47]
smt: 1
smt_levels: [1, 2]
gpus:
  variable: ROCR_VISIBLE_DEVICES
  # Slurm's own list is right in a job that has only part of a node too.
  numbering: launcher
network: slingshot
batch:
  system: slurm
  project_required: true
  # Memory comes with the GPUs, and may not be asked for.
  replace_options: {--mem: null}
  queue: gpu
  queues: {gpu: {}, gpu-dev: {}}
launch:
  method: srun
  replace_options: {--mem: null}
  max_concurrent: 100
  max_steps: 40000
scratch: $MYSCRATCH
unconfirmed:
  node.cpu_numbering: core c has the CPUs c and c + 64, as on Frontier
  node.reserved_cores: none, going by a user's output
  node.memory_mb: the nominal size, of which the system takes a part
  batch.queues: the names are from users' scripts, and Slurm is left to check the limits
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
