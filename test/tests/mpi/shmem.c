/* OpenSHMEM: puts, gets, atomics and locks, on the symmetric heap and on static data. */
#include "../check.h"
#include <shmem.h>

enum { LARGEST = (1 << 20) + 5, ROUNDS = 20 };

static long flag, guarded;
static int narrow;

static void put_and_get(char *heap, size_t size)
{
    const int me = shmem_my_pe(), all = shmem_n_pes(), right = (me + 1) % all;
    char *out = patterned(size, me + size), *in = zeroed(size);
    shmem_putmem(heap, out, size, right);
    /* The flag is in another segment, so the fence must order puts across keys. */
    shmem_fence();
    shmem_long_p(&flag, (long)size, right);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, (long)size);
    CHECK(matches(heap, size, (me + all - 1) % all + size));
    shmem_barrier_all();
    shmem_getmem_nbi(in, heap, size, right);
    shmem_quiet();
    CHECK(matches(in, size, me + size));
    shmem_barrier_all();
    free(out);
    free(in);
}

/* Open MPI 5 makes shmem_put_signal of these two, with no fence between. */
static void an_atomic_follows_a_put(long *signal)
{
    static long data[ROUNDS];
    const int right = (shmem_my_pe() + 1) % shmem_n_pes();
    for (long round = 1; round <= ROUNDS; round++) {
        shmem_long_p(&data[round - 1], round, right);
        shmem_long_atomic_inc(signal, right);
        shmem_long_wait_until(signal, SHMEM_CMP_GE, round);
        CHECK(((volatile long *)data)[round - 1] == round);
    }
}

static void a_fence_orders_plain_stores_too(long *signal)
{
    static long data[ROUNDS], own;
    const int me = shmem_my_pe(), right = (me + 1) % shmem_n_pes();
    shmem_long_p(&own, 1, me);
    shmem_fence();
    CHECK(*(volatile long *)&own == 1);
    volatile long *theirs = shmem_ptr(signal, right);
    for (long round = 1; round <= ROUNDS; round++) {
        shmem_long_p(&data[round - 1], round, right);
        shmem_fence();
        if (theirs)
            *theirs = round;
        else
            shmem_long_p(signal, round, right);
        shmem_long_wait_until(signal, SHMEM_CMP_GE, round);
        CHECK(((volatile long *)data)[round - 1] == round);
    }
}

static void atomics(long *words)
{
    const int me = shmem_my_pe(), all = shmem_n_pes();
    long *counter = &words[0], *winner = &words[1], *wins = &words[2], last = -1;
    /* Open MPI 5 picks a lock's owner by its address, which is the same for all only on the heap. */
    long *lock = &words[3];
    for (int round = 0; round < ROUNDS; round++) {
        const long ticket = shmem_long_atomic_fetch_add(counter, 1, 0);
        CHECK(ticket > last);
        last = ticket;
        shmem_int_atomic_add(&narrow, 2, 0);
        shmem_set_lock(lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(lock);
    }
    if (shmem_long_atomic_compare_swap(winner, 0, me + 1, 0) == 0)
        shmem_long_atomic_inc(wins, 0);
    shmem_barrier_all();
    CHECK(shmem_long_g(counter, 0) == all * ROUNDS && shmem_long_g(wins, 0) == 1);
    CHECK(shmem_int_g(&narrow, 0) == 2 * all * ROUNDS && shmem_long_g(&guarded, 0) == all * ROUNDS);
}

int main(void)
{
    static const size_t sizes[] = {1, 8, 1000, 65537, LARGEST};
    shmem_init();
    char *heap = shmem_malloc(LARGEST);
    long *words = shmem_calloc(6, sizeof(long));
    CHECK(heap && words);
    shmem_barrier_all();
    a_fence_orders_plain_stores_too(&words[5]);
    for (size_t i = 0; i < COUNT(sizes); i++)
        put_and_get(heap, sizes[i]);
    an_atomic_follows_a_put(&words[4]);
    atomics(words);
    shmem_free(words);
    shmem_free(heap);
    shmem_finalize();
    puts("passed");
    return 0;
}
