description: JSC JUPITER Booster, 4 NVIDIA GH200 (Arm) per node
node:
  sockets: 4
  cores_per_socket: 72
  memory_mb: 480000
  gpu_cores: [0-71, 72-143, 144-215, 216-287]
smt: 1
smt_levels: [1]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # The launcher's own list may have only one GPU for each rank.
  numbering: node
  mps: daemon
batch:
  system: slurm
  project_required: true
  queue: booster
  queues: {booster: {}, largebooster: {}}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
# Compute nodes mount /e, and not /p.
scratch: /e/scratch/{project}/{user}
setup:
  # Without it the launcher picks a GPU for each rank.
  - export CUDA_VISIBLE_DEVICES=0,1,2,3
unconfirmed:
  node.gpu_cores: GPU n belongs to socket n, as on Alps
  node.memory_mb: the nominal size, of which the system takes a part
  batch.queues: the names are from users' scripts, and Slurm is left to check the limits
  launch.method: that ParaStation's psslurm honours --overlap and --distribution=arbitrary as Slurm does
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary path
