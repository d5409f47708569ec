/* Mapped memory, keys, puts, gets and atomics through every entry point. */
#define _DEFAULT_SOURCE
#include "fixture.h"
#include <sys/mman.h>

enum { LENGTH = 2 << 20 };

/* An access that the target's NIC refuses takes the endpoint with it. */
static void expect_stale_key(ucs_status_t status)
{
    const char *transport = getenv("UCX_TLS");
    const int has_nic = transport && !strncmp(transport, "rc", 2);
    CHECK(status == UCS_ERR_INVALID_PARAM || (has_nic && status == UCS_ERR_CONNECTION_RESET));
    if (has_nic) {
        OK(await(ucp_ep_close_nbx(ep, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
        ep = connect_workers(sender, receiver);
    }
}

static void a_put_to_oneself_may_overlap_its_source(void)
{
    char *bytes = patterned(3001, 1);
    const struct region region = expose(bytes, 3001, 0, 0);
    ucp_ep_h own = connect_workers(sender, sender);
    for (size_t shift = 0; shift < 2; shift++) {
        OK(await(ucp_put_nbx(own, bytes, 3000, region.at + shift, region.key, &plain)));
        OK(await(ucp_ep_flush_nbx(own, &plain)));
    }
    for (size_t i = 0; i < 3000; i++)
        CHECK((unsigned char)bytes[i + 1] == pattern_at(i, 1));
    OK(await(ucp_ep_close_nbx(own, &plain)));
    withdraw(region);
    free(bytes);
}

static void get_in_own_storage(void *in, size_t size, uint64_t at, ucp_rkey_h key)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    struct outcome seen = {0};
    char *storage = patterned(attr.request_size, 1);
    ucp_request_param_t *param = CALLING(send, record, &seen, UCP_OP_ATTR_FIELD_REQUEST);
    param->request = storage + attr.request_size;
    void *request = ucp_get_nbx(ep, in, size, at, key, param);
    CHECK(!request || request == param->request);
    PROGRESS_UNTIL(!request || seen.calls);
    CHECK(seen.calls == !!request && seen.status == UCS_OK);
    free(storage);
}

static void puts_and_gets(struct region r, size_t size)
{
    char *out = zeroed(size), *in = zeroed(size);
    const uint64_t at = r.at + 3;
    for (size_t way = 0; way < 5; way++) {
        fill(out, size, way);
        if (way == 0) {
            OK(await(ucp_put_nbx(ep, out, size, at, r.key, &plain)));
            OK(await(ucp_ep_flush_nbx(ep, &plain)));
            CHECK(matches(r.bytes + 3, size, way));
            OK(await(ucp_get_nbx(ep, in, size, at, r.key, &plain)));
        } else if (way == 1) {
            OK(await_old(ucp_put_nb(ep, out, size, at, r.key, record_in_request)).status);
            OK(await_old(ucp_ep_flush_nb(ep, 0, record_in_request)).status);
            CHECK(matches(r.bytes + 3, size, way));
            OK(await_old(ucp_get_nb(ep, in, size, at, r.key, record_in_request)).status);
        } else if (way == 2) {
            CHECK(ucp_put_nbi(ep, out, size, at, r.key) >= 0);
            OK(ucp_worker_fence(sender));
            CHECK(ucp_get_nbi(ep, in, size, at, r.key) >= 0);
            OK(await(ucp_worker_flush_nbx(sender, &plain)));
        } else if (way == 3) {
            OK(ucp_put(ep, out, size, at, r.key));
            OK(ucp_ep_flush(ep));
            OK(ucp_get(ep, in, size, at, r.key));
        } else {
            OK(ucp_put(ep, out, size, at, r.key));
            OK(ucp_worker_flush(sender));
            get_in_own_storage(in, size, at, r.key);
        }
        CHECK(matches(in, size, way));
    }
    free(out);
    free(in);
}

/* More than go at once, and of lengths on both sides of what fits in a device's request. */
static void a_burst_of_puts_ends_each_once_and_frees_its_buffer(struct region r)
{
    enum { PUTS = 80, STRIDE = 512 };
    static const size_t lengths[] = {1, 8, 8, 64, STRIDE};
    struct outcome seen[PUTS] = {0};
    void *requests[PUTS];
    char *out = zeroed(PUTS * STRIDE);
    for (size_t n = 0; n < PUTS; n++) {
        const size_t at = n * STRIDE, length = lengths[n % COUNT(lengths)];
        fill(out + at, length, n);
        requests[n] = ucp_put_nbx(ep, out + at, length, r.at + at, r.key,
                                  n % 2 ? CALLING(send, record, &seen[n], 0) : &plain);
        if (!requests[n])
            memset(out + at, 0, length);
    }
    for (size_t n = 0; n < PUTS; n++) {
        OK(await(requests[n]));
        memset(out + n * STRIDE, 0, STRIDE);
    }
    OK(await(ucp_ep_flush_nbx(ep, &plain)));
    for (size_t n = 0; n < PUTS; n++) {
        CHECK(seen[n].calls == (n % 2 && requests[n]) && seen[n].status == UCS_OK);
        CHECK(matches(r.bytes + n * STRIDE, lengths[n % COUNT(lengths)], n));
    }
    free(out);
}

static uint64_t load(const void *word, size_t width)
{
    return width == 4 ? *(const uint32_t *)word : *(const uint64_t *)word;
}

static void store(void *word, size_t width, uint64_t value)
{
    if (width == 4)
        *(uint32_t *)word = (uint32_t)value;
    else
        *(uint64_t *)word = value;
}

/* Each step starts from 12, with 9 in the reply buffer. */
static void atomics(struct region r, size_t width)
{
    static const struct {
        unsigned op, fetch_op;
        int post_op;
        uint64_t operand, after;
    } steps[] = {
        {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_FETCH_OP_FADD, UCP_ATOMIC_POST_OP_ADD, 10, 22},
        {UCP_ATOMIC_OP_AND, UCP_ATOMIC_FETCH_OP_FAND, UCP_ATOMIC_POST_OP_AND, 10, 8},
        {UCP_ATOMIC_OP_OR, UCP_ATOMIC_FETCH_OP_FOR, UCP_ATOMIC_POST_OP_OR, 10, 14},
        {UCP_ATOMIC_OP_XOR, UCP_ATOMIC_FETCH_OP_FXOR, UCP_ATOMIC_POST_OP_XOR, 10, 6},
        {UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_FETCH_OP_SWAP, -1, 10, 10},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, -1, 12, 9},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, -1, 10, 12},
    };
    void *operand = zeroed(width), *reply = zeroed(width);
    for (size_t i = 0; i < COUNT(steps); i++) {
        for (int way = 0; way < (steps[i].post_op < 0 ? 2 : 4); way++) {
            const uint64_t value = steps[i].operand;
            store(r.bytes, width, 12);
            store(operand, width, value);
            store(reply, width, 9);
            ucp_request_param_t *param = TYPED(ucp_dt_make_contig(width));
            param->op_attr_mask |= way == 0 ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
            param->reply_buffer = reply;
            if (way == 0) {
                OK(await(ucp_atomic_op_nbx(ep, steps[i].op, operand, 1, r.at, r.key, param)));
            } else if (way == 1) {
                OK(await_old(ucp_atomic_fetch_nb(ep, steps[i].fetch_op, value, reply, width, r.at,
                                                 r.key, record_in_request))
                       .status);
            } else if (way == 2) {
                /* OpenSHMEM neither waits for this nor keeps its operand. */
                CHECK(!ucp_atomic_op_nbx(ep, steps[i].op, operand, 1, r.at, r.key, param));
                store(operand, width, 0);
            } else {
                OK(ucp_atomic_post(ep, steps[i].post_op, value, width, r.at, r.key));
            }
            CHECK(load(reply, width) == (way < 2 ? 12 : 9));
            OK(await_old(ucp_worker_flush_nb(sender, 0, record_in_request)).status);
            CHECK(load(r.bytes, width) == steps[i].after);
        }
    }
    free(operand);
    free(reply);
}

