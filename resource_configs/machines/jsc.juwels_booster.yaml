description: JSC JUWELS Booster, 2 EPYC and 4 NVIDIA A100 per node
node:
  sockets: 2
  cores_per_socket: 24
  threads_per_core: 2
  numa_per_socket: 4
  memory_mb: 492000
  gpu_cores: [18-23, 6-11, 42-47, 30-35]
smt: 1
smt_levels: [1, 2]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  # The launcher's own list may have only one GPU for each rank.
  numbering: node
  mps: daemon
batch:
  system: slurm
  project_required: true
  queue: booster
  queues: {booster: {}, develbooster: {}, largebooster: {}}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCH
setup:
  # Without it the launcher picks a GPU for each rank.
  - export CUDA_VISIBLE_DEVICES=0,1,2,3
unconfirmed:
  smt: which level the site gives a job that names none
  batch.queues: the names are from users' scripts, and Slurm is left to check the limits
  launch.method: that ParaStation's psslurm honours --overlap and --distribution=arbitrary as Slurm does
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
