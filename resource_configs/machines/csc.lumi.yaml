description: LUMI-G, 1 EPYC and 4 AMD MI250X (8 GPUs) per node
node:
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  cores_per_cache: 8
  reserved_cores: [0, 8, 16, 24, 32, 40, 48, 56]
  memory_mb: 491520
  gpu_cores: [48-55, 56-63, 16-23, 24-31, 0-7, 8-15, 32-39, 40-47]
smt: 1
smt_levels: [1, 2]
gpus:
  variable: ROCR_VISIBLE_DEVICES
  # Ids count within the job's cgroup, which on a shared node has only some of the GPUs.
  numbering: launcher
network: slingshot
batch:
  system: slurm
  project_required: true
  gpu_option: --gpus-per-node={gpus}
  smt_options: {1: --hint=nomultithread, 2: --hint=multithread}
  queue: standard-g
  queues:
    standard-g: {max_nodes: 1024, max_minutes: 2880, max_submitted: 210, max_running: 200}
    small-g: {max_nodes: 4, max_minutes: 4320, max_submitted: 210, max_running: 200}
    dev-g: {max_nodes: 32, max_minutes: 180, max_submitted: 2, max_running: 1}
  shared_queues: [small-g, dev-g]
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: /scratch/{project}/{user}
unconfirmed:
  batch.queues: the limits date from October 2024
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary path