static void blocking_atomics(struct region r)
{
    uint32_t narrow;
    uint64_t wide;
    memset(r.bytes, 0, 16);
    OK(ucp_atomic_add32(ep, 1, r.at, r.key));
    CHECK(ucp_atomic_fadd32(ep, 2, r.at, r.key, &narrow) == UCS_OK && narrow == 1);
    CHECK(ucp_atomic_swap32(ep, 5, r.at, r.key, &narrow) == UCS_OK && narrow == 3);
    CHECK(ucp_atomic_cswap32(ep, 5, 8, r.at, r.key, &narrow) == UCS_OK && narrow == 5);
    OK(ucp_atomic_add64(ep, 1ull << 40, r.at + 8, r.key));
    CHECK(ucp_atomic_fadd64(ep, 2, r.at + 8, r.key, &wide) == UCS_OK && wide == 1ull << 40);
    CHECK(ucp_atomic_swap64(ep, 5, r.at + 8, r.key, &wide) == UCS_OK && wide == (1ull << 40) + 2);
    CHECK(ucp_atomic_cswap64(ep, 5, 8, r.at + 8, r.key, &wide) == UCS_OK && wide == 5);
    OK(ucp_worker_flush(sender));
    CHECK(load(r.bytes, 4) == 8 && load(r.bytes + 4, 4) == 0 && load(r.bytes + 8, 8) == 8);
}

