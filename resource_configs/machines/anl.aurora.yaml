description: ALCF Aurora, 2 Xeon Max and 6 Intel Max 1550 (12 tiles) per node
node:
  sockets: 2
  cores_per_socket: 52
  threads_per_core: 2
  reserved_cores: [0, 52]
  memory_mb: 960000
  gpu_cores: [1-51, 1-51, 1-51, 53-103, 53-103, 53-103]
  tiles_per_gpu: 2
smt: 2
smt_levels: [1, 2]
gpus:
  variable: ZE_AFFINITY_MASK
  numbering: node
network: slingshot
batch:
  system: pbs
  project_required: true
  options:
    - -l place=scatter
    - -l filesystems=flare
  # No queue takes all sizes.
  automatic_queues: [prod, debug, debug-scaling, capacity]
  queues:
    prod:
      min_nodes: 256
      max_nodes: 10624
      min_minutes: 5
      max_minutes: {256: 720, 1025: 1080, 2000: 1440}
      max_submitted: 100
      max_running: 10
    debug: {max_nodes: 2, min_minutes: 5, max_minutes: 60, max_submitted: 1}
    debug-scaling: {min_nodes: 2, max_nodes: 256, min_minutes: 5, max_minutes: 60, max_submitted: 1}
    capacity: {max_nodes: 16, min_minutes: 5, max_minutes: 10080, max_submitted: 5, max_running: 2}
  shared_queues: []
launch:
  method: pals
scratch: /flare/{project}/{user}
unconfirmed:
  scratch: the site's customary path
