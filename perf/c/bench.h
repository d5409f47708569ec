/* One benchmark on the public ucp API, so that the same binary measures Ferrule and UCX. */
#ifndef BENCH_H
#define BENCH_H

#include "batches.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <ucp/api/ucp.h>

enum { LEADER, FOLLOWER };
enum { MAX_WINDOW = 1024, MAX_PROCESSES = 65, MAX_ADDRESS = 4096, MAX_KEY = 1024 };
enum { TAG_DATA = 1, TAG_ACK, TAG_HELLO };

struct options {
    size_t size, window, misalignment, depth, idle_peers, senders, iterations;
    double seconds, gaps[2];
    int cpus[2];
    bool unexpected, read_all, median, own_memory, no_requests, alternates, spinner, computes_first, takes_turns;
};

/* What the processes tell each other without the library under test. */
struct board {
    _Alignas(128) atomic_uint arrivals;
    _Alignas(128) atomic_ulong line;
    _Alignas(128) atomic_bool finished;
    _Alignas(128) size_t iterations;
    bool is_disturbed[2];
    double finished_at;
    int sockets[2];
    struct {
        char address[MAX_ADDRESS], key[MAX_KEY];
        uint64_t outbox, inbox;
    } cards[2];
};

/* This process. The outbox and the inbox each hold a window of messages. */
struct process {
    int rank;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h peer;
    ucp_rkey_h key;
    char *outbox, *inbox;
    size_t stride;
    uint64_t sequence;
};

enum traits {
    WINDOWED = 1 << 0,      /* An iteration is a window of messages. */
    ROUND_TRIP = 1 << 1,    /* An iteration is a message each way. */
    DEEP = 1 << 2,          /* An iteration is a whole matching queue. */
    FILLS_LEADER = 1 << 3,  /* Payloads arrive in the leader's inbox. */
    FILLS_FOLLOWER = 1 << 4,
    MANY_SENDERS = 1 << 5,
    ALONE = 1 << 6,
};

struct benchmark {
    const char *name, *meaning;
    uint64_t features; /* None for a floor, which runs without the library. */
    unsigned traits;
    void (*prepare)(void);
    void (*iterate)(size_t iterations); /* Timed in batches, on both sides. */
    void (*run)(void);                  /* For those that time and report themselves. */
};

extern struct options options;
extern struct board *board;
extern struct process self;

/* main.c */
int by_value(const void *one, const void *other);

/* process.c */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require(ucs_status_t status, const char *call);
double now(void);
void join(const struct benchmark *benchmark);
ucp_worker_h create_worker(ucs_thread_mode_t mode);
ucp_ep_h connect_to(ucp_worker_h worker, const void *address);
void compute(double seconds);
void serve(void);
void barrier(void);
void be_idle_peers(void);

/* payload.c */
void allocate_boxes(bool remote_access);
void spoil_inbox(void);
bool body_is_intact(const char *message);
void check_inbox(void);

/* tag.c */
void send_signal(ucp_ep_h endpoint, ucp_tag_t tag);
void await_signal(ucp_tag_t tag);
void compute_in_turn(void);
void tag_latency(size_t), tag_bandwidth(size_t), match_posted(size_t), match_unexpected(size_t);
void waiting_latency(size_t), iov_latency(size_t);

/* am.c, rma.c, floor.c, scenarios.c */
void am_prepare(void), am_latency(size_t), am_bandwidth(size_t);
void put_latency(size_t), put_bandwidth(size_t), flush_bandwidth(size_t), get(size_t), fetch_add(size_t), add(size_t);
void open_sockets(void), line_latency(size_t), socket_latency(size_t), socket_bandwidth(size_t);
void sleeping_sender(void), computing_sender(void), idle_cpu(void), many_senders(void), endpoints(void), short_path(void);

static const ucp_request_param_t DEFAULTS = {.op_attr_mask = 0};
static const ucp_tag_t EXACT = UINT64_MAX;

static inline void finish(ucs_status_ptr_t request)
{
    if (request == NULL)
        return;
    if (UCS_PTR_IS_ERR(request))
        require(UCS_PTR_STATUS(request), "posting a request");
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(self.worker);
    if (status != UCS_OK)
        require(status, "a request");
    ucp_request_free(request);
}

/* For a call that takes no request. */
static inline ucs_status_ptr_t started(ucs_status_t status)
{
    while (options.alternates && ucp_worker_progress(self.worker))
        ;
    return status < 0 ? UCS_STATUS_PTR(status) : NULL;
}

static inline void finish_all(ucs_status_ptr_t const *requests, size_t count)
{
    for (size_t i = 0; i < count; i++)
        finish(requests[i]);
}

static inline char *outgoing(size_t slot)
{
    return self.outbox + slot * self.stride;
}

static inline char *incoming(size_t slot)
{
    return self.inbox + slot * self.stride;
}

/* Both ends of a message carry its number. The body between them is a fixed pattern. */
static inline char *stamp(char *message, uint64_t number)
{
    if (options.size >= 16)
        memcpy(message + options.size - 8, &number, 8);
    if (options.size >= 8)
        memcpy(message, &number, 8);
    else
        *message = (char)number;
    return message;
}

static inline bool is_message(const char *message, uint64_t number)
{
    if (options.size < 8 ? *message != (char)number : memcmp(message, &number, 8) != 0)
        return false;
    if (options.size >= 16 && memcmp(message + options.size - 8, &number, 8) != 0)
        return false;
    return !options.read_all || body_is_intact(message);
}

static inline void check(const char *message, uint64_t number)
{
    if (!is_message(message, number))
        fail("message %lu arrived damaged or out of order", (unsigned long)number);
}

#endif