static void keys(struct region r, int is_shared)
{
    void *packed = NULL, *direct;
    size_t size = 0;
    ucp_rkey_h again;
    int order;
    const ucp_memh_pack_params_t export = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    CHECK(ucp_memh_pack(r.memh, &export, &packed, &size) == UCS_ERR_UNSUPPORTED);
    OK(ucp_memh_pack(r.memh, &(ucp_memh_pack_params_t){0}, &packed, &size));
    OK(ucp_ep_rkey_unpack(ep, packed, &again));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    OK(ucp_rkey_compare(sender, r.key, again, &(ucp_rkey_compare_params_t){0}, &order));
    CHECK(order == 0);
    ucp_rkey_destroy(again);

    struct region empty = expose(NULL, 0, 0, 0);
    OK(ucp_rkey_compare(sender, r.key, empty.key, &(ucp_rkey_compare_params_t){0}, &order));
    CHECK(order != 0);
    withdraw(empty);

    fill(r.bytes, 100, 5);
    ucs_status_t status = ucp_rkey_ptr(r.key, r.at, &direct);
    CHECK(is_shared ? status == UCS_OK && matches(direct, 100, 5) : status == UCS_ERR_UNREACHABLE);
    ucp_mem_advise_params_t hint = {
        .field_mask = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                      UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
        .address = r.bytes,
        .length = LENGTH,
        .advice = UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(context, r.memh, &hint));
    hint.length *= 2;
    CHECK(ucp_mem_advise(context, r.memh, &hint) == UCS_ERR_INVALID_PARAM);
    hint.address = NULL, hint.length = 0;
    OK(ucp_mem_advise(context, r.memh, &hint));
}

static void a_bad_access_fails_alone_and_changes_nothing(struct region r)
{
    static char constant[8] = "constant";
    const char out[8] = "XXXXXXXX";
    char in[8];
    memset(r.bytes, 0, LENGTH);
    CHECK(await(ucp_put_nbx(ep, out, 8, r.at + LENGTH - 4, r.key, &plain)) == UCS_ERR_OUT_OF_RANGE);
    CHECK(await(ucp_get_nbx(ep, in, 8, r.at - 1, r.key, &plain)) == UCS_ERR_OUT_OF_RANGE);
    CHECK(ucp_put_nbi(ep, out, 8, UINT64_MAX - 3, r.key) == UCS_ERR_OUT_OF_RANGE);
    CHECK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, r.at + 4, r.key) < 0);
    CHECK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 2, r.at, r.key) == UCS_ERR_INVALID_PARAM);

    struct region readable =
        expose(constant, 8, 0, UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ);
    CHECK(ucp_put(ep, out, 8, readable.at, readable.key) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_get(ep, in, 8, readable.at, readable.key) == UCS_OK && !memcmp(in, "constant", 8));
    OK(ucp_mem_unmap(context, readable.memh));
    expect_stale_key(ucp_get(ep, in, 8, readable.at, readable.key));
    ucp_rkey_destroy(readable.key);

    OK(ucp_get(ep, in, 8, r.at + LENGTH - 8, r.key));
    CHECK(!memcmp(in, r.bytes, 8) && load(r.bytes, 8) == 0 && load(r.bytes + 8, 8) == 0);
}

