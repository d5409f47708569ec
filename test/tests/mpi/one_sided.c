/* Put, get and atomics under each kind of synchronisation, on created and allocated windows. */
#include "job.h"

enum { DATA = (1 << 20) + 24, ROUNDS = 20 };

struct window {
    int64_t counter, winner, guarded, tally, spare[2], sums[100];
    unsigned char data[DATA];
};
#define AT(member) ((MPI_Aint)__builtin_offsetof(struct window, member))

static void fenced_put_and_get(MPI_Win win, const struct window *mine, int size)
{
    char *out = patterned(size, rank + size), *in = zeroed(size);
    MPI_Win_fence(0, win);
    MPI_Put(out, size, MPI_BYTE, right, AT(data), size, MPI_BYTE, win);
    MPI_Win_fence(0, win);
    CHECK(matches(mine->data, size, left + size));
    MPI_Get(in, size, MPI_BYTE, right, AT(data), size, MPI_BYTE, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(matches(in, size, rank + size));
    free(out);
    free(in);
}

static MPI_Group group_of(int member)
{
    MPI_Group world, group;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

static void post_start_complete_wait(MPI_Win win, const struct window *mine)
{
    MPI_Group origin = group_of(left), target = group_of(right);
    MPI_Datatype every_other;
    unsigned char out[64];
    MPI_Type_vector(sizeof out, 1, 2, MPI_BYTE, &every_other);
    MPI_Type_commit(&every_other);
    fill(out, sizeof out, rank);
    MPI_Win_post(origin, 0, win);
    MPI_Win_start(target, 0, win);
    MPI_Put(out, sizeof out, MPI_BYTE, right, AT(data), 1, every_other, win);
    MPI_Win_complete(win);
    MPI_Win_wait(win);
    for (size_t i = 0; i < sizeof out; i++)
        CHECK(mine->data[2 * i] == pattern_at(i, left));
    MPI_Type_free(&every_other);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
}

static void exclusive_lock_guards_an_increment(MPI_Win win)
{
    for (int round = 0; round < ROUNDS; round++) {
        int64_t value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&value, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, win);
        MPI_Win_flush(0, win);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, win);
        MPI_Win_unlock(0, win);
    }
}

static void atomics(MPI_Win win)
{
    const int64_t one = 1, nobody = 0, me = rank + 1;
    int64_t ticket, tickets = 0, before, terms[100];
    for (size_t i = 0; i < COUNT(terms); i++)
        terms[i] = (int64_t)i;
    MPI_Win_lock_all(0, win);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, AT(counter), MPI_SUM, win);
        MPI_Win_flush(0, win);
        tickets += ticket;
    }
    MPI_Compare_and_swap(&me, &nobody, &before, MPI_INT64_T, 0, AT(winner), win);
    MPI_Accumulate(terms, 100, MPI_INT64_T, 0, AT(sums), 100, MPI_INT64_T, MPI_SUM, win);
    MPI_Win_unlock_all(win);

    int64_t totals[] = {tickets, before == nobody}, drawn = ranks * ROUNDS;
    MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK(totals[0] == drawn * (drawn - 1) / 2 && totals[1] == 1);
}

