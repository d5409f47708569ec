/* Sleeping workers, and threads that share one. */
#include "fixture.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 200 };

static void sleep_on_descriptor(ucp_worker_h worker)
{
    struct pollfd watch = {.events = POLLIN};
    OK(ucp_worker_get_efd(worker, &watch.fd));
    ucs_status_t status = ucp_worker_arm(worker);
    CHECK(status == UCS_ERR_BUSY || (status == UCS_OK && poll(&watch, 1, -1) == 1));
}

static void sleep_until_done(ucp_worker_h worker, void *request, int by_descriptor)
{
    while (UCS_PTR_IS_PTR(request) && !ucp_request_is_completed(request)) {
        if (ucp_worker_progress(worker))
            continue;
        if (by_descriptor)
            sleep_on_descriptor(worker);
        else
            OK(ucp_worker_wait(worker));
    }
    CHECK(!request || (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_OK));
    if (request)
        ucp_request_free(request);
}

static size_t size_for(int round)
{
    return sizes[round % 20 < (int)COUNT(sizes) ? round % 20 : 2] % 300007;
}

static void *sleepy_receiver(void *unused)
{
    for (int round = 0; round < ROUNDS; round++) {
        const size_t size = size_for(round);
        char *in = zeroed(size);
        sleep_until_done(receiver, ucp_tag_recv_nbx(receiver, in, size, 1, EXACT, &plain), round % 2);
        CHECK(matches(in, size, round));
        free(in);
    }
    return unused;
}

static void sleepers_are_woken(void)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, sleepy_receiver, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        char *out = patterned(size_for(round), round);
        sleep_until_done(sender, ucp_tag_send_sync_nbx(ep, out, size_for(round), 1, &plain), round % 3);
        free(out);
    }
    pthread_join(thread, NULL);
}

static _Atomic int signalled;

static void *signal_receiver(void *unused)
{
    signalled = 1;
    OK(ucp_worker_signal(receiver));
    return unused;
}

static void a_signal_is_never_lost(void)
{
    OK(ucp_worker_signal(receiver));
    OK(ucp_worker_wait(receiver));
    OK(ucp_worker_signal(receiver));
    CHECK(ucp_worker_arm(receiver) == UCS_ERR_BUSY);
    do
        progress();
    while (ucp_worker_arm(receiver) != UCS_OK);

    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, signal_receiver, NULL) == 0);
    while (!signalled)
        OK(ucp_worker_wait(receiver));
    pthread_join(thread, NULL);
    ucp_worker_wait_mem(receiver, (void *)&signalled);
}

static void events_reach_the_callers_epoll_set(void)
{
    ucp_worker_h worker;
    struct epoll_event event;
    const ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
        .event_fd = epoll_create1(0),
        .user_data = &event};
    OK(ucp_worker_create(context, &params, &worker));
    while (ucp_worker_arm(worker) != UCS_OK)
        ucp_worker_progress(worker);
    OK(ucp_worker_signal(worker));
    CHECK(epoll_wait(params.event_fd, &event, 1, -1) == 1 && event.data.ptr == &event);
    ucp_worker_destroy(worker);
    close(params.event_fd);
}

static void *share_workers(void *tag)
{
    for (int round = 0; round < ROUNDS; round++) {
        const size_t size = size_for(round), seed = round + (uintptr_t)tag;
        char *out = patterned(size, seed), *in = zeroed(size);
        void *send = ucp_tag_send_nbx(ep, out, size, (uintptr_t)tag, &plain);
        OK(await(ucp_tag_recv_nbx(receiver, in, size, (uintptr_t)tag, EXACT, &plain)));
        CHECK(await(send) == UCS_OK && matches(in, size, seed));
        free(out);
        free(in);
    }
    return NULL;
}

/* The worker's second thread comes amid a run of callbacks, and takes over once it is over. */
enum { RUN = 32 };
static pthread_t newcomer;
static _Atomic int delivered, polls_of_newcomer;

static void *progress_until_all_are_delivered(void *unused)
{
    for (; delivered < 2 * RUN; polls_of_newcomer++)
        ucp_worker_progress(receiver);
    return unused;
}

static void send_run(ucp_tag_t first)
{
    for (ucp_tag_t tag = first; tag < first + RUN; tag++) {
        void *send = ucp_tag_send_nbx(ep, NULL, 0, tag, &plain);
        while (UCS_PTR_IS_PTR(send) && !ucp_request_is_completed(send))
            ucp_worker_progress(sender);
        OK(await(send));
    }
}

