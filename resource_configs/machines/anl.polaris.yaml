description: ALCF Polaris, 1 EPYC and 4 NVIDIA A100 per node
node:
  cores_per_socket: 32
  threads_per_core: 2
  numa_per_socket: 4
  memory_mb: 512000
  scratch_mb: 3200000
  gpu_cores: [24-31, 16-23, 8-15, 0-7]
smt: 2
smt_levels: [1, 2]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  numbering: node
  mps: daemon
network: slingshot
batch:
  system: pbs
  project_required: true
  options:
    - -l place=scatter
    - -l filesystems=home:eagle
  # No queue takes all sizes, and prod drops a job that it cannot route without an error.
  automatic_queues: [prod, debug, debug-scaling, capacity]
  queues:
    prod:
      min_nodes: 10
      max_nodes: 496
      min_minutes: 5
      max_minutes: {10: 180, 25: 360, 100: 1440}
      max_submitted: 100
      max_running: 10
    debug: {max_nodes: 2, min_minutes: 5, max_minutes: 60}
    debug-scaling: {max_nodes: 10, min_minutes: 5, max_minutes: 60, max_submitted: 1}
    capacity: {max_nodes: 4, min_minutes: 5, max_minutes: 10080, max_submitted: 2, max_running: 1}
    preemptable: {max_nodes: 10, min_minutes: 5, max_minutes: 4320, max_submitted: 20}
  shared_queues: []
launch:
  method: pals
scratch: /eagle/{project}/{user}
local_scratch: /local/scratch
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  scratch: the site's customary path