static ucs_status_ptr_t fetch_add(struct region r, uint64_t *old, struct outcome *seen)
{
    static const uint64_t one = 1;
    ucp_request_param_t *param =
        CALLING(send, record, seen, UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER);
    param->datatype = ucp_dt_make_contig(8);
    param->reply_buffer = old;
    void *request = ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, r.at, r.key, param);
    CHECK(!seen->calls);
    return request;
}

/* Open MPI unlocks a window with an atomic on one key, after accesses on another. Either key may
 * be mapped directly while the other goes by message. */
static void order_holds_across_keys(struct region data, struct region lock)
{
    enum { SIZE = LENGTH / 4 };
    char *out = patterned(SIZE, 1), *in = zeroed(SIZE);
    struct outcome first = {0}, second = {0}, third = {0};
    uint64_t old = 0, ignored;
    store(data.bytes, 8, 5);
    void *earlier = fetch_add(data, &old, &first);
    OK(await(fetch_add(lock, &ignored, &second)));
    CHECK(old == 5 && first.calls == (earlier != NULL) && await(earlier) == UCS_OK);

    fill(data.bytes + 2 * SIZE, SIZE, 2);
    CHECK(ucp_put_nbi(ep, out, SIZE, data.at + SIZE, data.key) >= 0);
    CHECK(ucp_get_nbi(ep, in, SIZE, data.at + 2 * SIZE, data.key) >= 0);
    OK(ucp_worker_fence(sender));
    OK(await(fetch_add(lock, &ignored, &third)));
    free(out);
    CHECK(matches(data.bytes + SIZE, SIZE, 1) && matches(in, SIZE, 2));
    free(in);
}

/* Toward another context a fence does not block, until a pointer into a region has been given. */
static void order_holds_behind_a_fence_that_does_not_block(void *own)
{
    const ucp_context_h other = make_context();
    const ucp_worker_h usual_sender = sender;
    const ucp_ep_h usual_ep = ep;
    sender = make_worker(other, UCS_THREAD_MODE_SINGLE);
    ep = connect_workers(sender, receiver);
    const struct region unmapped = expose(own, LENGTH, 0, 0);
    const struct region mapped = expose(NULL, LENGTH, UCP_MEM_MAP_ALLOCATE, 0);
    order_holds_across_keys(unmapped, mapped);
    order_holds_across_keys(mapped, unmapped);
    withdraw(unmapped);
    withdraw(mapped);
    OK(await(ucp_ep_close_nbx(ep, &plain)));
    ucp_worker_destroy(sender);
    ucp_cleanup(other);
    sender = usual_sender;
    ep = usual_ep;
}

static void put_and_unlock(void *request, ucs_status_t status, void *region)
{
    const struct region *r = region;
    OK(status);
    CHECK(ucp_put_nbi(ep, "written", 8, r->at + 8, r->key) >= 0);
    OK(ucp_worker_fence(sender));
    OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, r->at, r->key));
    ucp_request_free(request);
}

/* Open MPI's accumulate goes on like this from the callback of its get. */
static void a_callback_may_access_memory(struct region r)
{
    uint64_t in;
    memset(r.bytes, 0, 16);
    CHECK(UCS_PTR_IS_PTR(ucp_get_nbx(ep, &in, 8, r.at, r.key,
                                     CALLING(send, put_and_unlock, &r, UCP_OP_ATTR_FLAG_NO_IMM_CMPL))));
    PROGRESS_UNTIL(__atomic_load_n((uint64_t *)r.bytes, __ATOMIC_ACQUIRE) == 1);
    CHECK(!strcmp(r.bytes + 8, "written"));
    OK(ucp_ep_flush(ep));
}

