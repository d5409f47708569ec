/* Calls that one thread makes while another is in a callback of the same worker. */
#include "fixture.h"
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

/* A callback runs on another thread, and stays until it has seen the main one begin or end a call. */
static _Atomic enum { WAITING, ENTERED, RACING, CALLED, LEFT } stage;
static pthread_t other;

static void *progress_until_left(void *unused)
{
    PROGRESS_UNTIL(stage == LEFT);
    return unused;
}

static void enter_and_await(unsigned wanted)
{
    stage = ENTERED;
    while (stage != wanted)
        sched_yield();
}

static void begin_to_race(void)
{
    stage = WAITING;
    CHECK(pthread_create(&other, NULL, progress_until_left, NULL) == 0);
    while (stage != ENTERED)
        sched_yield();
    stage = RACING;
}

static void linger(void)
{
    enter_and_await(RACING);
    /* Time for a call that does not wait to return. */
    usleep(20000);
    stage = LEFT;
}

/* What the callback used can be freed now. */
#define OUTLASTS_THE_CALLBACK(call) \
    do {                            \
        begin_to_race();            \
        call;                       \
        CHECK(stage == LEFT);       \
        pthread_join(other, NULL);  \
    } while (0)

static void linger_on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)request, (void)status, (void)info, (void)unused;
    linger();
}

static void *receive_lingering(void)
{
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, CALLING(recv, linger_on_tag, NULL, 0));
    await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, 9, &plain));
    return receive;
}

static void freeing_a_request(void)
{
    void *receive = receive_lingering();
    OUTLASTS_THE_CALLBACK(ucp_request_free(receive));
}

static void follow(void *request, ucs_status_t status, void *outcome)
{
    CHECK(stage == LEFT);
    record(request, status, outcome);
}

static void follow_on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *outcome)
{
    (void)info;
    follow(request, status, outcome);
}

static void callbacks_within_calls_do_not_overlap_it(void)
{
    struct outcome cancelled = {0}, sent = {0};
    void *unmatched = ucp_tag_recv_nbx(receiver, NULL, 0, 8, EXACT, CALLING(recv, follow_on_tag, &cancelled, 0));
    void *receive = receive_lingering();
    OUTLASTS_THE_CALLBACK(ucp_request_cancel(receiver, unmatched));
    CHECK(cancelled.calls == 1 && await(unmatched) == UCS_ERR_CANCELED && await(receive) == UCS_OK);

    ucp_ep_h own = connect_workers(receiver, receiver);
    OK(await(ucp_tag_send_nbx(own, NULL, 0, 7, &plain)));
    receive = receive_lingering();
    void *send;
    OUTLASTS_THE_CALLBACK(send = ucp_tag_send_nbx(own, NULL, 0, 7, CALLING(send, follow, &sent, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)));
    CHECK(sent.calls == 1 && await(send) == UCS_OK && await(receive) == UCS_OK);
    OK(await(ucp_ep_close_nbx(own, &plain)));
}

static void cancel_late(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unmatched)
{
    linger_on_tag(request, status, info, NULL);
    ucp_request_cancel(receiver, unmatched);
    CHECK(ucp_request_is_completed(unmatched));
}

static void await_call(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)request, (void)status, (void)info, (void)unused;
    enter_and_await(CALLED);
    stage = LEFT;
}

static void cancelling_a_send_does_not_wait(void)
{
    struct outcome sent = {0};
    ucp_ep_h own = connect_workers(receiver, receiver);
    void *send = ucp_tag_send_sync_nbx(own, NULL, 0, 6, CALLING(send, record, &sent, 0));
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, CALLING(recv, await_call, NULL, 0));
    await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, 9, &plain));
    begin_to_race();
    ucp_request_cancel(receiver, send);
    stage = CALLED;
    pthread_join(other, NULL);
    OK(await(ucp_tag_recv_nbx(receiver, NULL, 0, 6, EXACT, &plain)));
    CHECK(await(send) == UCS_OK && await(receive) == UCS_OK && await(ucp_ep_close_nbx(own, &plain)) == UCS_OK);
}

static void a_cancel_that_waits_leaves_its_receive_to_the_callback(void)
{
    struct outcome cancelled = {0};
    void *unmatched = ucp_tag_recv_nbx(receiver, NULL, 0, 8, EXACT, CALLING(recv, record_tag, &cancelled, 0));
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, CALLING(recv, cancel_late, unmatched, 0));
    await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, 9, &plain));
    OUTLASTS_THE_CALLBACK(ucp_request_cancel(receiver, unmatched));
    CHECK(cancelled.calls == 1 && await(unmatched) == UCS_ERR_CANCELED && await(receive) == UCS_OK);
}

static void *poll_stream_until_left(void *polled)
{
    for (size_t length; stage != LEFT; sched_yield())
        CHECK(!ucp_stream_recv_data_nb(polled, &length));
    return NULL;
}

