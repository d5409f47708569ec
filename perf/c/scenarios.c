/* Cases that are not a loop of equal iterations between two processes. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Scheduler effects show only over many time slices, so those cases take this many budgets. */
enum { LONG_RUN = 5 };
static const double LONGEST_SLEEP = 0.25;

/* A library that needs the sender's progress calls shows more than the longest sleep. */
void sleeping_sender(void)
{
    tag_latency(1);
    spoil_inbox();
    barrier();
    uint64_t number = ++self.sequence;
    if (self.rank == FOLLOWER) {
        finish(ucp_tag_recv_nbx(self.worker, incoming(0), options.size, TAG_DATA, EXACT, &DEFAULTS));
        board->finished_at = now();
        atomic_store(&board->finished, true);
        check(incoming(0), number);
        check_inbox();
        barrier();
        return;
    }
    const double start = now();
    const char *message = stamp(outgoing(0), number);
    ucs_status_ptr_t request = ucp_tag_send_nbx(self.peer, message, options.size, TAG_DATA, &DEFAULTS);
    while (!atomic_load(&board->finished) && now() - start < LONGEST_SLEEP)
        usleep(10000);
    finish(request);
    barrier();
    printf("%.3f ms\n", (board->finished_at - start) * 1e3);
}

/* The sender overlaps its messages with 2 ms of work. Prints the median of the last one's delays. */
void computing_sender(void)
{
    enum { STEPS = 25, MESSAGES = 3 };
    double delays[STEPS];
    ucs_status_ptr_t requests[MESSAGES];
    tag_latency(100);
    for (int step = 0; step < STEPS; step++) {
        barrier();
        const double start = now();
        stamp(outgoing(0), ++self.sequence);
        for (int nth = 0; nth < MESSAGES; nth++)
            if (self.rank == LEADER) {
                requests[nth] = ucp_tag_send_nbx(self.peer, outgoing(0), options.size, TAG_DATA, &DEFAULTS);
            } else {
                finish(ucp_tag_recv_nbx(self.worker, incoming(0), options.size, TAG_DATA, EXACT, &DEFAULTS));
                check(incoming(0), self.sequence);
                board->finished_at = now();
            }
        if (self.rank == LEADER) {
            compute(2e-3);
            finish_all(requests, MESSAGES);
        }
        barrier();
        delays[step] = board->finished_at - start;
    }
    qsort(delays, STEPS, sizeof *delays, by_value);
    if (self.rank == LEADER)
        printf("%.1f ns\n", delays[STEPS / 2] * 1e9);
}

static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void idle_cpu(void)
{
    tag_latency(100);
    barrier();
    const double start = now(), used = cpu_seconds();
    usleep(2 * LONG_RUN * options.seconds * 1e6);
    if (self.rank == LEADER)
        printf("%.5f %%\n", 100 * (cpu_seconds() - used) / (now() - start));
    barrier();
}

static void send_forever(void)
{
    const ucp_tag_t tag = (ucp_tag_t)self.rank << 32 | TAG_DATA;
    send_signal(self.peer, TAG_HELLO);
    while (!atomic_load(&board->line)) {
        ucp_worker_progress(self.worker);
        usleep(1000);
    }
    for (;;) {
        const char *message = stamp(outgoing(0), ++self.sequence);
        finish(ucp_tag_send_nbx(self.peer, message, options.size, tag, &DEFAULTS));
    }
}

static void receive_from_anyone(uint64_t *counts)
{
    static const ucp_request_param_t always_a_request = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    ucp_tag_recv_info_t info;
    ucs_status_t status;
    ucs_status_ptr_t request = ucp_tag_recv_nbx(self.worker, incoming(0), options.size, TAG_DATA,
                                                UINT32_MAX, &always_a_request);
    if (!UCS_PTR_IS_PTR(request))
        fail("a receive returned no request");
    while ((status = ucp_tag_recv_request_test(request, &info)) == UCS_INPROGRESS)
        ucp_worker_progress(self.worker);
    require(status, "a receive");
    ucp_request_free(request);
    const size_t sender = info.sender_tag >> 32;
    if (sender > options.senders)
        fail("a message came from sender %zu of %zu", sender, options.senders);
    check(incoming(0), ++counts[sender]);
}

/* Prints the time per message, and the slowest sender's count as a part of an even share. */
void many_senders(void)
{
    if (self.rank != LEADER)
        send_forever();
    for (size_t i = 0; i < options.senders; i++)
        await_signal(TAG_HELLO);
    atomic_store(&board->line, 1);

    uint64_t counts[MAX_PROCESSES] = {0}, total = 0, least = UINT64_MAX;
    const double start = now();
    double elapsed;
    do {
        for (int i = 0; i < 256; i++, total++)
            receive_from_anyone(counts);
    } while ((elapsed = now() - start) < LONG_RUN * options.seconds);
    for (size_t rank = 1; rank <= options.senders; rank++)
        least = counts[rank] < least ? counts[rank] : least;
    printf("%.2f ns, %.1f %%\n", elapsed * 1e9 / total, 100.0 * least * options.senders / total);
}

void endpoints(void)
{
    if (self.rank == LEADER) {
        const double start = now();
        for (size_t i = 0; i < options.depth; i++)
            connect_to(self.worker, board->cards[FOLLOWER].address);
        printf("%.1f ns\n", (now() - start) * 1e9 / options.depth);
    }
    barrier();
}

static inline void pass_message(ucp_worker_h sender, ucp_ep_h endpoint)
{
    const char *message = stamp(outgoing(0), ++self.sequence);
    ucs_status_ptr_t receive =
        ucp_tag_recv_nbx(self.worker, incoming(0), options.size, TAG_DATA, EXACT, &DEFAULTS);
    ucs_status_ptr_t send = ucp_tag_send_nbx(endpoint, message, options.size, TAG_DATA, &DEFAULTS);
    while (UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS) {
        ucp_worker_progress(self.worker);
        ucp_worker_progress(sender);
    }
    finish(send);
    if (UCS_PTR_IS_PTR(receive))
        while (!ucp_worker_progress(self.worker) && ucp_request_check_status(receive) == UCS_INPROGRESS)
            ucp_worker_progress(sender);
    finish(receive);
    check(incoming(0), self.sequence);
}

/* Callgrind counts this function by name. */
__attribute__((noinline)) static void counted_messages(ucp_worker_h sender, ucp_ep_h endpoint)
{
    for (size_t i = 0; i < options.iterations; i++)
        pass_message(sender, endpoint);
}

/* Two workers on one thread, so that nobody waits and the instruction count is repeatable. */
void short_path(void)
{
    ucp_worker_h sender = create_worker(UCS_THREAD_MODE_SINGLE);
    ucp_ep_h endpoint = connect_to(sender, board->cards[LEADER].address);
    if (!options.iterations)
        options.iterations = 1000000;
    for (int i = 0; i < 2000; i++)
        pass_message(sender, endpoint);
    const double start = now();
    counted_messages(sender, endpoint);
    printf("%.2f ns\n", (now() - start) * 1e9 / options.iterations);
}
