extends: ncar.derecho
description: NCAR Derecho's GPU nodes, 1 EPYC and 4 NVIDIA A100 per node
node:
  sockets: 1
  numa_per_socket: 4
  memory_mb: 512000
  gpu_cores: [48-63, 32-47, 16-31, 0-15]
gpus:
  variable: CUDA_VISIBLE_DEVICES
  numbering: node
  mps: daemon
batch:
  replace_options: {-l select: "-l select={value}:ncpus=64:ngpus=4"}
  queues:
    main: {max_nodes: 82}
    preempt: {max_nodes: 82}
unconfirmed:
  node.gpu_cores: >-
    GPU 3 - n belongs to NUMA domain n, as on the like nodes of Perlmutter and Delta; the site's example gives
    domain n GPU n
  node.memory_mb: the nominal size, of which the system takes a part
