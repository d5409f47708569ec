/* What clients take for granted because UCX acts only in progress, where here a thread acts too. */
#include "fixture.h"
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>

/* Returns a receive that the async thread has matched, and whose end waits for progress. */
static void *receive_while_away(void)
{
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 1, EXACT, &plain);
    await_alone(sender, ucp_tag_send_sync_nbx(ep, NULL, 0, 1, &plain));
    return receive;
}

enum { RING = 4, RUN = 50, IN_RUN = 900 };
static int slots[RING], next_in_run, is_posting;
static unsigned repost_attributes;

static void take_and_repost(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *slot)
{
    (void)info;
    CHECK(status == UCS_OK && !is_posting && *(int *)slot == next_in_run++);
    ucp_request_free(request);
    if (next_in_run + RING <= RUN) {
        is_posting = 1;
        CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(receiver, slot, sizeof(int), IN_RUN, EXACT,
                                              CALLING(recv, take_and_repost, slot, repost_attributes))));
        is_posting = 0;
    }
}

/* As in Charm++. UCX calls back for each message before it looks at the next, so none is unexpected. */
static void a_ring_of_receives_keeps_the_order_of_arrival(unsigned attributes)
{
    next_in_run = 0;
    repost_attributes = attributes;
    round_trip();
    for (int i = 0; i < RING; i++)
        ucp_tag_recv_nbx(receiver, &slots[i], sizeof(int), IN_RUN, EXACT, CALLING(recv, take_and_repost, &slots[i], 0));
    for (int i = 0; i < RUN; i++)
        await_alone(sender, ucp_tag_send_nbx(ep, &i, sizeof i, IN_RUN, &plain));
    PROGRESS_UNTIL(next_in_run == RUN);
}

enum { HEAD = 901, BODY = 902 };
static int depth, bodies;

static void await_body(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *calls_back)
{
    (void)info;
    struct outcome seen = {0};
    CHECK(status == UCS_OK && ++depth <= (calls_back ? 2 : 1));
    const ucp_request_param_t *param = calls_back ? CALLING(recv, record_tag, &seen, 0) : &plain;
    await_alone(receiver, ucp_tag_recv_nbx(receiver, NULL, 0, BODY, EXACT, param));
    CHECK(seen.calls <= 1 && seen.status == UCS_OK);
    ucp_request_free(request);
    depth--;
    bodies++;
}

static void callbacks_that_wait_for_a_receive_do_not_pile_up(int calls_back)
{
    bodies = 0;
    for (int i = 0; i < RUN; i++) {
        ucp_tag_recv_nbx(receiver, NULL, 0, HEAD, EXACT, CALLING(recv, await_body, calls_back ? &depth : NULL, 0));
        await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, BODY, &plain));
    }
    for (int i = 0; i < RUN; i++)
        await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, HEAD, &plain));
    OK(await(receive_while_away()));
    PROGRESS_UNTIL(bodies == RUN);
}

/* Open MPI unlocks a window by an atomic through a mapping, and takes all before it for complete. */
static void an_atomic_that_fetches_ends_after_what_had_ended_before(void)
{
    const struct region word = expose(NULL, 8, UCP_MEM_MAP_ALLOCATE, 0);
    ucp_worker_h targets[] = {sender, receiver};
    for (uint64_t count = 0; count < 2 * COUNT(targets); count += 2) {
        ucp_ep_h there = connect_workers(receiver, targets[count / 2]);
        uint64_t old;
        OK(ucp_atomic_fadd64(there, 1, word.at, word.key, &old));
        void *receive = receive_while_away();
        void *unlock = ucp_atomic_fetch_nb(there, UCP_ATOMIC_FETCH_OP_FADD, 1, &old, sizeof old,
                                           word.at, word.key, record_in_request);
        OK(await_old(unlock).status);
        CHECK(old == count + 1 && ucp_request_check_status(receive) == UCS_OK);
        ucp_request_free(receive);
    }
    withdraw(word);
}

