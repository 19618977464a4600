description: LLNL Lassen (retired), 2 POWER9 and 4 NVIDIA V100 per node
node:
  sockets: 2
  cores_per_socket: 22
  threads_per_core: 4
  cpu_numbering: adjacent
  reserved_cores: [0, 1, 22, 23]
  memory_mb: 256000
  gpu_cores: [2-21, 2-21, 24-43, 24-43]
smt: 4
smt_levels: [1, 2, 4]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # Steps have no cgroup here: jsrun lists a resource set's GPUs by their node-level ids.
  numbering: launcher
batch:
  system: lsf
  launch_node: true
  project_required: true
  project_option: -G {project}
  smt_options: {1: -alloc_flags smt1, 2: -alloc_flags smt2, 4: -alloc_flags smt4}
  queue: pbatch
  queues:
    pbatch: {max_nodes: 256, max_minutes: 720}
    pdebug: {max_nodes: 18, max_minutes: 120}
launch:
  method: jsrun
  max_concurrent: 1000
  max_steps: 100000
scratch: /p/gpfs1/{user}
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  smt_levels: that levels 1 and 2 exist, as on Summit
  gpus.mps: that ranks can share a GPU without it
  launch.max_concurrent: the site states no limit; this is Summit's
  scratch: the site's customary path
