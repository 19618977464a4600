description: TACC Vista's GH nodes, 1 NVIDIA GH200 (Arm) per node
node:
  cores_per_socket: 72
  memory_mb: 116000
  scratch_mb: 286000
  gpu_cores: [0-71]
smt: 1
smt_levels: [1]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # Slurm does not hand out the GPU: it comes with the node.
  numbering: node
  mps: daemon
batch:
  system: slurm
  # The site requires a number of tasks. Each call of ibrun is given its own.
  options: [--ntasks-per-node=1]
  replace_options: {--gres: null}
  queue: gh
  queues:
    gh: {max_nodes: 64, max_minutes: 2880, max_submitted: 40, max_running: 20}
    gh-dev: {max_nodes: 8, max_minutes: 120, max_submitted: 3, max_running: 1}
  shared_queues: []
  # The nodes of gg have no GPU, and twice the cores.
  other_queues: ask
  submit_from_jobs: false
launch:
  method: ibrun
  replace_options: {--gres: null}
  max_concurrent: 100
scratch: $SCRATCH
unconfirmed:
  launch.method: that srun may start the workers, and that today's ibrun works as its published version 1.8
  launch.max_concurrent: the site states no limit; this is Frontier's
