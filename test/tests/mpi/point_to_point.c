/* Every send mode, wildcards, probes, cancellation and truncation, from empty to rendezvous. */
#include "job.h"
#include <unistd.h>

static const int sizes[] = {0, 1, 8, 47, 100, 1000, 8191, 8193, 65537, 300000, (4 << 20) + 3};

static int length_of(const MPI_Status *status)
{
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    return length;
}

static void blocking_ring(int size)
{
    char *out = patterned(size, rank), *in = zeroed(size);
    MPI_Status status;
    if (rank != 0)
        MPI_Recv(in, size, MPI_BYTE, left, 1, WORLD, &status);
    MPI_Send(out, size, MPI_BYTE, right, 1, WORLD);
    if (rank == 0)
        MPI_Recv(in, size, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, &status);
    CHECK(status.MPI_SOURCE == left && length_of(&status) == size && matches(in, size, left));

    MPI_Sendrecv(out, size, MPI_BYTE, rank, 2, in, size, MPI_BYTE, rank, 2, WORLD, &status);
    CHECK(matches(in, size, rank));
    free(out);
    free(in);
}

static void synchronous_send_waits_for_its_receive(int size)
{
    char *out = patterned(size, rank), *in = zeroed(size);
    MPI_Request send;
    MPI_Status status;
    int done;
    MPI_Issend(out, size, MPI_BYTE, right, 3, WORLD, &send);
    MPI_Probe(left, 3, WORLD, &status);
    CHECK(length_of(&status) == size);
    MPI_Test(&send, &done, &status);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(in, size, MPI_BYTE, left, 3, WORLD, &status);
    MPI_Wait(&send, &status);
    CHECK(matches(in, size, left));
    free(out);
    free(in);
}

static void matched_probe(int size)
{
    char *out = patterned(size, rank), *in = zeroed(size);
    MPI_Request send;
    MPI_Message message;
    MPI_Status status;
    MPI_Isend(out, size, MPI_BYTE, right, 4, WORLD, &send);
    MPI_Mprobe(left, 4, WORLD, &message, &status);
    MPI_Mrecv(in, length_of(&status), MPI_BYTE, &message, &status);
    CHECK(length_of(&status) == size && matches(in, size, left));
    MPI_Wait(&send, &status);
    free(out);
    free(in);
}

static void persistent_and_buffered(int size)
{
    int room = size + MPI_BSEND_OVERHEAD + 64;
    char *out = zeroed(size), *in = zeroed(size), *attached = zeroed(room);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Recv_init(in, size, MPI_BYTE, left, 5, WORLD, &requests[0]);
    MPI_Send_init(out, size, MPI_BYTE, right, 5, WORLD, &requests[1]);
    for (int round = 0; round < 2; round++) {
        fill(out, size, rank + round);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, statuses);
        CHECK(matches(in, size, left + round));
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);

    MPI_Buffer_attach(attached, room);
    fill(out, size, rank + 9);
    MPI_Bsend(out, size, MPI_BYTE, right, 6, WORLD);
    memset(out, 0, size);
    MPI_Recv(in, size, MPI_BYTE, left, 6, WORLD, statuses);
    CHECK(matches(in, size, left + 9));
    MPI_Buffer_detach(&attached, &room);
    free(attached);
    free(out);
    free(in);
}

static void truncation(int size)
{
    char *out = patterned(size + 8, rank), *in = patterned(size + 8, 99);
    MPI_Request send;
    MPI_Status status;
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, size + 8, MPI_BYTE, right, 7, WORLD, &send);
    MPI_Error_class(MPI_Recv(in, size, MPI_BYTE, left, 7, WORLD, &status), &class);
    CHECK(class == MPI_ERR_TRUNCATE || status.MPI_ERROR == MPI_ERR_TRUNCATE);
    for (int i = size; i < size + 8; i++)
        CHECK((unsigned char)in[i] == pattern_at(i, 99));
    CHECK(MPI_Wait(&send, &status) == MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(out);
    free(in);
}