static void the_descriptor_stays_armed_through_progress(void)
{
    struct pollfd watch = {.events = POLLIN};
    OK(ucp_worker_get_efd(receiver, &watch.fd));
    PROGRESS_UNTIL(ucp_worker_arm(receiver) == UCS_OK);
    round_trip();
    void *receive = receive_while_away();
    CHECK(poll(&watch, 1, 30000) == 1);
    OK(await(receive));
}

/* Mercury could not reconnect otherwise. */
static void a_failed_endpoint_closes_at_once_whatever_else_waits(void)
{
    struct sockaddr_in nobody = {.sin_family = AF_INET, .sin_port = htons(9), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct outcome failure = {0};
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(struct sockaddr *)&nobody, sizeof nobody},
        .err_handler = {record_failure, &failure}};
    ucp_ep_h refused;
    OK(ucp_ep_create(receiver, &params, &refused));
    PROGRESS_UNTIL(failure.calls);
    void *receive = receive_while_away();
    CHECK(!ucp_ep_close_nbx(refused, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
    OK(await(receive));
}

/* Mercury frees what it would need for a request. But a client may free what its callbacks use. */
static void a_forced_close_waits_only_for_its_own_endpoints_callbacks(void)
{
    for (int has_own = 0; has_own < 2; has_own++) {
        struct outcome sent = {0};
        ucp_ep_h doomed = connect_workers(receiver, sender);
        void *send = ucp_tag_send_sync_nbx(doomed, NULL, 0, 2, CALLING(send, record, &sent, 0));
        await_alone(sender, ucp_tag_recv_nbx(sender, NULL, 0, 2, EXACT, &plain));
        PROGRESS_UNTIL(has_own || sent.calls);
        void *receive = receive_while_away();
        void *close = ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE));
        CHECK(has_own == (close != NULL) && await(close) == UCS_OK && sent.calls == 1);
        OK(await(receive));
        await(send);
        /* The two may have shared a connection. */
        await(ucp_ep_close_nbx(ep, &plain));
        ep = connect_workers(sender, receiver);
    }
}

/* libfabric discards a message so, and looks for the callback's traces right after the call. */
static void a_probed_message_that_gets_no_room_ends_within_the_call(size_t size)
{
    char *out = zeroed(size);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    void *send = ucp_tag_send_nbx(ep, out, size, 3, &plain);
    PROGRESS_UNTIL((message = ucp_tag_probe_nb(receiver, 3, EXACT, 1, &info)));
    void *receive = receive_while_away();
    CHECK(ucp_tag_msg_recv_nbx(receiver, NULL, 0, message, &plain) == UCS_STATUS_PTR(UCS_ERR_MESSAGE_TRUNCATED));
    CHECK(await(send) == UCS_OK && await(receive) == UCS_OK);
    free(out);
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_length, (void)length, (void)param;
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

static void keep_in(void **kept)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .cb = keep, .arg = kept};
    OK(ucp_worker_set_am_recv_handler(receiver, &handler));
}

