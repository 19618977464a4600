description: NCAR Derecho's CPU nodes, 2 EPYC per node
node:
  sockets: 2
  cores_per_socket: 64
  threads_per_core: 2
  numa_per_socket: 4
  cores_per_cache: 8
  memory_mb: 235000
smt: 1
smt_levels: [1, 2]
network: slingshot
batch:
  system: pbs
  project_required: true
  # The site sends a job to its CPU or its GPU nodes by what each chunk asks for.
  replace_options: {-l select: "-l select={value}:ncpus=128"}
  queue: main
  queues:
    main: {max_nodes: 2488, max_minutes: 720}
    develop: {max_nodes: 2, max_minutes: 360}
    preempt: {max_nodes: 2488, max_minutes: 6000}
  shared_queues: [develop]
launch:
  method: pals
scratch: /glade/derecho/scratch/{user}
unconfirmed:
  node.cpu_numbering: core c of n has the CPUs c and c + n
  node.numa_per_socket: four domains of 16 cores to a socket, as on the GPU nodes