/* Eager and rendezvous messages, all unexpected, must match a wildcard in the order sent. */
static void mixed_sizes_keep_their_order(void)
{
    enum { MESSAGES = 60, KINDS = COUNT(sizes) - 1 };
    MPI_Request sends[MESSAGES];
    MPI_Status status;
    char *out[MESSAGES], *in = zeroed(sizes[KINDS]);
    for (int i = 0; i < MESSAGES; i++) {
        int size = sizes[i * 7 % KINDS];
        out[i] = patterned(size, i);
        MPI_Isend(out[i], size, MPI_BYTE, right, i, WORLD, &sends[i]);
    }
    MPI_Probe(left, MESSAGES - 1, WORLD, &status);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Recv(in, sizes[KINDS], MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == i && length_of(&status) == sizes[i * 7 % KINDS]);
        CHECK(matches(in, length_of(&status), i));
    }
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Wait(&sends[i], &status);
        free(out[i]);
    }
    free(in);
}

/* MPI does not promise this much buffering, but programs rely on it. */
static void everyone_sends_before_receiving(void)
{
    enum { MESSAGES = 5000 };
    for (int i = 0; i < MESSAGES; i++)
        MPI_Send(&i, 1, MPI_INT, right, 8, WORLD);
    for (int i = 0; i < MESSAGES; i++) {
        int value;
        MPI_Recv(&value, 1, MPI_INT, left, 8, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
#ifdef OPEN_MPI
    /* On UCX, its blocking sends have that much. */
    enum { LONG = (256 << 10) - 1 };
    char *out = patterned(LONG, rank), *in = zeroed(LONG);
    MPI_Send(out, LONG, MPI_BYTE, right, 8, WORLD);
    MPI_Recv(in, LONG, MPI_BYTE, left, 8, WORLD, MPI_STATUS_IGNORE);
    CHECK(matches(in, LONG, left));
    free(out);
    free(in);
#endif
}

static void cancelled_receive(void)
{
    int value, cancelled;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, left, 999, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

/* Stands for computing. If it is too short for the async thread to act, a case only tests less. */
static void be_away(int milliseconds)
{
    usleep(1000 * milliseconds);
}

/* The message comes while the rank is away. MPICH 5 takes the cancel for a success in any case. */
static void a_cancel_that_meets_its_message_loses_nothing(void)
{
    int value = -1, cancelled;
    MPI_Request receive, send;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 998, WORLD, &receive);
    MPI_Barrier(WORLD);
    be_away(5);
    MPI_Isend(&rank, 1, MPI_INT, right, 998, WORLD, &send);
    be_away(30);
    MPI_Cancel(&receive);
    MPI_Wait(&receive, &status);
    MPI_Test_cancelled(&status, &cancelled);
    if (cancelled) {
        CHECK(value == -1);
        MPI_Recv(&value, 1, MPI_INT, left, 998, WORLD, &status);
    }
    CHECK(value == left);
    MPI_Wait(&send, &status);
}

/* The send ends and its answer comes while the rank is away. The answer shows the room to be free. */
static void an_answer_frees_the_buffer_of_a_send(void)
{
    enum { SIZE = 1 << 20 };
    int room = SIZE + MPI_BSEND_OVERHEAD + 4096;
    char *data = zeroed(SIZE), *attached = zeroed(room);
    MPI_Buffer_attach(attached, room);
    for (int round = 0; round < 3; round++) {
        if (rank == 0) {
            MPI_Bsend(data, SIZE, MPI_BYTE, 1, 997, WORLD);
            be_away(30);
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 997, WORLD, MPI_STATUS_IGNORE);
        } else if (rank == 1) {
            MPI_Recv(data, SIZE, MPI_BYTE, 0, 997, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(NULL, 0, MPI_BYTE, 0, 997, WORLD);
        }
    }
    MPI_Buffer_detach(&attached, &room);
    free(attached);
    free(data);
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    mixed_sizes_keep_their_order();
    MPI_Barrier(WORLD);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        blocking_ring(sizes[i]);
        synchronous_send_waits_for_its_receive(sizes[i]);
        matched_probe(sizes[i]);
        persistent_and_buffered(sizes[i]);
        truncation(sizes[i]);
    }
    everyone_sends_before_receiving();
    cancelled_receive();
    a_cancel_that_meets_its_message_loses_nothing();
    an_answer_frees_the_buffer_of_a_send();
    return finish();
}
