/* Tagged messages: ping-pong, windows, and deep matching queues. */
#include "bench.h"

#include <stdlib.h>

void send_signal(ucp_ep_h endpoint, ucp_tag_t tag)
{
    finish(ucp_tag_send_nbx(endpoint, NULL, 0, tag, &DEFAULTS));
}

void await_signal(ucp_tag_t tag)
{
    ucs_status_ptr_t request = ucp_tag_recv_nbx(self.worker, NULL, 0, tag, EXACT, &DEFAULTS);
    while (options.gaps[FOLLOWER] && UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        serve();
    finish(request);
}

static inline ucs_status_ptr_t post_send(size_t slot, uint64_t number)
{
    const char *message = stamp(outgoing(slot), number);
    return ucp_tag_send_nbx(self.peer, message, options.size, TAG_DATA, &DEFAULTS);
}

static inline ucs_status_ptr_t post_receive(size_t slot)
{
    ucp_tag_recv_info_t info;
    while (options.unexpected && !ucp_tag_probe_nb(self.worker, TAG_DATA, EXACT, 0, &info))
        ucp_worker_progress(self.worker);
    return ucp_tag_recv_nbx(self.worker, incoming(slot), options.size, TAG_DATA, EXACT, &DEFAULTS);
}

/* A library that yields learns from this that its core is shared with a thread that keeps it. */
void compute_in_turn(void)
{
    for (int turn = 0; turn < 4; turn++) {
        if (turn % 2 != self.rank) {
            await_signal(TAG_ACK);
            continue;
        }
        compute(0.1);
        send_signal(self.peer, TAG_ACK);
    }
}

void tag_latency(size_t iterations)
{
    while (iterations--) {
        uint64_t number = ++self.sequence;
        if (self.rank == LEADER)
            finish(post_send(0, number));
        finish(post_receive(0));
        check(incoming(0), number);
        if (self.rank == FOLLOWER)
            finish(post_send(0, number));
    }
}

void waiting_latency(size_t iterations)
{
    while (iterations--) {
        uint64_t number = ++self.sequence;
        if (self.rank == LEADER)
            finish(post_send(0, number));
        ucs_status_ptr_t request = post_receive(0);
        while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
            if (!ucp_worker_progress(self.worker))
                require(ucp_worker_wait(self.worker), "a wait");
        finish(request);
        check(incoming(0), number);
        if (self.rank == FOLLOWER)
            finish(post_send(0, number));
    }
}

enum { RUN = 8 };

static ucp_dt_iov_t *runs_of(char *bytes)
{
    ucp_dt_iov_t *runs = calloc(options.size / RUN, sizeof *runs);
    if (!runs || options.size % RUN)
        fail("the size must be a multiple of %d, and its runs fit in memory", RUN);
    for (size_t run = 0; run < options.size / RUN; run++)
        runs[run] = (ucp_dt_iov_t){bytes + run * RUN, RUN};
    return runs;
}

void iov_latency(size_t iterations)
{
    const ucp_request_param_t iov = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    ucp_dt_iov_t *source = runs_of(outgoing(0)), *target = runs_of(incoming(0));
    const size_t count = options.size / RUN;
    while (iterations--) {
        stamp(outgoing(0), ++self.sequence);
        if (self.rank == LEADER)
            finish(ucp_tag_send_nbx(self.peer, source, count, TAG_DATA, &iov));
        finish(ucp_tag_recv_nbx(self.worker, target, count, TAG_DATA, EXACT, &iov));
        check(incoming(0), self.sequence);
        if (self.rank == FOLLOWER)
            finish(ucp_tag_send_nbx(self.peer, source, count, TAG_DATA, &iov));
    }
    free(source);
    free(target);
}

void tag_bandwidth(size_t iterations)
{
    ucs_status_ptr_t requests[MAX_WINDOW];
    const size_t window = options.window;
    while (iterations--) {
        if (self.rank == LEADER) {
            for (size_t slot = 0; slot < window; slot++)
                requests[slot] = post_send(slot, ++self.sequence);
            finish_all(requests, window);
            await_signal(TAG_ACK);
        } else {
            for (size_t slot = 0; slot < window; slot++)
                requests[slot] = post_receive(slot);
            for (size_t slot = 0; slot < window; slot++) {
                finish(requests[slot]);
                check(incoming(slot), ++self.sequence);
            }
            send_signal(self.peer, TAG_ACK);
        }
    }
}

/* Open MPI's layout: 24 bits of tag, 20 of source rank, 20 of communicator. */
static const ucp_tag_t ANY_SOURCE = ~((ucp_tag_t)0xfffff << 20);

static struct entry {
    ucs_status_ptr_t request;
    uint64_t value;
} *queue;

static void allocate_queue(void)
{
    if (!queue && !(queue = calloc(options.depth, sizeof *queue)))
        fail("cannot allocate a queue of %zu", options.depth);
}

static void send_entry(size_t index)
{
    struct entry *entry = &queue[index];
    ucp_tag_t tag = (ucp_tag_t)(index + 1) << 40 | 1 << 20;
    entry->value = self.sequence + index;
    entry->request = ucp_tag_send_nbx(self.peer, &entry->value, 8, tag, &DEFAULTS);
}

static void receive_entry(size_t index)
{
    struct entry *entry = &queue[index];
    ucp_tag_t tag = (ucp_tag_t)(index + 1) << 40;
    entry->request = ucp_tag_recv_nbx(self.worker, &entry->value, 8, tag, ANY_SOURCE, &DEFAULTS);
}

static void finish_entry(size_t index)
{
    finish(queue[index].request);
    if (queue[index].value != self.sequence + index)
        fail("receive %zu matched another's message", index);
}

void match_posted(size_t iterations)
{
    allocate_queue();
    while (iterations--) {
        self.sequence += options.depth;
        if (self.rank == LEADER) {
            await_signal(TAG_ACK);
            for (size_t index = options.depth; index--;) {
                send_entry(index);
                finish_entry(index);
            }
            await_signal(TAG_ACK);
        } else {
            for (size_t index = 0; index < options.depth; index++)
                receive_entry(index);
            send_signal(self.peer, TAG_ACK);
            for (size_t index = options.depth; index--;)
                finish_entry(index);
            send_signal(self.peer, TAG_ACK);
        }
    }
}

void match_unexpected(size_t iterations)
{
    allocate_queue();
    while (iterations--) {
        self.sequence += options.depth;
        if (self.rank == LEADER) {
            for (size_t index = 0; index < options.depth; index++) {
                send_entry(index);
                finish_entry(index);
            }
            send_signal(self.peer, TAG_ACK);
            await_signal(TAG_ACK);
        } else {
            await_signal(TAG_ACK);
            for (size_t index = options.depth; index--;) {
                receive_entry(index);
                finish_entry(index);
            }
            send_signal(self.peer, TAG_ACK);
        }
    }
}
