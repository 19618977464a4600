#!/bin/bash
# Starts case-007/run/solver. Run this, in a job with the same nodes, to start it again.
cd -- /tmp/study/sessions/stored-20261225-104055/sandbox/task.000000 || exit
exec /bin/bash /tmp/study/sessions/stored-20261225-104055/sandbox/task.000000/task.000000.fork.sh