/* MPI_Put and MPI_Get, in an epoch that is longer than any queue. Open MPI may call progress after each. */
static void many_accesses_end_with_one_flush(struct region r, int alternates)
{
    enum { COUNT = 600, STRIDE = 400 };
    char *out = zeroed(COUNT * STRIDE), *in = zeroed(COUNT * STRIDE);
    const size_t sizes[] = {8, 8, 1, STRIDE, 24, 8, 100};
    memset(r.bytes, 0, COUNT * STRIDE);
    for (size_t i = 0, at = 0; i < COUNT; i++, at += STRIDE) {
        fill(out + at, sizes[i % 7], i);
        CHECK(ucp_put_nbi(ep, out + at, sizes[i % 7], r.at + at, r.key) >= 0);
        while (alternates && ucp_worker_progress(sender))
            ;
    }
    OK(ucp_ep_flush(ep));
    CHECK(!memcmp(r.bytes, out, COUNT * STRIDE));
    for (size_t i = 0, at = 0; i < COUNT; i++, at += STRIDE) {
        CHECK(ucp_get_nbi(ep, in + at, sizes[i % 7], r.at + at, r.key) >= 0);
        while (alternates && ucp_worker_progress(sender))
            ;
    }
    OK(ucp_ep_flush(ep));
    CHECK(!memcmp(in, out, COUNT * STRIDE));
    free(out);
    free(in);
}

static void a_flush_reports_a_get_that_nobody_waits_for(void)
{
    uint64_t word = 0, read;
    const struct region gone = expose(&word, sizeof word, 0, 0);
    OK(ucp_mem_unmap(context, gone.memh));
    const ucs_status_t started = ucp_get_nbi(ep, &read, sizeof read, gone.at, gone.key);
    expect_stale_key(started < 0 ? started : await(ucp_ep_flush_nbx(ep, &plain)));
    ucp_rkey_destroy(gone.key);
}

/* This fence waits, since the target is in the same context. NCCL ignores its result. */
static void a_fence_leaves_a_refusal_for_the_flush(void)
{
    uint64_t word = 0;
    const struct region gone = expose(&word, sizeof word, 0, 0);
    OK(ucp_mem_unmap(context, gone.memh));
    CHECK(ucp_put_nbi(ep, &word, sizeof word, gone.at, gone.key) >= 0);
    ucp_worker_fence(sender);
    expect_stale_key(await(ucp_ep_flush_nbx(ep, &plain)));
    ucp_rkey_destroy(gone.key);
}

static void an_empty_region_has_no_address(void)
{
    ucp_mem_h memh;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = &memh};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS, .address = &memh};
    OK(ucp_mem_map(context, &params, &memh));
    CHECK(ucp_mem_query(memh, &attr) == UCS_OK && !attr.address);
    OK(ucp_mem_unmap(context, memh));
}

static void an_empty_access_needs_no_key(void)
{
    OK(await(ucp_put_nbx(ep, NULL, 0, 0, NULL, &plain)));
    OK(await(ucp_get_nbx(ep, NULL, 0, 0, NULL, TYPED(BYTES))));
    OK(ucp_put_nbi(ep, NULL, 0, 0, NULL));
    OK(ucp_get(ep, NULL, 0, 0, NULL));
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    const char *transport = getenv("UCX_TLS");
    const int has_shm = transport && !strcmp(transport, "shm");
    void *own = zeroed(LENGTH);
    order_holds_behind_a_fence_that_does_not_block(own);
    void *reserved = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const struct region regions[] = {
        expose(own, LENGTH, 0, 0), expose(NULL, LENGTH, UCP_MEM_MAP_ALLOCATE, 0),
        expose(reserved, LENGTH, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, 0)};
    an_empty_region_has_no_address();
    an_empty_access_needs_no_key();
    a_flush_reports_a_get_that_nobody_waits_for();
    a_fence_leaves_a_refusal_for_the_flush();
    order_holds_across_keys(regions[0], regions[1]);
    order_holds_across_keys(regions[1], regions[0]);
    for (size_t r = 0; r < COUNT(regions); r++) {
        a_callback_may_access_memory(regions[r]);
        for (size_t s = 0; s < COUNT(sizes); s++)
            puts_and_gets(regions[r], sizes[s]);
        a_burst_of_puts_ends_each_once_and_frees_its_buffer(regions[r]);
        many_accesses_end_with_one_flush(regions[r], 0);
        many_accesses_end_with_one_flush(regions[r], 1);
        atomics(regions[r], 4);
        atomics(regions[r], 8);
        blocking_atomics(regions[r]);
        keys(regions[r], r > 0 && has_shm);
        a_bad_access_fails_alone_and_changes_nothing(regions[r]);
        withdraw(regions[r]);
    }
    free(own);
    a_put_to_oneself_may_overlap_its_source();
    return tear_down();
}
