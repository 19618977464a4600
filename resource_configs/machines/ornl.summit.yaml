description: OLCF Summit (shut down in November 2024), 2 POWER9 and 6 NVIDIA V100 per node
node:
  sockets: 2
  cores_per_socket: 22
  threads_per_core: 4
  cpu_numbering: adjacent
  reserved_cores: [21, 43]
  memory_mb: 512000
  scratch_mb: 1600000
  gpu_cores: [0-20, 0-20, 0-20, 22-42, 22-42, 22-42]
smt: 4
smt_levels: [1, 2, 4]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # A resource set's GPUs are renumbered from 0, and jsrun's own list follows that.
  numbering: launcher
  # Without the flag, a GPU admits one process.
  mps: gpumps
batch:
  system: lsf
  submit_by: argument
  launch_node: true
  project_required: true
  smt_options: {1: -alloc_flags smt1, 2: -alloc_flags smt2, 4: -alloc_flags smt4}
  local_scratch_options: [-alloc_flags NVME]
  queue: batch
  queues:
    batch: {max_nodes: 4608, max_minutes: {1: 120, 46: 360, 92: 720, 922: 1440}, max_submitted: 100}
    debug: {max_nodes: 4608, max_minutes: 120, max_submitted: 1}
    batch-hm: {max_nodes: 54, max_minutes: 1440}
    killable: {max_nodes: 91, max_minutes: 1440}
launch:
  method: jsrun
  # A user has 4,096 processes on the launch node; a step takes three, and its shell one.
  max_concurrent: 1000
  max_steps: 100000
scratch: $MEMBERWORK/{project_lower}
local_scratch: /mnt/bb/$USER
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  scratch: the site's customary path
