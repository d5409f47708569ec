/* Ranks that end straight after their last message, while their peers may still be receiving. */
#include "job.h"

int main(void)
{
    start(MPI_THREAD_SINGLE);
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            MPI_Send(&rank, 1, MPI_INT, peer, 0, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        int sender = rank;
        if (peer != rank)
            MPI_Recv(&sender, 1, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(sender == peer);
    }
    return finish();
}
