/* The ring example, in MPI. */
#include "../mpi/job.h"

enum { LEN = 1 << 18 };

int main(void)
{
    static int outgoing[LEN], incoming[LEN];
    start(MPI_THREAD_SINGLE);
    for (int hops = 1; hops <= ranks; hops++) {
        int origin = (rank + ranks - hops) % ranks;
        for (int i = 0; i < LEN; i++)
            outgoing[i] = hops == 1 ? rank : incoming[i];
        MPI_Sendrecv(outgoing, LEN, MPI_INT, right, 0, incoming, LEN, MPI_INT, left, 0, WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < LEN; i++)
            CHECK(incoming[i] == origin);
    }
    return finish();
}
