/* Blocking and non-blocking collectives, on all ranks and on split communicators. */
#include "job.h"

static int value(int owner, int index)
{
    return owner * 1000003 + index;
}

static void exercise(MPI_Comm comm, int count)
{
    int me, size;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    const int total = count * size, root = count % size;
    int *out = zeroed(total * sizeof(int)), *in = zeroed(total * sizeof(int));
    for (int i = 0; i < total; i++)
        out[i] = in[i] = value(me, i);

    MPI_Bcast(in, count, MPI_INT, root, comm);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == value(root, i));

    MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, comm);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == value(size * (size - 1) / 2, size * i));

    MPI_Reduce(out, in, count, MPI_INT, MPI_MAX, root, comm);
    for (int i = 0; me == root && i < count; i++)
        CHECK(in[i] == value(size - 1, i));

    MPI_Scan(out, in, count, MPI_INT, MPI_SUM, comm);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == value(me * (me + 1) / 2, (me + 1) * i));

    MPI_Gather(out, count, MPI_INT, in, count, MPI_INT, root, comm);
    for (int i = 0; me == root && i < total; i++)
        CHECK(in[i] == value(i / count, i % count));

    MPI_Scatter(out, count, MPI_INT, in, count, MPI_INT, root, comm);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == value(root, me * count + i));

    MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, comm);
    for (int i = 0; i < total; i++)
        CHECK(in[i] == value(i / count, me * count + i % count));

    MPI_Reduce_scatter_block(out, in, count, MPI_INT, MPI_MIN, comm);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == value(0, me * count + i));

    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Iallgather(out, count, MPI_INT, in, count, MPI_INT, comm, &requests[0]);
    MPI_Ibarrier(comm, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    for (int i = 0; i < total; i++)
        CHECK(in[i] == value(i / count, i % count));
    free(out);
    free(in);
}

int main(void)
{
    static const int counts[] = {1, 13, 2049, 100003};
    MPI_Comm half;
    start(MPI_THREAD_SINGLE);
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    for (size_t i = 0; i < COUNT(counts); i++) {
        exercise(WORLD, counts[i]);
        exercise(half, counts[i]);
    }
    MPI_Comm_free(&half);
    return finish();
}
