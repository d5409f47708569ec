/* 8-byte latency and message rate between two MPI ranks, by the method of ucp_bench. */
#include "../c/batches.h"

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, MESSAGES_PER_BATCH = 8192, TAG_DATA = 1, TAG_ACK };

static int rank;
static uint64_t sequence;

static void check(uint64_t received, uint64_t expected)
{
    if (received != expected) {
        fputs("mpi_bench: a message arrived damaged or out of order\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void ping_pong(void)
{
    for (int i = 0; i < MESSAGES_PER_BATCH / 2; i++) {
        uint64_t number = ++sequence, received;
        if (rank == 0)
            MPI_Send(&number, 1, MPI_UINT64_T, 1, TAG_DATA, MPI_COMM_WORLD);
        MPI_Recv(&received, 1, MPI_UINT64_T, !rank, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(received, number);
        if (rank == 1)
            MPI_Send(&number, 1, MPI_UINT64_T, 0, TAG_DATA, MPI_COMM_WORLD);
    }
}

static void windows(void)
{
    uint64_t numbers[WINDOW];
    MPI_Request requests[WINDOW];
    for (int i = 0; i < MESSAGES_PER_BATCH / WINDOW; i++) {
        if (rank == 0) {
            for (int slot = 0; slot < WINDOW; slot++) {
                numbers[slot] = ++sequence;
                MPI_Isend(&numbers[slot], 1, MPI_UINT64_T, 1, TAG_DATA, MPI_COMM_WORLD, &requests[slot]);
            }
            MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
            MPI_Recv(NULL, 0, MPI_BYTE, 1, TAG_ACK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        } else {
            for (int slot = 0; slot < WINDOW; slot++)
                MPI_Irecv(&numbers[slot], 1, MPI_UINT64_T, 0, TAG_DATA, MPI_COMM_WORLD, &requests[slot]);
            MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
            for (int slot = 0; slot < WINDOW; slot++)
                check(numbers[slot], ++sequence);
            MPI_Send(NULL, 0, MPI_BYTE, 0, TAG_ACK, MPI_COMM_WORLD);
        }
    }
}

static double seconds_per_message(void (*batch)(void), double budget)
{
    struct batches batches = {0};
    for (int more = 1; more;) {
        const struct watch watch = start_watch();
        batch();
        const double took = read_clock(CLOCK_MONOTONIC) - watch.wall;
        int votes[] = {rank == 0 && batches.seconds + took < budget, was_disturbed(watch)};
        MPI_Allreduce(MPI_IN_PLACE, votes, 2, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
        add_batch(&batches, took, votes[1]);
        more = votes[0];
    }
    return seconds_per_batch(batches) / MESSAGES_PER_BATCH;
}

int main(int count, char **arguments)
{
    if (count != 4 || strcmp(arguments[2], "-t") != 0 ||
        (strcmp(arguments[1], "tag_lat") != 0 && strcmp(arguments[1], "tag_bw") != 0)) {
        fputs("usage: mpirun -n 2 mpi_bench tag_lat|tag_bw -t SECONDS\n", stderr);
        return 2;
    }
    void (*batch)(void) = strcmp(arguments[1], "tag_lat") == 0 ? ping_pong : windows;
    const double budget = atof(arguments[3]);
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    seconds_per_message(batch, budget / 5);
    const double each = seconds_per_message(batch, budget);
    if (rank == 0)
        printf("%.2f ns\n", each * 1e9);
    MPI_Finalize();
    return 0;
}
