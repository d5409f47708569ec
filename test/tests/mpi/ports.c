/* Two groups that meet through a port, whose short name must hold a worker's address. */
#include "job.h"

enum { ROUNDS = 20, LARGEST = 300000 };

int main(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm group, others, all;
    start(MPI_THREAD_SINGLE);
    const int serves = rank % 2 == 0;
    MPI_Comm_split(WORLD, serves, rank, &group);
    if (rank == 0)
        MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    if (serves)
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, group, &others);
    else
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, group, &others);

    int me;
    char *out = zeroed(LARGEST), *in = zeroed(LARGEST);
    MPI_Intercomm_merge(others, !serves, &all);
    MPI_Comm_rank(all, &me);
    const int before = (me + ranks - 1) % ranks, after = (me + 1) % ranks;
    for (int round = 0; round < ROUNDS; round++) {
        const int size = LARGEST >> round;
        fill(out, size, me + round);
        MPI_Sendrecv(out, size, MPI_BYTE, after, 0, in, size, MPI_BYTE, before, 0, all,
                     MPI_STATUS_IGNORE);
        CHECK(matches(in, size, before + round));
    }
    free(out);
    free(in);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&others);
    MPI_Comm_free(&group);
    if (rank == 0)
        MPI_Close_port(port);
    return finish();
}
