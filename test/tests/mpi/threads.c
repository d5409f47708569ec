/* MPI_THREAD_MULTIPLE: four threads of each rank send and receive at once. */
#include "job.h"
#include <pthread.h>

enum { THREADS = 4, ROUNDS = 40, LARGEST = 200000 };

static void *exchange(void *argument)
{
    static const int sizes[] = {0, 8, 3000, LARGEST};
    const int tag = *(const int *)argument;
    char *out = zeroed(LARGEST), *in = zeroed(LARGEST);
    for (int round = 0; round < ROUNDS; round++) {
        const int size = sizes[(round + tag) % COUNT(sizes)], seed = round * THREADS + tag;
        MPI_Request send;
        fill(out, size, seed + rank);
        MPI_Isend(out, size, MPI_BYTE, right, tag, WORLD, &send);
        MPI_Recv(in, size, MPI_BYTE, left, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK(matches(in, size, seed + left));
    }
    free(out);
    free(in);
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    int tags[THREADS];
    start(MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++) {
        tags[i] = i;
        CHECK(pthread_create(&threads[i], NULL, exchange, &tags[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return finish();
}
