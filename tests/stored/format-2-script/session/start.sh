#!/bin/bash
# Starts the pilot or a worker, with the libraries that the client's Python has.
export _ens_left_LD_LIBRARY_PATH=${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH}
unset LD_LIBRARY_PATH
export _ens_left_LD_PRELOAD=${LD_PRELOAD+=$LD_PRELOAD}
unset LD_PRELOAD
export _ens_libraries=${LD_LIBRARY_PATH-}
exec /tmp/venv/bin/python -I -S "${0%/*}/ensemble.pyz" "$@"
