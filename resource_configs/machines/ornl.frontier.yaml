description: OLCF Frontier, 1 EPYC and 4 AMD MI250X (8 GPUs) per node
node:
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  cores_per_cache: 8
  # The site's default, -S 8. A job that frees these cores needs -S 0 too.
  reserved_cores: [0, 8, 16, 24, 32, 40, 48, 56]
  memory_mb: 512000
  scratch_mb: 3840000
  gpu_cores: [48-55, 56-63, 16-23, 24-31, 0-7, 8-15, 32-39, 40-47]
smt: 1
smt_levels: [1, 2]
gpus:
  variable: ROCR_VISIBLE_DEVICES
  numbering: node
network: slingshot
batch:
  system: slurm
  project_required: true
  gpu_option: --gpus-per-node={gpus}
  local_scratch_options: [--constraint=nvme]
  queue: batch
  queues:
    batch: {max_nodes: 9472, max_minutes: {1: 120, 92: 360, 184: 720}, max_submitted: 100}
    extended: {max_nodes: 64, max_minutes: 1440, max_submitted: 100, max_running: 1}
    debug:
      max_nodes: 9472
      max_minutes: 120
      options: [--partition=batch, --qos=debug]
      max_submitted: 1
      allows_chains: false
  shared_queues: []
launch:
  method: srun
  # The site's advice. For more MPI tasks at once it points to Flux inside the job.
  max_concurrent: 100
  max_steps: 40000
scratch: $MEMBERWORK/{project_lower}
local_scratch: /mnt/bb/$USER
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.max_steps: Slurm's default
  scratch: the site's customary path
