#!/bin/bash
# pipeline.0000/stage.0000/md-2 needs no shell, and was started just as by this. Run it to start the task again.
export ENSEMBLE_DEADLINE=1798624558
export ENSEMBLE_DEADLINE_FILE=/tmp/pools-study/sessions/stored-20261230-094609/jobs/1/deadline
export RP_SESSION_ID=stored-20261230-094609
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=generic.slurm
export ENSEMBLE_SESSION=/tmp/pools-study/sessions/stored-20261230-094609
export RP_SESSION_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609
export RP_RESOURCE_SANDBOX=/tmp/pools-study/sessions
export ENSEMBLE_SHARED=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
export RP_PILOT_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
export RP_PILOT_STAGING=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
export ENSEMBLE_NODE=node2
export ENSEMBLE_RANK=0
export RP_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=pipeline.0000/stage.0000/md-2
export ENSEMBLE_ATTEMPT=1
export RP_TASK_ID=task.000001
export RP_UNIT_ID=task.000001
export RP_TASK_NAME=task.000001,md-2,stage.0000,None,pipeline.0000,None
export RP_UNIT_NAME=task.000001,md-2,stage.0000,None,pipeline.0000,None
export ENSEMBLE_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000001
export RP_TASK_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000001
export PWD=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000001
export ENSEMBLE_CPUS=0,1
export ENSEMBLE_GPUS=0,1,2,3
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=0,1,2,3
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=4
cd -- /tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000001 || exit
taskset -cp 0,1 $$ >/dev/null
sleep 2
