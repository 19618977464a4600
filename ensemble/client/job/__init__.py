"""Works out the job that a run needs: its nodes, its size, and whether every task fits it."""
