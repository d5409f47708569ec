/* Latency and message rate between two MPI ranks, by the method of ucp_bench. */
#include "../c/batches.h"

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, MESSAGES_PER_BATCH = 8192, TAG_DATA = 1, TAG_ACK };
enum { MEDIUM_WORDS = 2048, MEDIUM_PER_BATCH = 512, LONG_WORDS = 8192, LONG_PER_BATCH = 64 };
enum { HUGE_WORDS = 4 << 20, HUGE_PER_BATCH = 2 };

static int rank;
static uint64_t sequence;
static MPI_Datatype datatype;
static MPI_Win memory;
static int (*send_one)(const void *, int, MPI_Datatype, int, int, MPI_Comm);
static int (*start_send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
static int (*receive_one)(void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Status *);

static void check(uint64_t received, uint64_t expected)
{
    if (received != expected) {
        fputs("mpi_bench: a message arrived damaged or out of order\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* As mpi4py receives an object, whose length it cannot know. */
static int probe_and_receive(void *buffer, int count, MPI_Datatype type, int source, int tag,
                             MPI_Comm ranks, MPI_Status *status)
{
    MPI_Message message;
    MPI_Mprobe(source, tag, ranks, &message, status);
    return MPI_Mrecv(buffer, count, type, &message, status);
}

static void ping_pong(void)
{
    for (int i = 0; i < MESSAGES_PER_BATCH / 2; i++) {
        uint64_t number = ++sequence, received;
        if (rank == 0)
            send_one(&number, 1, datatype, 1, TAG_DATA, MPI_COMM_WORLD);
        receive_one(&received, 1, datatype, !rank, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(received, number);
        if (rank == 1)
            send_one(&number, 1, datatype, 0, TAG_DATA, MPI_COMM_WORLD);
    }
}

/* In a derived type, each of the words comes before a gap. */
static void ping_pong_of(uint64_t *words, int count, int messages)
{
    uint64_t *const last = &words[(datatype == MPI_UINT64_T ? 1 : 2) * (count - 1)];
    for (int i = 0; i < messages; i++) {
        if (i % 2 == rank) {
            words[0] = *last = ++sequence;
            send_one(words, count, datatype, !rank, TAG_DATA, MPI_COMM_WORLD);
        } else {
            receive_one(words, count, datatype, !rank, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check(words[0], ++sequence);
            check(*last, sequence);
        }
    }
}

static void medium_ping_pong(void)
{
    static uint64_t words[2 * MEDIUM_WORDS];
    ping_pong_of(words, MEDIUM_WORDS, MEDIUM_PER_BATCH);
}

static void long_ping_pong(void)
{
    static uint64_t words[2 * LONG_WORDS];
    ping_pong_of(words, LONG_WORDS, LONG_PER_BATCH);
}

static void huge_ping_pong(void)
{
    static uint64_t words[2 * HUGE_WORDS];
    ping_pong_of(words, HUGE_WORDS, HUGE_PER_BATCH);
}

static void to_self(void)
{
    for (int i = 0; i < MESSAGES_PER_BATCH; i++) {
        uint64_t number = ++sequence, received;
        MPI_Sendrecv(&number, 1, datatype, rank, TAG_DATA, &received, 1, datatype, rank, TAG_DATA,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(received, number);
    }
}

static void acknowledge(void)
{
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, TAG_ACK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, 0, TAG_ACK, MPI_COMM_WORLD);
}

static void windows(void)
{
    uint64_t numbers[WINDOW];
    MPI_Request requests[WINDOW];
    for (int i = 0; i < MESSAGES_PER_BATCH / WINDOW; i++) {
        for (int slot = 0; slot < WINDOW && rank == 0; slot++) {
            numbers[slot] = ++sequence;
            start_send(&numbers[slot], 1, datatype, 1, TAG_DATA, MPI_COMM_WORLD, &requests[slot]);
        }
        for (int slot = 0; slot < WINDOW && rank == 1; slot++)
            MPI_Irecv(&numbers[slot], 1, datatype, 0, TAG_DATA, MPI_COMM_WORLD, &requests[slot]);
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int slot = 0; slot < WINDOW && rank == 1; slot++)
            check(numbers[slot], ++sequence);
        acknowledge();
    }
}

/* Most of these arrive before their receives are posted. */
static void blocking_windows(void)
{
    for (int i = 1; i <= MESSAGES_PER_BATCH; i++) {
        uint64_t number = ++sequence;
        if (rank == 0)
            send_one(&number, 1, datatype, 1, TAG_DATA, MPI_COMM_WORLD);
        else
            MPI_Recv(&number, 1, datatype, 0, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(number, sequence);
        if (i % WINDOW == 0)
            acknowledge();
    }
}

/* Puts a window of numbers and gets it back, with a flush after each. */
static void accesses(void)
{
    uint64_t out[WINDOW], in[WINDOW];
    for (int i = 0; i < MESSAGES_PER_BATCH / WINDOW / 2 && rank == 0; i++) {
        for (int slot = 0; slot < WINDOW; slot++) {
            out[slot] = ++sequence;
            MPI_Put(&out[slot], 1, datatype, 1, slot, 1, datatype, memory);
        }
        MPI_Win_flush(1, memory);
        for (int slot = 0; slot < WINDOW; slot++)
            MPI_Get(&in[slot], 1, datatype, 1, slot, 1, datatype, memory);
        MPI_Win_flush(1, memory);
        for (int slot = 0; slot < WINDOW; slot++)
            check(in[slot], out[slot]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static double time_batches(void (*batch)(void), double budget)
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
    return seconds_per_batch(batches);
}

enum { SYNCHRONOUS = 1, DERIVED = 2, THREADED = 4, ONE_SIDED = 8, PROBED = 16 };

static const struct benchmark {
    const char *name;
    void (*batch)(void);
    int messages;
    unsigned traits;
} BENCHMARKS[] = {
    {"tag_lat", ping_pong, MESSAGES_PER_BATCH, 0},
    {"tag_bw", windows, MESSAGES_PER_BATCH, 0},
    {"blocking_bw", blocking_windows, MESSAGES_PER_BATCH, 0},
    {"medium_lat", medium_ping_pong, MEDIUM_PER_BATCH, 0},
    {"probed_lat", ping_pong, MESSAGES_PER_BATCH, PROBED},
    {"probed_medium", medium_ping_pong, MEDIUM_PER_BATCH, PROBED},
    {"self_lat", to_self, MESSAGES_PER_BATCH, 0},
    {"sync_lat", ping_pong, MESSAGES_PER_BATCH, SYNCHRONOUS},
    {"sync_bw", windows, MESSAGES_PER_BATCH, SYNCHRONOUS},
    {"derived_lat", ping_pong, MESSAGES_PER_BATCH, DERIVED},
    {"derived_bw", windows, MESSAGES_PER_BATCH, DERIVED},
    {"derived_long", long_ping_pong, LONG_PER_BATCH, DERIVED},
    {"derived_huge", huge_ping_pong, HUGE_PER_BATCH, DERIVED},
    {"threaded_lat", ping_pong, MESSAGES_PER_BATCH, THREADED},
    {"threaded_bw", windows, MESSAGES_PER_BATCH, THREADED},
    {"rma_bw", accesses, MESSAGES_PER_BATCH, ONE_SIDED},
    {0},
};

static void run(const struct benchmark *benchmark, double budget)
{
    static uint64_t exposed[WINDOW];
    send_one = benchmark->traits & SYNCHRONOUS ? MPI_Ssend : MPI_Send;
    start_send = benchmark->traits & SYNCHRONOUS ? MPI_Issend : MPI_Isend;
    receive_one = benchmark->traits & PROBED ? probe_and_receive : MPI_Recv;
    datatype = MPI_UINT64_T;
    if (benchmark->traits & DERIVED) {
        MPI_Type_create_resized(MPI_UINT64_T, 0, 16, &datatype);
        MPI_Type_commit(&datatype);
    }
    if (benchmark->traits & ONE_SIDED) {
        MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &memory);
        MPI_Win_lock_all(0, memory);
    }
    time_batches(benchmark->batch, budget / 5);
    const double each = time_batches(benchmark->batch, budget) / benchmark->messages;
    if (rank == 0)
        printf("%.2f ns\n", each * 1e9);
    if (benchmark->traits & ONE_SIDED) {
        MPI_Win_unlock_all(memory);
        MPI_Win_free(&memory);
    }
}

int main(int count, char **arguments)
{
    const struct benchmark *benchmark = BENCHMARKS;
    while (benchmark->name && !(count == 4 && !strcmp(arguments[1], benchmark->name)))
        benchmark++;
    if (!benchmark->name || strcmp(arguments[2], "-t") != 0) {
        fputs("usage: mpirun -n 2 mpi_bench CASE -t SECONDS\ncases:", stderr);
        for (benchmark = BENCHMARKS; benchmark->name; benchmark++)
            fprintf(stderr, " %s", benchmark->name);
        fputc('\n', stderr);
        return 2;
    }
    const double budget = atof(arguments[3]);
    const int wanted = benchmark->traits & THREADED ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    int provided;
    MPI_Init_thread(&count, &arguments, wanted, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    run(benchmark, budget);
    MPI_Finalize();
    return 0;
}
