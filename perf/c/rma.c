/* Put, get and atomics. A passive target only calls progress, in the barrier after each batch. */
#include "bench.h"

static inline uint64_t remote_inbox(size_t slot)
{
    return board->cards[!self.rank].inbox + slot * self.stride;
}

static inline ucs_status_ptr_t post_put(size_t slot, uint64_t number)
{
    const char *message = stamp(outgoing(slot), number);
    if (options.no_requests)
        return started(ucp_put_nbi(self.peer, message, options.size, remote_inbox(slot), self.key));
    return ucp_put_nbx(self.peer, message, options.size, remote_inbox(slot), self.key, &DEFAULTS);
}

static inline ucs_status_ptr_t post_get(size_t slot, uint64_t source)
{
    char *target = stamp(incoming(slot), 0);
    if (options.no_requests)
        return started(ucp_get_nbi(self.peer, target, options.size, source, self.key));
    return ucp_get_nbx(self.peer, target, options.size, source, self.key, &DEFAULTS);
}

static void flush(void)
{
    finish(ucp_ep_flush_nbx(self.peer, &DEFAULTS));
}

void put_latency(size_t iterations)
{
    while (iterations--) {
        uint64_t number = ++self.sequence;
        if (self.rank == LEADER)
            finish(post_put(0, number));
        while (!is_message(incoming(0), number))
            ucp_worker_progress(self.worker);
        if (self.rank == FOLLOWER)
            finish(post_put(0, number));
    }
    flush();
}

void put_bandwidth(size_t iterations)
{
    ucs_status_ptr_t requests[MAX_WINDOW];
    const size_t window = options.window;
    if (self.rank == FOLLOWER) {
        await_signal(TAG_ACK);
        self.sequence += (iterations - 1) * window;
        for (size_t slot = 0; slot < window; slot++)
            check(incoming(slot), ++self.sequence);
        return;
    }
    while (iterations--) {
        for (size_t slot = 0; slot < window; slot++)
            requests[slot] = post_put(slot, ++self.sequence);
        finish_all(requests, window);
        flush();
    }
    send_signal(self.peer, TAG_ACK);
}

/* As Open MPI makes a run of MPI_Rput. */
void flush_bandwidth(size_t iterations)
{
    ucs_status_ptr_t requests[2 * MAX_WINDOW];
    if (self.rank == FOLLOWER) {
        put_bandwidth(iterations);
        return;
    }
    while (iterations--) {
        for (size_t slot = 0; slot < options.window; slot++) {
            requests[2 * slot] = post_put(slot, ++self.sequence);
            requests[2 * slot + 1] = ucp_ep_flush_nbx(self.peer, &DEFAULTS);
        }
        finish_all(requests, 2 * options.window);
    }
    send_signal(self.peer, TAG_ACK);
}

/* Computes at least once, and until the request has ended. */
static void overlap(ucs_status_ptr_t request)
{
    do {
        compute(options.gaps[LEADER]);
        ucp_worker_progress(self.worker);
    } while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS);
}

void get(size_t iterations)
{
    ucs_status_ptr_t requests[MAX_WINDOW];
    const size_t window = options.window;
    const uint64_t source = board->cards[FOLLOWER].outbox;
    while (self.rank == LEADER && iterations--) {
        for (size_t slot = 0; slot < window; slot++)
            requests[slot] = post_get(slot, source + slot * self.stride);
        if (options.no_requests)
            flush();
        if (options.gaps[LEADER])
            overlap(requests[window - 1]);
        for (size_t slot = 0; slot < window; slot++) {
            finish(requests[slot]);
            check(incoming(slot), slot + 1);
        }
    }
}

static inline ucs_status_ptr_t post_increment(uint64_t *previous)
{
    static const uint64_t one = 1;
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | (previous ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0),
        .datatype = ucp_dt_make_contig(8),
        .reply_buffer = previous,
    };
    return ucp_atomic_op_nbx(self.peer, UCP_ATOMIC_OP_ADD, &one, 1, remote_inbox(0), self.key, &param);
}

static inline void expect_counter(uint64_t counter)
{
    if (counter != self.sequence)
        fail("the counter is %lu, not %lu", (unsigned long)counter, (unsigned long)self.sequence);
}

void fetch_add(size_t iterations)
{
    for (; self.rank == LEADER && iterations--; self.sequence++) {
        uint64_t previous = UINT64_MAX;
        finish(post_increment(&previous));
        expect_counter(previous);
    }
}

void add(size_t iterations)
{
    ucs_status_ptr_t requests[MAX_WINDOW];
    const size_t window = options.window;
    if (self.rank == FOLLOWER) {
        uint64_t counter;
        await_signal(TAG_ACK);
        self.sequence += iterations * window;
        memcpy(&counter, incoming(0), 8);
        expect_counter(counter);
        return;
    }
    while (iterations--) {
        for (size_t slot = 0; slot < window; slot++)
            requests[slot] = post_increment(NULL);
        finish_all(requests, window);
        flush();
    }
    send_signal(self.peer, TAG_ACK);
}
