/* When callbacks run, what they may do, and how long a request lives. */
#include "fixture.h"

enum { LARGE = 4 << 20 };
static char large[LARGE];
static uint64_t word;

static void send_word(ucp_tag_t tag)
{
    static const uint64_t value = 7;
    OK(await(ucp_tag_send_nbx(ep, &value, 8, tag, &plain)));
}

static void a_send_never_calls_back_inside_its_call(void)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct outcome seen = {0};
        void *send = ucp_tag_send_nbx(ep, large, sizes[i], 1, CALLING(send, record, &seen, 0));
        CHECK(!seen.calls);
        OK(await(ucp_tag_recv_nbx(receiver, large + LARGE / 2, sizes[i], 1, EXACT, &plain)));
        OK(await(send));
        CHECK(seen.calls == (send != NULL));
    }
}

static void immediate_completion_can_be_refused_or_demanded(void)
{
    struct outcome seen = {0};
    const ucp_request_param_t *later = CALLING(send, record, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    void *request = ucp_tag_send_nbx(ep, &word, 8, 2, later);
    CHECK(UCS_PTR_IS_PTR(request) && await(request) == UCS_OK && seen.calls == 1);

    await_arrival(2);
    later = CALLING(recv, record_tag, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    request = ucp_tag_recv_nbx(receiver, &word, 8, 2, EXACT, later);
    CHECK(UCS_PTR_IS_PTR(request) && seen.calls == 2 && await(request) == UCS_OK);

    const ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucp_tag_recv_info_t info;
    CHECK(await(ucp_tag_send_nbx(ep, large, LARGE, 2, &now)) == UCS_ERR_NO_RESOURCE);
    round_trip();
    CHECK(!ucp_tag_probe_nb(receiver, 2, EXACT, 0, &info));

    /* A receive that is refused posts nothing, and loses nothing. */
    CHECK(await(ucp_tag_recv_nbx(receiver, &word, 8, 2, EXACT, &now)) == UCS_ERR_NO_RESOURCE);
    void *send = ucp_tag_send_sync_nbx(ep, large, 8, 2, &now);
    await_arrival(2);
    CHECK(!ucp_tag_recv_nbx(receiver, &word, 8, 2, EXACT, &now) && await(send) == UCS_OK);
    char *in = large + LARGE / 2;
    send = ucp_tag_send_nbx(ep, large, LARGE / 2, 2, &plain);
    await_arrival(2);
    CHECK(await(ucp_tag_recv_nbx(receiver, in, LARGE / 2, 2, EXACT, &now)) == UCS_ERR_NO_RESOURCE);
    ucp_tag_message_h held = ucp_tag_probe_nb(receiver, 2, EXACT, 1, &info);
    CHECK(await(ucp_tag_msg_recv_nbx(receiver, in, LARGE / 2, held, &now)) == UCS_ERR_NO_RESOURCE);
    OK(await(ucp_tag_msg_recv_nbx(receiver, in, LARGE / 2, held, &plain)));
    OK(await(send));
}

/* MPICH 5 would hang. */
static void mpichs_any_source_never_calls_back_inside_its_call(void)
{
    struct outcome seen = {0};
    send_word(2);
    await_arrival(2);
    void *request = ucp_tag_recv_nbx(receiver, &word, 8, 2, 0xffff0000ffffffff,
                                     CALLING(recv, record_tag, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    CHECK(!seen.calls && ucp_worker_arm(receiver) == UCS_ERR_BUSY);
    ucp_request_cancel(receiver, request);
    CHECK(await(request) == UCS_OK && seen.calls == 1 && seen.info.sender_tag == 2);
}

static void free_drops_the_callback_and_release_keeps_it(void)
{
    struct outcome freed = {0}, released = {0};
    word = 0;
    ucp_request_free(
        ucp_tag_recv_nbx(receiver, &word, 8, 3, EXACT, CALLING(recv, record_tag, &freed, 0)));
    ucp_request_release(
        ucp_tag_recv_nbx(receiver, large, 8, 3, EXACT, CALLING(recv, record_tag, &released, 0)));
    send_word(3);
    send_word(3);
    round_trip();
    CHECK(word == 7 && freed.calls == 0 && released.calls == 1);
}

/* MPICH 5 does this to the send of a connect or an accept. */
static void a_pending_request_may_be_released_twice(void)
{
    struct outcome seen = {0};
    void *send = ucp_tag_send_sync_nbx(ep, &word, 8, 9, CALLING(send, record, &seen, 0));
    ucp_request_release(send);
    ucp_request_release(send);
    OK(await(ucp_tag_recv_nbx(receiver, large, 8, 9, EXACT, &plain)));
    PROGRESS_UNTIL(seen.calls);
    ucp_request_release(send);
    void *first = ucp_request_alloc(sender), *second = ucp_request_alloc(sender);
    CHECK(first != second && seen.calls == 1);
    ucp_request_free(first);
    ucp_request_free(second);
}

static void repost(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *left)
{
    static const uint64_t value = 7;
    CHECK(status == UCS_OK && info->length == 8 && ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
    if (--*(int *)left == 0)
        return;
    CHECK(UCS_PTR_IS_PTR(
        ucp_tag_recv_nbx(receiver, &word, 8, 4, EXACT, CALLING(recv, repost, left, 0))));
    void *send = ucp_tag_send_nbx(ep, &value, 8, 4, &plain);
    if (UCS_PTR_IS_PTR(send))
        ucp_request_free(send);
}

static void a_callback_may_free_its_request_and_post_more(void)
{
    int left = 2000;
    const int made = requests_made;
    ucp_tag_recv_nbx(receiver, &word, 8, 4, EXACT, CALLING(recv, repost, &left, 0));
    send_word(4);
    PROGRESS_UNTIL(left == 0);
    CHECK(requests_made - made < 1000);
}

enum { WINDOW = 100 };
static struct {
    enum { WATCH, PROGRESS, CANCEL_NEXT, FREE_NEXT } deed;
    uint64_t words[WINDOW], expected;
    void *requests[WINDOW];
} window;

static void act_on_window(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                          void *slot)
{
    const uint64_t index = (uint64_t *)slot - window.words;
    CHECK(status == UCS_OK && info->sender_tag == 10 && info->length == 8);
    CHECK(index == window.expected++ && window.words[index] == index);
    ucp_request_free(request);
    if (window.deed == PROGRESS)
        ucp_worker_progress(receiver);
    /* One that has its bytes is past cancelling. */
    if (window.deed == CANCEL_NEXT && index + 1 < WINDOW && window.words[index + 1] == index + 1)
        ucp_request_cancel(receiver, window.requests[index + 1]);
    if (window.deed == FREE_NEXT && index % 8 == 2)
        ucp_request_free(window.requests[window.expected++]);
}

static void callbacks_of_a_window_keep_their_order_whatever_they_do(void)
{
    round_trip();
    for (window.deed = WATCH; window.deed <= FREE_NEXT; window.deed++) {
        memset(window.words, 0xff, sizeof window.words);
        window.expected = 0;
        for (size_t i = 0; i < WINDOW; i++)
            window.requests[i] = ucp_tag_recv_nbx(receiver, &window.words[i], 8, 10, EXACT,
                                                  CALLING(recv, act_on_window, &window.words[i], 0));
        for (uint64_t i = 0; i < WINDOW; i++)
            OK(await(ucp_tag_send_nbx(ep, &i, 8, 10, &plain)));
        PROGRESS_UNTIL(window.expected == WINDOW);
        round_trip();
    }
}

static void cancellation(void)
{
    struct outcome seen = {0};
    void *receive =
        ucp_tag_recv_nbx(receiver, &word, 8, 5, EXACT, CALLING(recv, record_tag, &seen, 0));
    ucp_request_cancel(receiver, receive);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(receiver, receive);
    CHECK(seen.calls == 1 && await(receive) == UCS_ERR_CANCELED);

    void *send = ucp_tag_send_sync_nbx(ep, &word, 8, 5, &plain);
    ucp_request_cancel(sender, send);
    OK(await(ucp_tag_recv_nbx(receiver, large, 8, 5, EXACT, &plain)));
    OK(await(send));
}

static void a_request_can_be_allocated_and_queried(void)
{
    struct outcome *request = ucp_request_alloc(receiver);
    CHECK(request && request->mark == FRESH);
    ucp_request_free(request);

    char text[64] = "";
    ucp_request_attr_t attr = {
        .field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE |
                      UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = text,
        .debug_string_size = sizeof text};
    request = ucp_tag_recv_nbx(receiver, &word, 8, 6, EXACT, &plain);
    OK(ucp_request_query(request, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST && *text);
    send_word(6);
    OK(await(request));
}

static void a_forced_close_ends_what_is_pending(void)
{
    ucp_ep_h doomed = connect_workers(sender, receiver);
    void *send = ucp_tag_send_sync_nbx(doomed, &word, 8, 7, &plain);
    OK(await(ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
    CHECK(await(send) == UCS_ERR_CANCELED);
}

/* UCX would have sent them within their calls. */
static void a_forced_close_first_sends_what_waits_for_company(void)
{
    ucp_ep_h doomed = connect_workers(sender, receiver);
    void *sends[3] = {ucp_tag_send_sync_nbx(doomed, NULL, 0, 9, &plain)};
    OK(await(ucp_tag_recv_nbx(receiver, NULL, 0, 9, EXACT, &plain)));
    OK(await(sends[0]));
    for (size_t i = 0; i < COUNT(sends); i++)
        sends[i] = ucp_tag_send_nbx(doomed, &word, 8, 9, &plain);
    OK(await(ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
    for (size_t i = 0; i < COUNT(sends); i++) {
        uint64_t received = 0;
        OK(await(sends[i]));
        OK(await(ucp_tag_recv_nbx(receiver, &received, 8, 9, EXACT, &plain)));
        CHECK(received == word);
    }
}

static void a_graceful_close_delivers_what_was_sent(void)
{
    for (int way = 0; way < 3; way++) {
        ucp_ep_h brief = connect_workers(sender, receiver);
        void *send = ucp_tag_send_nbx(brief, &way, sizeof way, 8, &plain);
        if (way == 0)
            OK(await(ucp_disconnect_nb(brief)));
        else if (way == 1)
            OK(await(ucp_ep_close_nb(brief, UCP_EP_CLOSE_MODE_FLUSH)));
        else
            ucp_ep_destroy(brief);
        OK(await(send));
        int received = -1;
        OK(await(ucp_tag_recv_nbx(receiver, &received, sizeof received, 8, EXACT, &plain)));
        CHECK(received == way);
    }
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    a_send_never_calls_back_inside_its_call();
    immediate_completion_can_be_refused_or_demanded();
    mpichs_any_source_never_calls_back_inside_its_call();
    free_drops_the_callback_and_release_keeps_it();
    a_pending_request_may_be_released_twice();
    a_callback_may_free_its_request_and_post_more();
    callbacks_of_a_window_keep_their_order_whatever_they_do();
    cancellation();
    a_request_can_be_allocated_and_queried();
    a_forced_close_ends_what_is_pending();
    a_forced_close_first_sends_what_waits_for_company();
    a_graceful_close_delivers_what_was_sent();
    /* Open MPI loops until progress reports nothing. */
    while (ucp_worker_progress(sender) || ucp_worker_progress(receiver))
        continue;
    return tear_down();
}
