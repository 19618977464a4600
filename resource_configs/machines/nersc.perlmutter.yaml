description: NERSC Perlmutter's CPU nodes, 2 EPYC per node
node:
  sockets: 2
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  cores_per_cache: 8
  memory_mb: 512000
smt: 2
smt_levels: [1, 2]
network: slingshot
batch:
  system: slurm
  project_required: true
  options: [--constraint=cpu]
  queue_option: --qos={queue}
  # The site's own default is debug.
  queue: regular
  queues:
    regular: {max_nodes: 3072, max_minutes: 2880}
    debug: {max_nodes: 8, max_minutes: 30}
  shared_queues: [shared]
  # The site asks for one or two Slurm calls a minute.
  poll_seconds: 60
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCH
unconfirmed:
  node.numa_per_socket: four domains of 16 cores to a socket
  node.cores_per_cache: eight, as on other EPYC 7763
  node.memory_mb: the nominal size, of which the system takes a part
  batch.queues: the limits may be out of date
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
