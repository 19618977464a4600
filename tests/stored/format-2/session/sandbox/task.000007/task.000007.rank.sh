#!/bin/bash
# broken/stage.0002/unwanted needs no shell, and was started just as by this. Run it to start the task again.
export ENSEMBLE_DEADLINE=''
export RP_SESSION_ID=stored-20261230-025550
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=local.localhost
export RP_SESSION_SANDBOX=/tmp/study/sessions/stored-20261230-025550
export RP_RESOURCE_SANDBOX=/tmp/study/sessions
export ENSEMBLE_DEADLINE_FILE=/tmp/study/sessions/stored-20261230-025550/jobs/2/deadline
export ENSEMBLE_SHARED=/tmp/study/sessions/stored-20261230-025550/sandbox
export RP_PILOT_SANDBOX=/tmp/study/sessions/stored-20261230-025550/sandbox
export RP_PILOT_STAGING=/tmp/study/sessions/stored-20261230-025550/sandbox
export ENSEMBLE_NODE=vm
export ENSEMBLE_RANK=0
export RP_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=broken/stage.0002/unwanted
export ENSEMBLE_ATTEMPT=2
export RP_TASK_ID=task.000007
export RP_UNIT_ID=task.000007
export RP_TASK_NAME=task.000007,unwanted,stage.0002,None,pipeline.0002,broken
export RP_UNIT_NAME=task.000007,unwanted,stage.0002,None,pipeline.0002,broken
export ENSEMBLE_SANDBOX=/tmp/study/sessions/stored-20261230-025550/sandbox/task.000007
export RP_TASK_SANDBOX=/tmp/study/sessions/stored-20261230-025550/sandbox/task.000007
export PWD=/tmp/study/sessions/stored-20261230-025550/sandbox/task.000007
export ENSEMBLE_CPUS=0
export ENSEMBLE_GPUS=''
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=''
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
cd -- /tmp/study/sessions/stored-20261230-025550/sandbox/task.000007 || exit
true