static void deliver_in_turn(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)unused;
    if (info->sender_tag == RUN / 2) {
        CHECK(pthread_create(&newcomer, NULL, progress_until_all_are_delivered, NULL) == 0);
        send_run(RUN);
        while (polls_of_newcomer < 100)
            sched_yield();
    }
    CHECK(status == UCS_OK && info->sender_tag == (ucp_tag_t)delivered);
    ucp_request_free(request);
    delivered++;
}

static void connect_fully(void)
{
    void *send = ucp_tag_send_sync_nbx(ep, NULL, 0, 99, &plain);
    OK(await(ucp_tag_recv_nbx(receiver, NULL, 0, 99, EXACT, &plain)));
    OK(await(send));
}

/* Open MPI fills in such a request after the call, by when another thread may have completed it. */
static void a_burst_of_deprecated_sends_gets_no_request(void)
{
    enum { BURST = 50 };
    connect_fully();
    for (int i = 0; i < BURST; i++)
        CHECK(!ucp_tag_send_nb(ep, &i, sizeof i, BYTES, 98, record_in_request));
    for (int i = 0, got; i < BURST; i++) {
        await_alone(receiver, ucp_tag_recv_nbx(receiver, &got, sizeof got, 98, EXACT, &plain));
        CHECK(got == i);
    }
}

static void a_second_thread_does_not_overtake_the_first(void)
{
    connect_fully();
    for (ucp_tag_t tag = 0; tag < 2 * RUN; tag++)
        ucp_tag_recv_nbx(receiver, NULL, 0, tag, EXACT, CALLING(recv, deliver_in_turn, NULL, 0));
    send_run(0);
    while (delivered < RUN)
        ucp_worker_progress(receiver);
    pthread_join(newcomer, NULL);
}

static _Atomic enum { WAITING, ENTERED, CALLED } stage;

/* It has armed the worker, and seen that a callback has yet to end. */
static void *sleep_through_callback(void *unused)
{
    struct pollfd watch = {.events = POLLIN};
    OK(ucp_worker_get_efd(receiver, &watch.fd));
    while (ucp_worker_arm(receiver) != UCS_OK)
        ucp_worker_progress(receiver);
    stage = CALLED;
    CHECK(poll(&watch, 1, 20000) == 1);
    return unused;
}

static void start_sleeper(void *request, ucs_status_t status, void *unused)
{
    (void)request, (void)status, (void)unused;
    stage = ENTERED;
    CHECK(pthread_create(&newcomer, NULL, sleep_through_callback, NULL) == 0);
    while (stage != CALLED)
        sched_yield();
}

static void a_thread_that_arms_amid_a_callback_is_woken(void)
{
    ucp_ep_h own = connect_workers(receiver, receiver);
    stage = WAITING;
    /* The callback must be the last event, since arming fails while one waits. */
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, &plain);
    void *send = ucp_tag_send_sync_nbx(own, NULL, 0, 9, CALLING(send, start_sleeper, NULL, 0));
    while (stage != CALLED)
        ucp_worker_progress(receiver);
    pthread_join(newcomer, NULL);
    OK(await(send));
    OK(await(receive));
    OK(await(ucp_ep_close_nbx(own, &plain)));
}

/* One thread plays both parts. */
static void a_failed_arming_does_not_undo_anothers(void)
{
    struct pollfd watch = {.events = POLLIN};
    OK(ucp_worker_get_efd(receiver, &watch.fd));
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, &plain);
    while (ucp_worker_arm(receiver) != UCS_OK)
        ucp_worker_progress(receiver);
    void *send = ucp_tag_send_nbx(ep, NULL, 0, 9, &plain);
    while (ucp_worker_arm(receiver) == UCS_OK)
        ucp_worker_progress(sender);
    OK(await(receive));
    CHECK(poll(&watch, 1, 20000) == 1);
    OK(await(send));
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SERIALIZED);
    sleepers_are_woken();
    a_signal_is_never_lost();
    events_reach_the_callers_epoll_set();
    tear_down();

    set_up(UCS_THREAD_MODE_MULTI);
    a_second_thread_does_not_overtake_the_first();
    a_failed_arming_does_not_undo_anothers();
    a_burst_of_deprecated_sends_gets_no_request();
    tear_down();

    pthread_t threads[THREADS];
    char tags[THREADS] = "";
    set_up(UCS_THREAD_MODE_MULTI);
    /* As the worker's second thread, and as its third. */
    a_thread_that_arms_amid_a_callback_is_woken();
    a_thread_that_arms_amid_a_callback_is_woken();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    CHECK(ucp_worker_query(sender, &attr) == UCS_OK && attr.thread_mode == UCS_THREAD_MODE_MULTI);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, share_workers, &tags[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return tear_down();
}
