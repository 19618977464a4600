#!/bin/bash
# broken/stage.0002/repaired needs no shell, and was started just as by this. Run it to start the task again.
export ENSEMBLE_DEADLINE=''
export RP_SESSION_ID=stored-20261225-104055
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=local.localhost
export RP_SESSION_SANDBOX=/tmp/study/sessions/stored-20261225-104055
export RP_RESOURCE_SANDBOX=/tmp/study/sessions
export RP_PILOT_SANDBOX=/tmp/study/sessions/stored-20261225-104055/sandbox
export RP_PILOT_STAGING=/tmp/study/sessions/stored-20261225-104055/sandbox
export ENSEMBLE_SHARED=/tmp/study/sessions/stored-20261225-104055/sandbox
export ENSEMBLE_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export RP_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export ENSEMBLE_NODE=vm
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=broken/stage.0002/repaired
export ENSEMBLE_ATTEMPT=2
export ENSEMBLE_SANDBOX=/tmp/study/sessions/stored-20261225-104055/sandbox/task.000006
export RP_TASK_ID=task.000006
export RP_UNIT_ID=task.000006
export RP_TASK_NAME=task.000006,repaired,stage.0002,None,pipeline.0002,broken
export RP_UNIT_NAME=task.000006,repaired,stage.0002,None,pipeline.0002,broken
export RP_TASK_SANDBOX=/tmp/study/sessions/stored-20261225-104055/sandbox/task.000006
export PWD=/tmp/study/sessions/stored-20261225-104055/sandbox/task.000006
export ENSEMBLE_CPUS=0
export ENSEMBLE_GPUS=''
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=''
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
cd -- /tmp/study/sessions/stored-20261225-104055/sandbox/task.000006 || exit
echo hello
