/* The start and end of each MPI test program. */
#ifndef JOB_H
#define JOB_H

#include "../check.h"
#include <mpi.h>

#define WORLD MPI_COMM_WORLD

/* This process, and its neighbours in a ring of all. */
static int rank, ranks, left, right;

static inline void start(int threading)
{
    int provided;
    MPI_Init_thread(NULL, NULL, threading, &provided);
    CHECK(provided >= threading);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
}

static inline int finish(void)
{
    MPI_Finalize();
    puts("passed");
    return 0;
}

#endif
