description: CSCS Alps (Daint), 4 NVIDIA GH200 per node
node:
  sockets: 4
  cores_per_socket: 72
  memory_mb: 480000
  gpu_cores: [0-71, 72-143, 144-215, 216-287]
smt: 1
smt_levels: [1]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  numbering: node
  mps: daemon
network: slingshot
batch:
  system: slurm
  project_required: true
  gpu_option: --gpus-per-node={gpus}
  queue: normal
  queues:
    normal: {max_minutes: 1440}
    debug: {max_nodes: 2, max_minutes: 30}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCH
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
