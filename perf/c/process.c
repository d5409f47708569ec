/* Bringing a process into the benchmark: its worker, its endpoint and its idle company. */
#include "bench.h"

#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

struct process self;

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("ucp_bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(1);
}

void require(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        fail("%s failed: %s", call, ucs_status_string(status));
}

double now(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

static void create_context(uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    require(ucp_init(&params, NULL, &self.context), "ucp_init");
}

ucp_worker_h create_worker(ucs_thread_mode_t mode)
{
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = mode,
    };
    ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_worker_h worker;
    require(ucp_worker_create(self.context, &params, &worker), "ucp_worker_create");
    require(ucp_worker_query(worker, &granted), "ucp_worker_query");
    if (granted.thread_mode < mode)
        fail("this library was built without multi-threaded workers");
    return worker;
}

ucp_ep_h connect_to(ucp_worker_h worker, const void *address)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h endpoint;
    require(ucp_ep_create(worker, &params, &endpoint), "ucp_ep_create");
    return endpoint;
}

static void publish_address(void)
{
    ucp_address_t *address;
    size_t length;
    require(ucp_worker_get_address(self.worker, &address, &length), "ucp_worker_get_address");
    if (length > MAX_ADDRESS)
        fail("an address of %zu bytes is too long", length);
    memcpy(board->cards[self.rank].address, address, length);
    ucp_worker_release_address(self.worker, address);
}

void compute(double seconds)
{
    for (const double end = now() + seconds; now() < end;)
        ;
}

/* One call of progress by a side that only waits for the other. */
void serve(void)
{
    ucp_worker_progress(self.worker);
    if (options.gaps[FOLLOWER] && self.rank == FOLLOWER)
        compute(options.gaps[FOLLOWER]);
}

/* Between the leader and the follower. The passive side of a one-sided case serves from here. */
void barrier(void)
{
    unsigned goal = (atomic_fetch_add(&board->arrivals, 1) | 1) + 1;
    while (atomic_load(&board->arrivals) < goal) {
        if (self.worker)
            serve();
        if (options.cpus[LEADER] == options.cpus[FOLLOWER])
            sched_yield();
    }
}

static void await_addresses(void)
{
    while (atomic_load(&board->arrivals) < 2)
        usleep(1000);
}

/* One process holds all the idle peers: a worker each, which greets both sides and falls silent. */
void be_idle_peers(void)
{
    create_context(UCP_FEATURE_TAG);
    await_addresses();
    for (size_t i = 0; i < options.idle_peers; i++) {
        self.worker = create_worker(UCS_THREAD_MODE_SINGLE);
        for (int rank = LEADER; rank <= FOLLOWER; rank++) {
            ucp_ep_h endpoint = connect_to(self.worker, board->cards[rank].address);
            send_signal(endpoint, TAG_HELLO);
            finish(ucp_ep_flush_nbx(endpoint, &DEFAULTS));
        }
    }
    for (;;)
        pause();
}

static void greet_idle_peers(void)
{
    for (size_t i = 0; i < options.idle_peers; i++) {
        ucp_tag_recv_info_t info;
        while (!ucp_tag_probe_nb(self.worker, TAG_HELLO, EXACT, 0, &info))
            if (!ucp_worker_progress(self.worker))
                usleep(100);
        await_signal(TAG_HELLO);
    }
}

static void *spin_on_progress(void *worker)
{
    for (;;)
        ucp_worker_progress(worker);
    return NULL;
}

void join(const struct benchmark *benchmark)
{
    bool spinner = options.spinner && self.rank == LEADER;
    bool remote_access = benchmark->features & (UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    if (!benchmark->features) {
        allocate_boxes(false);
        return;
    }
    create_context(benchmark->features | UCP_FEATURE_TAG);
    self.worker = create_worker(spinner ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE);
    allocate_boxes(remote_access);
    if (benchmark->prepare)
        benchmark->prepare();
    if (self.rank > FOLLOWER) {
        await_addresses();
        self.peer = connect_to(self.worker, board->cards[LEADER].address);
        return;
    }
    publish_address();
    if (benchmark->traits & ALONE)
        return;
    board->cards[self.rank].outbox = (uintptr_t)self.outbox;
    board->cards[self.rank].inbox = (uintptr_t)self.inbox;
    barrier();
    self.peer = connect_to(self.worker, board->cards[!self.rank].address);
    if (remote_access)
        require(ucp_ep_rkey_unpack(self.peer, board->cards[!self.rank].key, &self.key),
                "ucp_ep_rkey_unpack");
    greet_idle_peers();
    send_signal(self.peer, TAG_ACK);
    await_signal(TAG_ACK);
    barrier();

    pthread_t thread;
    if (spinner && pthread_create(&thread, NULL, spin_on_progress, self.worker) != 0)
        fail("cannot start the spinning thread");
}
