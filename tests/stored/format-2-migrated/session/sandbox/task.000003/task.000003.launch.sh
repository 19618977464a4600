#!/bin/bash
# Starts case-1.10/run/solver. Run this, in a job with the same nodes, to start it again.
cd -- /tmp/study/sessions/stored-20261225-104055/sandbox/task.000003 || exit
exec /bin/bash /tmp/study/sessions/stored-20261225-104055/sandbox/task.000003/task.000003.fork.sh
