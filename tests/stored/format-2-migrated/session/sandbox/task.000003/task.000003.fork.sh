#!/bin/bash
# Starts the ranks, and ends with the first that fails. On TERM, they get their time to end.
trap 'wait; exit 143' TERM
for ((rank = 0; rank < 2; rank++)); do
    ENSEMBLE_FORK_RANK=$rank /bin/bash /tmp/study/sessions/stored-20261225-104055/sandbox/task.000003/task.000003.rank.sh &
done
for ((rank = 0; rank < 2; rank++)); do
    wait -n || exit
done