/* UCXX would report it twice. */
static void a_rendezvous_whose_sender_has_gone_calls_back_after_its_call(void)
{
    static void *kept;
    static char data[1000];
    keep_in(&kept);
    ucp_ep_h doomed = connect_workers(sender, receiver);
    void *send = ucp_am_send_nbx(doomed, 0, NULL, 0, data, sizeof data, FLAGGED(UCP_AM_SEND_FLAG_RNDV));
    PROGRESS_UNTIL(kept);
    OK(await(ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
    CHECK(await(send) == UCS_ERR_CANCELED);
    for (int i = 0; i < 100; i++)
        OK(await(receive_while_away()));
    struct outcome seen = {0};
    void *receive = ucp_am_recv_data_nbx(receiver, kept, data, sizeof data,
                                         CALLING(recv_am, record_length, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    CHECK(seen.calls == 0 && await(receive) < 0 && seen.calls == 1);
}

static void a_forced_close_ends_after_a_rendezvous_that_was_received_from_its_peer(void)
{
    static void *kept;
    static char data[1000];
    struct outcome seen = {0};
    keep_in(&kept);
    ucp_ep_h doomed = connect_workers(receiver, sender);
    void *send = ucp_am_send_nbx(ep, 0, NULL, 0, data, sizeof data, FLAGGED(UCP_AM_SEND_FLAG_RNDV));
    PROGRESS_UNTIL(kept);
    void *receive = ucp_am_recv_data_nbx(receiver, kept, data, sizeof data,
                                         CALLING(recv_am, record_length, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    await_alone(sender, send);
    OK(await(ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
    CHECK(seen.calls == 1);
    await(receive);
}

static _Atomic int is_flushed;

static int is_main_thread_asleep(void)
{
    char state = 0;
    FILE *stat = fopen("/proc/self/stat", "r");
    CHECK(stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && !fclose(stat));
    return state == 'S';
}

static void *send_late_and_serve(void *back)
{
    while (!is_main_thread_asleep())
        sched_yield();
    void *send = ucp_tag_send_nbx(back, NULL, 0, 5, &plain);
    while (!is_flushed)
        ucp_worker_progress(receiver);
    return send;
}

/* The async thread leaves that message for progress, and the flush's answer behind it. */
static void a_sleeper_wakes_for_what_follows_a_message_from_any_source(void)
{
    const ucp_tag_t mpichs_mask = 0xffff0000ffffffff;
    setenv("FERRULE_ASYNC_PROGRESS", "n", 1);
    set_up(UCS_THREAD_MODE_SERIALIZED);
    unsetenv("FERRULE_ASYNC_PROGRESS");
    ucp_worker_h shared = make_worker(context, UCS_THREAD_MODE_MULTI);
    ucp_ep_h there = connect_workers(shared, receiver), back = connect_workers(receiver, shared);
    uint64_t word = 0;
    const struct region region = expose(&word, sizeof word, 0, 0);
    void *connecting = ucp_tag_send_sync_nbx(there, NULL, 0, 4, &plain);
    void *first = ucp_tag_recv_nbx(receiver, NULL, 0, 4, EXACT, &plain);
    while (ucp_request_check_status(connecting) == UCS_INPROGRESS)
        ucp_worker_progress(shared), progress();
    CHECK(await(connecting) == UCS_OK && await(first) == UCS_OK);

    void *receive = ucp_tag_recv_nbx(shared, NULL, 0, 5, mpichs_mask, &plain);
    pthread_t peer;
    CHECK(pthread_create(&peer, NULL, send_late_and_serve, back) == 0);
    OK(ucp_atomic_post(there, UCP_ATOMIC_POST_OP_ADD, 1, sizeof word, region.at, region.key));
    OK(ucp_ep_flush(there));
    is_flushed = 1;
    void *send;
    pthread_join(peer, &send);
    CHECK(word == 1 && await(send) == UCS_OK && await(receive) == UCS_OK);
    withdraw(region);
    ucp_worker_destroy(shared);
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    a_ring_of_receives_keeps_the_order_of_arrival(0);
    a_ring_of_receives_keeps_the_order_of_arrival(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    callbacks_that_wait_for_a_receive_do_not_pile_up(0);
    callbacks_that_wait_for_a_receive_do_not_pile_up(1);
    an_atomic_that_fetches_ends_after_what_had_ended_before();
    the_descriptor_stays_armed_through_progress();
    a_failed_endpoint_closes_at_once_whatever_else_waits();
    a_probed_message_that_gets_no_room_ends_within_the_call(100);
    a_probed_message_that_gets_no_room_ends_within_the_call(1 << 20);
    a_rendezvous_whose_sender_has_gone_calls_back_after_its_call();
    a_forced_close_waits_only_for_its_own_endpoints_callbacks();
    tear_down();
    set_up(UCS_THREAD_MODE_SINGLE);
    a_forced_close_ends_after_a_rendezvous_that_was_received_from_its_peer();
    await(ucp_ep_close_nbx(ep, &plain));
    ep = connect_workers(sender, receiver);
    tear_down();
    a_sleeper_wakes_for_what_follows_a_message_from_any_source();
    return tear_down();
}
