description: CINES Adastra's Genoa nodes, 2 EPYC per node
node:
  sockets: 2
  cores_per_socket: 96
  threads_per_core: 2
  numa_per_socket: 4
  # Slurm calls each of these regions a socket.
  cores_per_cache: 8
  memory_mb: 761856
smt: 2
smt_levels: [1, 2]
network: slingshot
batch:
  system: slurm
  project_required: true
  # A job names only its kind of node. The site picks the partition and the QOS.
  queue: GENOA
  queues:
    GENOA: {max_nodes: 544, max_minutes: 1440, options: [--constraint=GENOA]}
launch:
  method: srun
  max_concurrent: 100
  max_steps: 40000
scratch: $SCRATCHDIR
unconfirmed:
  node.cpu_numbering: core c has the CPUs c and c + 192
  node.numa_per_socket: four domains of 24 cores to a socket
  launch.max_concurrent: the site states no limit; this is Frontier's
  launch.max_steps: Slurm's default
  scratch: the site's customary variable
