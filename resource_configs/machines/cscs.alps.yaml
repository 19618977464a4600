description: CSCS Alps (Daint), 4 NVIDIA GH200 a node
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
  # The site states no limit; this is Frontier's.
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCH
