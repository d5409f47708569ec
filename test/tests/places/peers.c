/* Peers that are killed, stop, restart, exit at once and flood, and resources that run out, as a C
 * program sees them. */
#define _DEFAULT_SOURCE
#include "../abi/fixture.h"
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CARD = 1, DATA, UNMATCHED, LARGE = 3 << 20, FLOOD = 2 << 20 };

/* As `scaled` does for the tests in Rust, but never below `least`. */
static unsigned scaled(unsigned count, unsigned least)
{
    const char *slowness = getenv("SLOWNESS");
    count /= slowness ? atoi(slowness) : 1;
    return count > least ? count : least;
}

/* What a child tells of itself. */
struct card {
    char address[112], key[256];
    uint64_t region;
};

struct peer {
    pid_t process;
    ucp_ep_h ep;
    ucp_rkey_h key;
    struct card card;
    int failures;
};

static void count_failure(void *peer, ucp_ep_h failed, ucs_status_t status)
{
    CHECK(status != UCS_OK && failed == ((struct peer *)peer)->ep);
    ((struct peer *)peer)->failures++;
}

static void open_endpoint(struct peer *peer)
{
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .address = (ucp_address_t *)peer->card.address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {count_failure, peer}};
    OK(ucp_ep_create(receiver, &params, &peer->ep));
}

static ucs_status_t send_to(ucp_ep_h to, const void *bytes, size_t size, ucp_tag_t tag)
{
    return await(ucp_tag_send_nbx(to, bytes, size, tag, &plain));
}

static ucs_status_t receive(void *bytes, size_t size, ucp_tag_t tag)
{
    return await(ucp_tag_recv_nbx(receiver, bytes, size, tag, EXACT, &plain));
}

static struct card print_card(void)
{
    struct card card = {0};
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = LARGE,
        .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    ucp_address_t *address;
    void *key;
    size_t length;
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_mem_query(memory, &mapped));
    card.region = (uintptr_t)mapped.address;
    OK(ucp_rkey_pack(context, memory, &key, &length));
    CHECK(length <= sizeof card.key);
    memcpy(card.key, key, length);
    OK(ucp_worker_get_address(sender, &address, &length));
    memcpy(card.address, address, sizeof card.address);
    return card;
}

/* The child's `ep` leads to this process's `receiver`. */
static void start(struct peer *peer, void (*act)(void))
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *ours;
    size_t length;
    OK(ucp_worker_get_address(receiver, &ours, &length));
    fflush(stdout);
    *peer = (struct peer){.process = fork()};
    if (peer->process == 0) {
        set_up(UCS_THREAD_MODE_SINGLE);
        params.address = ours;
        OK(ucp_ep_create(sender, &params, &ep));
        const struct card card = print_card();
        OK(send_to(ep, &card, sizeof card, CARD));
        act();
        exit(0);
    }
    ucp_worker_release_address(receiver, ours);
    OK(receive(&peer->card, sizeof peer->card, CARD));
    open_endpoint(peer);
    OK(ucp_ep_rkey_unpack(peer->ep, peer->card.key, &peer->key));
}

/* Waits for the child, which must have ended as `expected`, and closes its endpoint. */
static void bury(struct peer *peer, int expected)
{
    int status;
    CHECK(waitpid(peer->process, &status, 0) == peer->process && status == expected);
    PROGRESS_UNTIL(peer->failures);
    await(ucp_ep_close_nbx(peer->ep, &plain));
    CHECK(peer->failures == 1);
}

static void stand_by(void)
{
    pause();
}

static void send_for_ever(void)
{
    void *bytes = patterned(LARGE, 1);
    for (;;)
        OK(send_to(ep, bytes, LARGE, DATA));
}

static void a_kill_ends_every_request(unsigned microseconds)
{
    static char in[2][LARGE], out[LARGE];
    struct peer peer;
    start(&peer, send_for_ever);
    OK(receive(in[0], LARGE, DATA));
    memset(in, 0, sizeof in);
    void *unmatched[] = {ucp_tag_send_nbx(peer.ep, out, LARGE, UNMATCHED, &plain),
                         ucp_tag_send_sync_nbx(peer.ep, out, 8, UNMATCHED, &plain)};
    void *put = ucp_put_nbx(peer.ep, out, LARGE, peer.card.region, peer.key, &plain);
    void *receives[] = {ucp_tag_recv_nbx(receiver, in[0], LARGE, DATA, EXACT, &plain),
                        ucp_tag_recv_nbx(receiver, in[1], LARGE, DATA, EXACT, &plain)};
    progress();
    usleep(microseconds);
    kill(peer.process, SIGKILL);
    CHECK(await(unmatched[0]) != UCS_OK && await(unmatched[1]) != UCS_OK);
    await(put);
    CHECK(await(ucp_get_nbx(peer.ep, out, 8, peer.card.region, peer.key, &plain)) != UCS_OK);
    for (int i = 0; i < 2; i++) {
        if (UCS_PTR_IS_PTR(receives[i]))
            ucp_request_cancel(receiver, receives[i]);
        CHECK(await(receives[i]) != UCS_OK || matches(in[i], LARGE, 1));
    }
    bury(&peer, SIGKILL);
    while (ucp_tag_probe_nb(receiver, DATA, EXACT, 0, &(ucp_tag_recv_info_t){0}))
        CHECK(receive(in[0], LARGE, DATA) != UCS_OK);
    round_trip();
}

static void a_death_wakes_a_sleeper_and_a_restart_is_a_new_peer(void)
{
    struct peer old, new;
    struct pollfd events = {.events = POLLIN};
    start(&old, stand_by);
    OK(await(ucp_ep_flush_nbx(old.ep, &plain)));
    OK(ucp_worker_get_efd(receiver, &events.fd));
    PROGRESS_UNTIL(ucp_worker_arm(receiver) == UCS_OK);
    kill(old.process, SIGKILL);
    CHECK(poll(&events, 1, 60000) == 1);
    bury(&old, SIGKILL);

    start(&new, stand_by);
    open_endpoint(&old);
    CHECK(send_to(old.ep, "x", 1, DATA) != UCS_OK);
    CHECK(await(ucp_put_nbx(new.ep, "x", 1, old.card.region, old.key, &plain)) != UCS_OK ||
          await(ucp_ep_flush_nbx(new.ep, &plain)) != UCS_OK);
    OK(await(ucp_put_nbx(new.ep, "x", 1, new.card.region, new.key, &plain)));
    OK(await(ucp_ep_flush_nbx(new.ep, &plain)));
    await(ucp_ep_close_nbx(old.ep, &plain));
    kill(new.process, SIGKILL);
    bury(&new, SIGKILL);
}

/* Sends more than the credit, so that some stay queued for as long as the peer is stopped. */
static void close_on_a_stopped_peer(unsigned flags, ucs_status_t expected)
{
    static char bytes[8000];
    struct outcome sends[200] = {0};
    void *requests[COUNT(sends)];
    struct peer peer;
    start(&peer, stand_by);
    OK(await(ucp_ep_flush_nbx(peer.ep, &plain)));
    kill(peer.process, SIGSTOP);
    CHECK(waitpid(peer.process, NULL, WUNTRACED) == peer.process);
    for (size_t i = 0; i < COUNT(sends); i++)
        requests[i] =
            ucp_tag_send_nbx(peer.ep, bytes, sizeof bytes, UNMATCHED,
                             CALLING(send, record, &sends[i], UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    const ucs_status_t closed = await(ucp_ep_close_nbx(peer.ep, FLAGGED(flags)));
    CHECK(closed == (flags ? UCS_OK : expected) && sends[COUNT(sends) - 1].status == expected);
    for (size_t i = 0; i < COUNT(sends); i++)
        CHECK(sends[i].calls == 1 && await(requests[i]) == sends[i].status);
    kill(peer.process, SIGKILL);
    CHECK(waitpid(peer.process, NULL, 0) == peer.process);
}

static void a_death_ends_streams_and_active_messages_and_close_needs_no_progress(void)
{
    static char bytes[LARGE];
    size_t length;
    struct peer peer;
    start(&peer, stand_by);
    /* This one has no error handler, and asks for no error handling. */
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                    .address = (ucp_address_t *)peer.card.address};
    ucp_ep_h bare, closed;
    OK(ucp_ep_create(receiver, &params, &bare));
    OK(ucp_ep_create(receiver, &params, &closed));
    OK(send_to(closed, "x", 1, DATA));
    OK(await(ucp_ep_close_nbx(closed, &plain)));

    OK(send_to(bare, "x", 1, DATA));
    kill(peer.process, SIGSTOP);
    CHECK(waitpid(peer.process, NULL, WUNTRACED) == peer.process);
    void *read = ucp_stream_recv_nbx(bare, bytes, 8, &length, &plain);
    void *active = ucp_am_send_nbx(bare, 1, NULL, 0, bytes + 8, LARGE - 8, &plain);
    kill(peer.process, SIGKILL);
    CHECK(await(read) != UCS_OK && await(active) != UCS_OK);
    await(ucp_ep_close_nbx(bare, &plain));
    bury(&peer, SIGKILL);
}

static uint64_t count;

static void flood(ucp_ep_h to)
{
    static uint64_t window[64][128];
    void *sends[COUNT(window)] = {0};
    for (uint64_t i = 0; i < count + COUNT(window); i++) {
        const size_t slot = i % COUNT(window);
        OK(await(sends[slot]));
        window[slot][0] = window[slot][127] = i;
        sends[slot] = i < count ? ucp_tag_send_nbx(to, window[slot], 1024, DATA, &plain) : NULL;
    }
}

static void send_and_exit(void)
{
    flood(ep);
}

static void receive_in_order(ucp_worker_h worker)
{
    uint64_t words[128];
    for (uint64_t i = 0; i < count; i++) {
        OK(await(ucp_tag_recv_nbx(worker, words, sizeof words, DATA, EXACT, &plain)));
        CHECK(words[0] == i && words[127] == i);
    }
}

static void completed_sends_outlive_their_process_and_show_in_the_dump(void)
{
    struct peer peer;
    char *dump;
    size_t size;
    count = 100;
    start(&peer, send_and_exit);
    PROGRESS_UNTIL(peer.failures);
    FILE *stream = open_memstream(&dump, &size);
    ucp_worker_print_info(receiver, stream);
    fclose(stream);
    CHECK(strstr(dump, "tag 0x2, 1024 B, for ") && strstr(dump, "failed: "));
    free(dump);
    bury(&peer, 0);
    receive_in_order(receiver);
}

static void a_pause_under_a_flood_stays_small(void)
{
    struct peer peer;
    struct rusage usage;
    count = scaled(FLOOD, 1);
    start(&peer, send_and_exit);
    usleep(1000 * scaled(3000, 500));
    receive_in_order(receiver);
    bury(&peer, 0);
    getrusage(RUSAGE_SELF, &usage);
    printf("the receiver peaked at %ld MiB\n", usage.ru_maxrss >> 10);
    CHECK(usage.ru_maxrss < 256 << 10);
}

static void send_and_then_receive(void)
{
    flood(ep);
    receive_in_order(sender);
}

static void two_sides_that_send_before_they_receive_finish(void)
{
    struct peer peer;
    count = scaled(200 << 10, 1);
    start(&peer, send_and_then_receive);
    flood(peer.ep);
    receive_in_order(receiver);
    bury(&peer, 0);
}

static size_t heap(void)
{
    return mallinfo2().uordblks + mallinfo2().hblkhd;
}

/* Each has a peer of its own, as in a job, and every count is weighed, since tables grow in steps. */
static void unused_endpoints_are_small_and_leave_nothing(void)
{
    enum { FEW = 800, MANY = 4000 };
    static char addresses[MANY][112];
    static ucp_ep_h many[MANY];
    ucp_config_t *config;
    ucp_context_h others;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "self"));
    const ucp_params_t tags = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    OK(ucp_init(&tags, config, &others));
    ucp_config_release(config);
    const size_t count = scaled(MANY, 1000);
    const ucp_worker_params_t defaults = {0};
    for (size_t i = 0; i < count; i++) {
        ucp_worker_h peer;
        ucp_address_t *address;
        size_t length;
        OK(ucp_worker_create(others, &defaults, &peer));
        OK(ucp_worker_get_address(peer, &address, &length));
        memcpy(addresses[i], address, length);
        ucp_worker_release_address(peer, address);
        ucp_worker_destroy(peer);
    }
    ucp_cleanup(others);

    size_t at_first = 0, most = 0;
    for (int round = 0; round < 2; round++) {
        const size_t before = heap();
        for (size_t i = 0; i < count; i++) {
            const ucp_ep_params_t params = {
                .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA,
                .address = (ucp_address_t *)addresses[i],
                .user_data = many};
            OK(ucp_ep_create(sender, &params, &many[i]));
            const size_t each = i < FEW ? 0 : (heap() - before) / (i + 1);
            most = each > most ? each : most;
        }
        for (size_t i = 0; i < count; i++)
            OK(await(ucp_ep_close_nbx(many[i], &plain)));
        CHECK(!at_first || heap() < at_first + 8 * count);
        at_first = heap();
    }
    fprintf(stderr, "an endpoint took up to %zu B\n", most);
    CHECK(most < 256);
}

/* Leaves a little more memory than the library keeps in reserve. */
static void limit_memory(void)
{
    size_t pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(statm && fscanf(statm, "%*u %*u %*u %*u %*u %zu", &pages) == 1);
    fclose(statm);
    const rlim_t most = pages * getpagesize() + (20 << 20);
    CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){most, most}) == 0);
}

static void exhaust_memory(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    size_t length;
    OK(ucp_worker_get_address(receiver, (ucp_address_t **)&params.address, &length));
    limit_memory();
    void *request;
    while (UCS_PTR_IS_PTR(request = ucp_tag_recv_nbx(sender, NULL, 0, UNMATCHED, EXACT, &plain)))
        continue;
    CHECK(UCS_PTR_STATUS(request) == UCS_ERR_NO_MEMORY);
    ucs_status_t status;
    while ((status = ucp_ep_create(sender, &params, &(ucp_ep_h){0})) == UCS_OK)
        continue;
    CHECK(status == UCS_ERR_NO_MEMORY);
}

static void ignore_failure(void *unused, ucp_ep_h failed, ucs_status_t status)
{
    (void)unused, (void)failed, (void)status;
}

/* One with an error handler connects at once, and it is that which is likely to be refused. */
static void exhaust_memory_by_connecting(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .err_handler = {ignore_failure}};
    size_t length;
    ucp_ep_h made = NULL;
    ucp_worker_h gone = make_worker(context, UCS_THREAD_MODE_SINGLE);
    OK(ucp_worker_get_address(gone, (ucp_address_t **)&params.address, &length));
    ucp_worker_destroy(gone);
    limit_memory();
    ucs_status_t status;
    for (; (status = ucp_ep_create(sender, &params, &made)) == UCS_OK; made = NULL)
        progress();
    CHECK(status == UCS_ERR_NO_MEMORY && !made);
}

static void running_out_of_memory_is_an_error(void)
{
    struct peer peer;
    start(&peer, exhaust_memory);
    bury(&peer, 0);
    /* No transport has a part in this, and only shm refuses thousands of calls at once. */
    if (!strcmp(getenv("UCX_TLS"), "shm")) {
        start(&peer, exhaust_memory_by_connecting);
        bury(&peer, 0);
    }
}

static void running_out_of_descriptors_is_an_error(void)
{
    struct rlimit limit;
    ucp_worker_h worker;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) != UCS_OK);
    setrlimit(RLIMIT_NOFILE, &limit);
    round_trip();
}

int main(void)
{
    /* The children keep the default. */
    setenv("FERRULE_CLOSE_TIMEOUT", "1s", 1);
    set_up(UCS_THREAD_MODE_SINGLE);
    unsetenv("FERRULE_CLOSE_TIMEOUT");
    unused_endpoints_are_small_and_leave_nothing();
    for (unsigned round = 0; round < scaled(10, 2); round++)
        a_kill_ends_every_request(round * 200);
    a_death_wakes_a_sleeper_and_a_restart_is_a_new_peer();
    a_death_ends_streams_and_active_messages_and_close_needs_no_progress();
    close_on_a_stopped_peer(0, UCS_ERR_ENDPOINT_TIMEOUT);
    close_on_a_stopped_peer(UCP_EP_CLOSE_FLAG_FORCE, UCS_ERR_CANCELED);
    completed_sends_outlive_their_process_and_show_in_the_dump();
    a_pause_under_a_flood_stays_small();
    two_sides_that_send_before_they_receive_finish();
    running_out_of_memory_is_an_error();
    running_out_of_descriptors_is_an_error();
    return tear_down();
}