static void requests(MPI_Win win)
{
    enum { SIZE = 70000 };
    char *out = patterned(SIZE, rank), *in = zeroed(SIZE);
    MPI_Request request;
    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, win);
    MPI_Rput(out, SIZE, MPI_BYTE, right, AT(data), SIZE, MPI_BYTE, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_flush(right, win);
    MPI_Rget(in, SIZE, MPI_BYTE, right, AT(data), SIZE, MPI_BYTE, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(matches(in, SIZE, rank));
    MPI_Win_unlock(right, win);
    free(out);
    free(in);
}

/* MPICH skips the flush if the last put has ended within its call. */
static void a_local_flush_ends_a_get_that_a_put_follows(MPI_Win win)
{
    enum { SIZE = 70000 };
    const int64_t out[3] = {0};
    MPI_Datatype strided;
    MPI_Type_vector(2, 1, 2, MPI_INT64_T, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, win);
    for (int style = 0; style < 6; style++) {
        const int size = style < 3 ? 8 : SIZE;
        char *in = zeroed(size);
        MPI_Request put = MPI_REQUEST_NULL;
        MPI_Get(in, size, MPI_BYTE, right, AT(data), size, MPI_BYTE, win);
        if (style % 3 == 0)
            MPI_Put(out, 2, MPI_INT64_T, right, AT(spare), 2, MPI_INT64_T, win);
        else if (style % 3 == 1)
            MPI_Put(out, 1, strided, right, AT(spare), 2, MPI_INT64_T, win);
        else
            MPI_Rput(out, 2, MPI_INT64_T, right, AT(spare), 2, MPI_INT64_T, win, &put);
        MPI_Win_flush_local(right, win);
        CHECK(matches(in, size, rank));
        MPI_Wait(&put, MPI_STATUS_IGNORE);
        MPI_Win_flush(right, win);
        free(in);
    }
    MPI_Win_unlock(right, win);
    MPI_Type_free(&strided);
}

/* Under an exclusive lock, Open MPI has no fence between the atomic and the accumulate's get. */
static void an_accumulate_follows_an_atomic(MPI_Win win)
{
    const int64_t one = 1;
    for (int round = 0; round < ROUNDS; round++) {
        int64_t before;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, win);
        MPI_Fetch_and_op(&one, &before, MPI_INT64_T, right, AT(tally), MPI_SUM, win);
        MPI_Accumulate(&one, 1, MPI_INT64_T, right, AT(tally), 1, MPI_INT64_T, MPI_SUM, win);
        MPI_Win_unlock(right, win);
        CHECK(before == 2 * round);
    }
}

static void exercise(MPI_Win win, struct window *mine)
{
    static const int sizes[] = {1, 8, 1000, 65537, DATA};
    memset(mine, 0, sizeof *mine);
    MPI_Barrier(WORLD);
    for (size_t i = 0; i < COUNT(sizes); i++)
        fenced_put_and_get(win, mine, sizes[i]);
    post_start_complete_wait(win, mine);
    MPI_Barrier(WORLD);
    exclusive_lock_guards_an_increment(win);
    MPI_Barrier(WORLD);
    atomics(win);
    requests(win);
    a_local_flush_ends_a_get_that_a_put_follows(win);
    MPI_Barrier(WORLD);
    an_accumulate_follows_an_atomic(win);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win);
        CHECK(mine->guarded == ranks * ROUNDS && mine->counter == ranks * ROUNDS);
        for (size_t i = 0; i < COUNT(mine->sums); i++)
            CHECK(mine->sums[i] == (int64_t)i * ranks);
        MPI_Win_unlock(0, win);
    }
    MPI_Win_free(&win);
}

/* Open MPI 4 makes it of a get and a put, with no fence between. */
static void a_replacement_returns_the_old_values(void)
{
    enum { MOST = 100000 };
    char *exposed = zeroed(MOST), *old = zeroed(MOST);
    MPI_Win window;
    MPI_Win_create(exposed, MOST, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int size = 1; size <= MOST; size *= 10) {
        char *new = patterned(size, size);
        MPI_Get_accumulate(new, size, MPI_BYTE, old, size, MPI_BYTE, right, 0, size, MPI_BYTE, MPI_REPLACE, window);
        MPI_Win_flush(right, window);
        CHECK(matches(old, size / 10, size / 10) && old[size - 1] == 0);
        free(new);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(exposed);
    free(old);
}

int main(void)
{
    MPI_Win win;
    start(MPI_THREAD_SINGLE);
    struct window *created = zeroed(sizeof *created), *allocated;
    MPI_Win_create(created, sizeof *created, 1, MPI_INFO_NULL, WORLD, &win);
    exercise(win, created);
    free(created);
    MPI_Win_allocate(sizeof *allocated, 1, MPI_INFO_NULL, WORLD, &allocated, &win);
    exercise(win, allocated);
    a_replacement_returns_the_old_values();
    return finish();
}
