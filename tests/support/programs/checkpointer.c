/* Works until a rank gets SIGUSR1. Then the ranks agree to save, each writes the file saved.RANK, and they exit
   with 3. Rank 0 needs as many seconds for that as the argument says. Where such a file exists, the work is done.
   SIGTERM is left as it was inherited. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t warned;

static void note(int number) { warned = number; }

static void touch(const char *name, int rank) {
    char path[64];
    snprintf(path, sizeof path, "%s.%d", name, rank);
    fclose(fopen(path, "w"));
}

int main(int argc, char **argv) {
    int rank, mine, any = 0, is_done = access("saved.0", F_OK) == 0;
    signal(SIGUSR1, note);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    touch("begun", rank);
    while (!is_done && !any) {
        usleep(200000);
        mine = warned;
        MPI_Allreduce(&mine, &any, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    MPI_Finalize();
    if (is_done) return 0;
    for (unsigned left = rank == 0 ? atoi(argv[1]) : 0; left;) left = sleep(left);
    touch("saved", rank);
    return 3;
}
