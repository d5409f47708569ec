/* Derived datatypes, which reach UCP as generic or iov types, against MPI's own packing. */
#include "job.h"
#include <stddef.h>

enum { BACKGROUND = 77 };

static int extent_of(MPI_Datatype type)
{
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return (int)(lower + extent);
}

/* Sends one of `type` round the ring: as itself, and to and from its packed form. */
static void exchange(MPI_Datatype type)
{
    MPI_Type_commit(&type);
    int extent = extent_of(type), size, position = 0;
    MPI_Type_size(type, &size);
    char *out = patterned(extent, rank), *theirs = patterned(extent, left);
    char *packed = zeroed(size), *in = zeroed(extent), *expected = patterned(extent, BACKGROUND);
    MPI_Pack(theirs, 1, type, packed, size, &position, WORLD);
    position = 0;
    MPI_Unpack(packed, size, &position, expected, 1, type, WORLD);

    MPI_Status status;
    MPI_Sendrecv(out, 1, type, right, 0, in, size, MPI_PACKED, left, 0, WORLD, &status);
    CHECK(memcmp(in, packed, size) == 0);

    fill(in, extent, BACKGROUND);
    position = 0;
    MPI_Pack(out, 1, type, packed, size, &position, WORLD);
    MPI_Sendrecv(packed, size, MPI_PACKED, right, 1, in, 1, type, left, 1, WORLD, &status);
    CHECK(memcmp(in, expected, extent) == 0);

    /* The probe makes the message an unexpected one. */
    MPI_Request send, receive;
    fill(in, extent, BACKGROUND);
    MPI_Isend(out, 1, type, right, 2, WORLD, &send);
    MPI_Probe(left, 2, WORLD, &status);
    MPI_Irecv(in, 1, type, left, 2, WORLD, &receive);
    MPI_Wait(&receive, &status);
    MPI_Wait(&send, &status);
    MPI_Type_free(&type);
    CHECK(memcmp(in, expected, extent) == 0);

    free(out);
    free(theirs);
    free(packed);
    free(in);
    free(expected);
}

static MPI_Datatype strided(int blocks, int length)
{
    MPI_Datatype type;
    MPI_Type_vector(blocks, length, length + 2, MPI_DOUBLE, &type);
    return type;
}

/* Members of three sizes, so that no fragment boundary suits them all. */
static MPI_Datatype records(int count)
{
    struct record {
        char kind;
        double weight;
        int sides[3];
    };
    const int lengths[] = {1, 1, 3};
    const MPI_Aint offsets[] = {offsetof(struct record, kind), offsetof(struct record, weight),
                                offsetof(struct record, sides)};
    const MPI_Datatype members[] = {MPI_CHAR, MPI_DOUBLE, MPI_INT};
    MPI_Datatype one, many;
    MPI_Type_create_struct(3, lengths, offsets, members, &one);
    MPI_Type_contiguous(count, one, &many);
    MPI_Type_free(&one);
    return many;
}

static MPI_Datatype interior(int side)
{
    const int whole[] = {side + 2, side + 2}, part[] = {side, side}, corner[] = {1, 1};
    MPI_Datatype type;
    MPI_Type_create_subarray(2, whole, part, corner, MPI_ORDER_C, MPI_INT, &type);
    return type;
}

int main(void)
{
    static const int scales[] = {2, 30, 400, 640};
    start(MPI_THREAD_SINGLE);
    for (size_t i = 0; i < COUNT(scales); i++) {
        const int scale = scales[i];
        exchange(strided(scale * scale / 4 + 1, 3));
        exchange(strided(3, scale * scale / 4));
        exchange(records(scale * scale / 4));
        exchange(interior(scale));
    }
    return finish();
}