static void reading_a_stream_waits_and_makes_nobody_wait(void)
{
    size_t length;
    ucp_ep_h own = connect_workers(receiver, receiver);
    void *receive = receive_lingering();
    OUTLASTS_THE_CALLBACK(CHECK(!ucp_stream_recv_data_nb(own, &length)));
    CHECK(await(receive) == UCS_OK && await(ucp_ep_flush_nbx(own, &plain)) == UCS_OK);

    stage = WAITING;
    CHECK(pthread_create(&other, NULL, poll_stream_until_left, own) == 0);
    /* A flush would give a request, if the poller passed for a callback. */
    for (int flushes = 0; flushes < 20000; flushes++)
        CHECK(!ucp_ep_flush_nbx(own, &plain));
    stage = LEFT;
    pthread_join(other, NULL);
    OK(await(ucp_ep_close_nbx(own, &plain)));
}

static ucs_status_t linger_on_message(void *unused, void *data, size_t length, ucp_ep_h back, unsigned flags)
{
    (void)unused, (void)data, (void)length, (void)back, (void)flags;
    linger();
    return UCS_OK;
}

static void removing_a_handler(void)
{
    OK(ucp_worker_set_am_handler(receiver, 0, linger_on_message, NULL, 0));
    await_alone(sender, ucp_am_send_nbx(ep, 0, NULL, 0, NULL, 0, &plain));
    OUTLASTS_THE_CALLBACK(ucp_worker_set_am_handler(receiver, 0, NULL, NULL, 0));
}

static void linger_on_failure(void *unused, ucp_ep_h failed, ucs_status_t status)
{
    (void)unused, (void)failed, (void)status;
    linger();
}

static ucp_ep_h fail_lingering(void)
{
    ucp_worker_h gone = make_worker(context, UCS_THREAD_MODE_SINGLE);
    ucp_ep_h doomed = connect_workers(receiver, gone);
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler = {linger_on_failure}};
    ucp_worker_destroy(gone);
    CHECK(!ucp_ep_modify_nb(doomed, &params));
    return doomed;
}

static void closing_an_endpoint_or_removing_its_handler(void)
{
    void *closing;
    ucp_ep_h doomed = fail_lingering();
    OUTLASTS_THE_CALLBACK(closing = ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
    CHECK(!closing);

    const ucp_ep_params_t no_handler = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER};
    doomed = fail_lingering();
    OUTLASTS_THE_CALLBACK(ucp_ep_modify_nb(doomed, &no_handler));
    ucp_ep_destroy(doomed);
}

static void linger_on_caller(ucp_ep_h accepted, void *kept)
{
    *(ucp_ep_h *)kept = accepted;
    linger();
}

static void destroying_a_listener(void)
{
    ucp_listener_h listener;
    ucp_ep_h client, server;
    const struct sockaddr_in anywhere = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
        .sockaddr = {(const struct sockaddr *)&anywhere, sizeof anywhere},
        .accept_handler = {linger_on_caller, &server}};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_create(receiver, &params, &listener));
    OK(ucp_listener_query(listener, &bound));
    const ucp_ep_params_t call = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                  .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                  .sockaddr = {(struct sockaddr *)&bound.sockaddr, sizeof anywhere}};
    OK(ucp_ep_create(sender, &call, &client));
    OUTLASTS_THE_CALLBACK(ucp_listener_destroy(listener));
    await(ucp_ep_close_nbx(client, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
    await(ucp_ep_close_nbx(server, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
}

static ucs_status_t reply_late(void *unused, void *data, size_t length, ucp_ep_h back, unsigned flags)
{
    (void)unused, (void)data, (void)length, (void)flags;
    enter_and_await(CALLED);
    CHECK(UCS_PTR_IS_ERR(ucp_tag_send_nbx(back, NULL, 0, 9, &plain)));
    stage = LEFT;
    return UCS_OK;
}

static void a_handler_may_hold_an_endpoint_that_is_closed(void)
{
    ucp_ep_h back = connect_workers(receiver, sender);
    OK(ucp_worker_set_am_handler(receiver, 0, reply_late, NULL, 0));
    void *send = ucp_am_send_nbx(ep, 0, NULL, 0, NULL, 0, FLAGGED(UCP_AM_SEND_FLAG_REPLY));
    begin_to_race();
    void *closing = ucp_ep_close_nbx(back, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE));
    stage = CALLED;
    pthread_join(other, NULL);
    OK(await(send));
    await(closing);
}

int main(void)
{
    set_up(UCS_THREAD_MODE_MULTI);
    round_trip();
    freeing_a_request();
    callbacks_within_calls_do_not_overlap_it();
    a_cancel_that_waits_leaves_its_receive_to_the_callback();
    cancelling_a_send_does_not_wait();
    reading_a_stream_waits_and_makes_nobody_wait();
    removing_a_handler();
    closing_an_endpoint_or_removing_its_handler();
    destroying_a_listener();
    a_handler_may_hold_an_endpoint_that_is_closed();
    return tear_down();
}
