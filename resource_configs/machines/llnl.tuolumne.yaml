description: LLNL Tuolumne, 4 AMD MI300A per node, in the default GPU mode (SPX)
node:
  sockets: 4
  cores_per_socket: 24
  threads_per_core: 2
  cores_per_cache: 8
  reserved_cores: [0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88]
  # The GPUs use this memory too.
  memory_mb: 512000
  gpu_cores: [0-23, 24-47, 48-71, 72-95]
smt: 2
smt_levels: [1, 2]
gpus:
  variable: ROCR_VISIBLE_DEVICES
  numbering: node
network: slingshot
batch:
  system: flux
  project_required: true
  queue: pbatch
  queues: {pbatch: {}, pdebug: {}}
launch:
  method: flux
scratch: /p/lustre5/{user}
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  batch.queues: Flux is left to check the limits
  scratch: the site's customary path
