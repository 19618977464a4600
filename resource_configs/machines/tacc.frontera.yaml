description: TACC Frontera, 2 Xeon (Cascade Lake) per node
node:
  sockets: 2
  cores_per_socket: 28
  cpu_numbering: alternating
  memory_mb: 192000
  scratch_mb: 144000
smt: 1
smt_levels: [1]
batch:
  system: slurm
  # The site requires a number of tasks. Each call of ibrun is given its own.
  options: [--ntasks-per-node=1]
  replace_options: {--mem: null}
  automatic_queues: [small, normal]
  queues:
    small: {max_nodes: 2, max_minutes: 2880, max_submitted: 80, max_running: 15}
    normal: {min_nodes: 3, max_nodes: 512, max_minutes: 2880, max_submitted: 200, max_running: 75}
    large: {min_nodes: 513, max_nodes: 2048, max_minutes: 2880, max_submitted: 8, max_running: 1}
    development: {max_nodes: 40, max_minutes: 120, max_submitted: 2, max_running: 1}
    flex: {max_nodes: 128, max_minutes: 2880, max_submitted: 60, max_running: 15}
  shared_queues: []
  # The nodes of rtx and nvdimm are of other kinds.
  other_queues: ask
  submit_from_jobs: false
launch:
  method: ibrun
  replace_options: {--mem: null}
  max_concurrent: 100
scratch: $SCRATCH
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.method: that srun may start the workers, and that today's ibrun works as its published version 1.8
  launch.max_concurrent: the site states no limit; this is Frontier's
  node.threads_per_core: the guide's hardware table says that SMT is off, and another section assumes it on
