/* Active messages: the old API and the new, eager and rendezvous, kept data and replies. */
#include "fixture.h"
#include <valgrind/valgrind.h>

enum { OLD, NEW, ECHO, NUMBERED, UNHANDLED };

/* The last message, and what its handler is to do. */
static struct {
    int count, keep, fetch;
    char header[32];
    void *data, *copy, *request;
    size_t header_length, length;
    uint64_t attributes;
    ucs_status_t answer;
    ucp_ep_h reply_ep;
} last;

static ucs_status_t on_old(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    CHECK(arg == &last && matches(data, length, 1));
    last.count++;
    last.length = length;
    last.reply_ep = reply_ep;
    last.data = last.keep && flags & UCP_CB_PARAM_FLAG_DATA ? data : NULL;
    return last.data ? UCS_INPROGRESS : UCS_OK;
}

static ucs_status_t on_new(void *worker, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param)
{
    last.count++;
    last.header_length = header_length;
    memcpy(last.header, header, header_length < 32 ? header_length : 32);
    last.data = data;
    last.length = length;
    last.attributes = param->recv_attr;
    last.reply_ep = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;
    if (last.keep)
        return UCS_INPROGRESS;
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && last.copy)
        memcpy(last.copy, data, length);
    else if (last.fetch)
        last.request = ucp_am_recv_data_nbx(worker, data, last.copy, length, &plain);
    return last.answer;
}

static void handle_by(ucp_worker_h worker, unsigned id, uint32_t flags,
                      ucp_am_recv_callback_t handler, void *arg)
{
    const ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = flags,
        .cb = handler,
        .arg = arg};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static void handle(ucp_worker_h worker, unsigned id, uint32_t flags)
{
    handle_by(worker, id, flags, on_new, worker);
}

static void *deliver(const void *data, size_t size, uint32_t flags)
{
    last.count = 0;
    void *send = ucp_am_send_nbx(ep, NEW, "header", 7, data, size, FLAGGED(flags));
    PROGRESS_UNTIL(last.count);
    CHECK(last.length == size && last.header_length == 7 && !strcmp(last.header, "header"));
    return send;
}

static void old_api(const char *out, size_t size)
{
    const ucp_dt_iov_t iov[] = {{(char *)out, size / 2}, {(char *)out + size / 2, size - size / 2}};
    for (last.keep = 0; last.keep < 2; last.keep++) {
        last.count = 0;
        void *send = ucp_am_send_nb(ep, OLD, iov, 2, ucp_dt_make_iov(), record_in_request,
                                    last.keep ? UCP_AM_SEND_REPLY : 0);
        PROGRESS_UNTIL(last.count);
        OK(await_old(send).status);
        CHECK(last.length == size && !last.reply_ep == !last.keep);
        if (last.data) {
            round_trip();
            CHECK(matches(last.data, size, 1));
            ucp_am_data_release(receiver, last.data);
        }
    }
}

static void received_in_the_handler(const char *out, size_t size, uint32_t flags)
{
    last.keep = 0;
    last.fetch = 1;
    last.request = NULL;
    last.copy = zeroed(size);
    void *send = deliver(out, size, flags);
    const int rendezvous = (last.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    CHECK(!flags || rendezvous == (flags == UCP_AM_SEND_FLAG_RNDV));
    /* MPICH would take a null for a request of its own, and release it. */
    CHECK(rendezvous == UCS_PTR_IS_PTR(last.request));
    OK(await(last.request));
    OK(await(send));
    CHECK(matches(last.copy, size, 1));
    free(last.copy);
    last.copy = NULL;
}

static void kept_and_received_later(const char *out, size_t size, uint32_t flags)
{
    char *in = zeroed(size);
    struct outcome seen = {0};
    last.keep = 1;
    void *send = deliver(out, size, flags);
    round_trip();
    if (flags == UCP_AM_SEND_FLAG_EAGER)
        CHECK(last.attributes & UCP_AM_RECV_ATTR_FLAG_DATA && matches(last.data, size, 1));
    OK(await(ucp_am_recv_data_nbx(
        receiver, last.data, in, size,
        CALLING(recv_am, record_length, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL))));
    CHECK(seen.calls == 1 && seen.info.length == size && matches(in, size, 1));
    OK(await(send));
    free(in);
}

static void declined_data_ends_the_send(const char *out, size_t size)
{
    last.fetch = 0;
    for (last.keep = 0; last.keep < 2; last.keep++) {
        void *send = deliver(out, size, UCP_AM_SEND_FLAG_RNDV);
        if (last.keep)
            ucp_am_data_release(receiver, last.data);
        OK(await(send));
    }
    void *send = deliver(out, size, UCP_AM_SEND_FLAG_RNDV), *in = zeroed(size);
    const ucp_request_param_t on_a_device = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                             .memory_type = UCS_MEMORY_TYPE_CUDA};
    CHECK(await(ucp_am_recv_data_nbx(receiver, last.data, in, size, &on_a_device)) == UCS_ERR_UNSUPPORTED);
    CHECK(await(send) == UCS_ERR_REJECTED);
    free(in);
    send = deliver(out, size, UCP_AM_SEND_FLAG_RNDV);
    OK(await(ucp_am_recv_data_nbx(receiver, last.data, NULL, 0, &plain)));
    OK(await(send));
    send = ucp_am_send_nbx(ep, UNHANDLED, NULL, 0, out, size, FLAGGED(UCP_AM_SEND_FLAG_RNDV));
    CHECK(await(send) == UCS_ERR_REJECTED);
    last.keep = 0, last.answer = UCS_ERR_NO_MEMORY;
    CHECK(await(deliver(out, size, UCP_AM_SEND_FLAG_RNDV)) == UCS_ERR_REJECTED);
    last.answer = UCS_OK;
}

static void replies(void)
{
    last.keep = 0;
    OK(await(deliver(NULL, 0, UCP_AM_SEND_FLAG_REPLY)));
    ucp_ep_h back = last.reply_ep;
    OK(await(deliver(NULL, 0, UCP_AM_SEND_FLAG_REPLY)));
    CHECK(back && back == last.reply_ep);
    handle(sender, ECHO, 0);
    last.count = 0;
    OK(await(ucp_am_send_nbx(back, ECHO, "echo", 5, NULL, 0, FLAGGED(UCP_AM_SEND_FLAG_REPLY))));
    PROGRESS_UNTIL(last.count);
    CHECK(!strcmp(last.header, "echo") && last.reply_ep == ep);
}

/* Nothing tells the program that the endpoint has gone. */
static void a_reply_endpoint_can_be_kept_for_good(void)
{
    ucp_ep_h first = NULL;
    for (int client = 0; client < (RUNNING_ON_VALGRIND ? 10 : 5000); client++) {
        ucp_ep_h from = connect_workers(sender, receiver);
        last.count = 0;
        OK(await(ucp_am_send_nbx(from, NEW, NULL, 0, NULL, 0, FLAGGED(UCP_AM_SEND_FLAG_REPLY))));
        PROGRESS_UNTIL(last.count);
        CHECK(last.reply_ep != first);
        first = first ? first : last.reply_ep;
        OK(await(ucp_ep_close_nbx(from, &plain)));
    }
    CHECK(await(ucp_am_send_nbx(first, ECHO, NULL, 0, NULL, 0, &plain)) < 0);
}

/* The sender's unread stream keeps the endpoint, whose failure was delivered while it was only for replies. */
static void a_reply_endpoint_that_is_taken_over_fails_anew(void)
{
    ucp_worker_h mortal = make_worker(context, UCS_THREAD_MODE_SINGLE);
    ucp_ep_h from = connect_workers(mortal, receiver), back;
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(mortal, &attr));
    last.count = 0;
    await_alone(mortal, ucp_stream_send_nbx(from, "abc", 3, &plain));
    await_alone(mortal, ucp_am_send_nbx(from, NEW, NULL, 0, NULL, 0, FLAGGED(UCP_AM_SEND_FLAG_REPLY)));
    PROGRESS_UNTIL(last.count);
    await_alone(mortal, ucp_ep_close_nbx(from, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
    PROGRESS_UNTIL(await(ucp_ep_flush_nbx(last.reply_ep, &plain)) != UCS_OK);
    round_trip();

    struct outcome failure = {0};
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = attr.address,
                                    .err_handler = {record_failure, &failure}};
    OK(ucp_ep_create(receiver, &params, &back));
    PROGRESS_UNTIL(failure.calls);
    ucp_ep_destroy(back);
    ucp_worker_release_address(mortal, attr.address);
    ucp_worker_destroy(mortal);
}

static ucs_status_t on_old_in_turn(void *count, void *data, size_t length, ucp_ep_h reply_ep,
                                   unsigned flags)
{
    (void)reply_ep, (void)flags;
    CHECK(length == sizeof(int) && !memcmp(data, count, length));
    ++*(int *)count;
    return UCS_OK;
}

/* MPICH 5 mixes the two APIs, and relies on one order. */
static void both_apis_share_one_order(void)
{
    enum { MESSAGES = 40, LARGEST = 100000 };
    int numbers[MESSAGES];
    void *sends[MESSAGES];
    char *out = zeroed(LARGEST);
    OK(ucp_worker_set_am_handler(receiver, NUMBERED, on_old_in_turn, &last.count, 0));
    last.count = last.keep = last.fetch = 0;
    for (int i = 0; i < MESSAGES; i++) {
        numbers[i] = i;
        sends[i] = i % 2 ? ucp_am_send_nb(ep, NUMBERED, &numbers[i], sizeof(int), BYTES, NULL, 0)
                         : ucp_am_send_nbx(ep, NEW, NULL, 0, out, LARGEST >> i / 2, &plain);
    }
    PROGRESS_UNTIL(last.count == MESSAGES);
    for (int i = 0; i < MESSAGES; i++)
        OK(await(sends[i]));
    free(out);
}

/* Lengths on both sides of one cache line, and of the longest message that is copied in passing. */
static size_t length_of(int number)
{
    return number % 50 + (number % 7 == 0 ? 3040 : 0);
}

static ucs_status_t on_nesting(void *passed, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    const int number = last.count++;
    *(int *)passed += !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    for (int look = 0; look < 2; look++) {
        CHECK(header_length == sizeof number && !memcmp(header, &number, sizeof number));
        CHECK(length == length_of(number) && matches(data, length, 1) && param->reply_ep);
        if (number % 3 == 0)
            ucp_worker_progress(receiver);
    }
    return UCS_OK;
}

/* A message may come in passing, unless its handler has asked to keep them all. It must
 * hold its place in the order, and its bytes, while that handler calls progress. */
static void messages_in_passing(uint32_t flags)
{
    int passed = 0;
    char *out = patterned(3100, 1);
    handle_by(receiver, NUMBERED, flags, on_nesting, &passed);
    last.count = 0;
    for (int sent = 0; sent < 600;) {
        ucp_worker_progress(receiver);
        for (int burst = 1 + sent % 4 * 7; burst--; sent++)
            OK(await(ucp_am_send_nbx(ep, NUMBERED, &sent, sizeof sent, out, length_of(sent),
                                     FLAGGED(UCP_AM_SEND_FLAG_REPLY))));
        PROGRESS_UNTIL(last.count == sent);
    }
    CHECK(!passed || !(flags & UCP_AM_FLAG_PERSISTENT_DATA));
    free(out);
}

static ucs_status_t on_dawdling(void *out, const void *header, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_length, (void)param;
    CHECK(matches(data, length, 1));
    if (last.count++ > 0)
        return UCS_OK;
    memset(data, 7, length);
    for (int sent = 1; sent < 300; sent++) {
        OK(await(ucp_am_send_nbx(ep, NUMBERED, NULL, 0, out, length + sent, &plain)));
        PROGRESS_UNTIL(last.count > sent);
    }
    for (size_t at = 0; at < length; at++)
        CHECK(((char *)data)[at] == 7);
    return UCS_OK;
}

/* Over shm the data lies in the ring, which must go round it. */
static void a_handler_may_wait_for_any_amount_behind_its_message(void)
{
    char *out = patterned(6000, 1);
    handle_by(receiver, NUMBERED, 0, on_dawdling, out);
    for (int round = 0; round < 5; round++) {
        last.count = 0;
        OK(await(ucp_am_send_nbx(ep, NUMBERED, NULL, 0, out, 5000, &plain)));
        PROGRESS_UNTIL(last.count == 300);
    }
    free(out);
}

static ucs_status_t on_flushing(void *depth, const void *header, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_length, (void)data, (void)length, (void)param;
    CHECK(++*(int *)depth <= 2);
    OK(ucp_worker_flush(receiver));
    --*(int *)depth;
    last.count++;
    return UCS_OK;
}

static void handlers_that_flush_do_not_pile_up(uint32_t flags)
{
    enum { BURST = 100 };
    int depth = 0;
    handle_by(receiver, NUMBERED, flags, on_flushing, &depth);
    OK(await(ucp_worker_flush_nbx(receiver, &plain)));
    last.count = 0;
    void *sends[BURST];
    for (int nth = 0; nth < BURST; nth++)
        sends[nth] = ucp_am_send_nbx(ep, NUMBERED, NULL, 0, "x", 1, &plain);
    PROGRESS_UNTIL(last.count == BURST);
    for (int nth = 0; nth < BURST; nth++)
        OK(await(sends[nth]));
}

/* The old API's handlers may always keep their data, so one ends the passing of a whole burst. */
static void a_keeper_amid_passing_messages_holds_its_place(void)
{
    for (int keeper = 0; keeper < 20; keeper++) {
        handle(receiver, NEW, 0);
        OK(ucp_worker_set_am_handler(receiver, NUMBERED, on_old_in_turn, &last.count, 0));
        last.count = 0;
        for (int i = 0; i < 20; i++)
            OK(await(ucp_am_send_nbx(ep, i == keeper ? NUMBERED : NEW, NULL, 0, &i, sizeof i, &plain)));
        PROGRESS_UNTIL(last.count == 20);
    }
}

enum { DEPTH = 3, KEPT = 8 };
static struct {
    int count;
    void *data[DEPTH + KEPT];
} nest;

static void send_nested(int number)
{
    OK(await(ucp_am_send_nbx(ep, NUMBERED, &number, sizeof number, "data", 5, &plain)));
}

/* The innermost of DEPTH handlers gives up the data of all. Later ones keep theirs. */
static ucs_status_t on_nested(void *worker, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    const int number = nest.count++;
    CHECK(length && param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    nest.data[number] = data;
    for (int outer = 0; number == DEPTH - 1 && outer < DEPTH; outer++)
        ucp_am_data_release(worker, nest.data[outer]);
    if (number + 1 < DEPTH + KEPT)
        send_nested(number + 1);
    if (number >= DEPTH)
        return UCS_INPROGRESS;
    PROGRESS_UNTIL(nest.count == DEPTH + KEPT);
    CHECK(header_length == sizeof number && !memcmp(header, &number, sizeof number));
    return number % 2 ? UCS_INPROGRESS : UCS_OK;
}

static void a_nested_handler_may_give_up_an_outer_message(void)
{
    handle_by(receiver, NUMBERED, UCP_AM_FLAG_PERSISTENT_DATA, on_nested, receiver);
    send_nested(0);
    PROGRESS_UNTIL(nest.count == DEPTH + KEPT);
    for (int i = 0; i < DEPTH + KEPT; i++)
        for (int earlier = 0; earlier < i; earlier++)
            CHECK(nest.data[earlier] != nest.data[i]);
    for (int i = DEPTH; i < DEPTH + KEPT; i++)
        ucp_am_data_release(receiver, nest.data[i]);
}

static void the_header_limit_is_exact(void)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(sender, &attr));
    const size_t limit = attr.max_am_header;
    char *header = zeroed(limit + 1);
    last.count = 0;
    OK(await(ucp_am_send_nbx(ep, NEW, header, limit, NULL, 0, &plain)));
    PROGRESS_UNTIL(last.count);
    CHECK(limit >= 8000 && last.header_length == limit);
    CHECK(await(ucp_am_send_nbx(ep, NEW, header, limit + 1, NULL, 0, &plain)) < 0);
    free(header);
}

/* Puts a receiver that aligns in the place of the usual one. */
static struct pair {
    ucp_worker_h receiver;
    ucp_ep_h ep;
} start_aligning(size_t alignment)
{
    const struct pair usual = {receiver, ep};
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
                                        .am_alignment = alignment};
    OK(ucp_worker_create(context, &params, &receiver));
    handle(receiver, NEW, 0);
    ep = connect_workers(sender, receiver);
    return usual;
}

static void stop_aligning(struct pair usual)
{
    ucp_ep_destroy(ep);
    ucp_worker_destroy(receiver);
    receiver = usual.receiver, ep = usual.ep;
}

static void data_is_aligned_on_request(size_t alignment)
{
    const struct pair usual = start_aligning(alignment);
    for (size_t i = 1; i < COUNT(sizes); i++) {
        char *out = patterned(sizes[i], 1);
        received_in_the_handler(out, sizes[i], UCP_AM_SEND_FLAG_EAGER);
        CHECK((uintptr_t)last.data % alignment == 0);
        kept_and_received_later(out, sizes[i], UCP_AM_SEND_FLAG_EAGER);
        kept_and_received_later(out, sizes[i], UCP_AM_SEND_FLAG_RNDV);
        free(out);
    }
    stop_aligning(usual);
}

static void a_message_with_no_room_to_be_aligned_fails_its_endpoint(void)
{
    const struct pair usual = start_aligning((size_t)1 << 62);
    last.count = 0;
    await(ucp_am_send_nbx(ep, NEW, NULL, 0, "data", 4, &plain));
    CHECK(await(ucp_tag_send_sync_nbx(ep, "data", 4, 1, &plain)) < 0 && !last.count);
    stop_aligning(usual);
}

static ucs_status_t note_calls(void *outcome, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_length, (void)data, (void)length, (void)param;
    struct outcome *sent = outcome;
    sent->mark = 1 + sent->calls;
    return UCS_OK;
}

/* MPICH 5 keeps the state of a send and of the answer to it in one union. */
static void a_long_send_ends_before_the_answer_to_it_is_handled(void)
{
    enum { SIZE = 1 << 20, ANSWER = 77, FILLER = 78 };
    const ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    char *out = zeroed(SIZE), *in = zeroed(SIZE);
    static struct outcome sent;
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = ANSWER, .cb = note_calls, .arg = &sent};
    OK(ucp_worker_set_am_recv_handler(sender, &handler));
    ucp_ep_h back = connect_workers(receiver, sender);
    for (int round = 0; round < 10; round++) {
        sent = (struct outcome){0};
        void *send = ucp_tag_send_nbx(ep, out, SIZE, 1, CALLING(send, record, &sent, 0));
        void *receive = ucp_tag_recv_nbx(receiver, in, SIZE, 1, EXACT, &plain);
        /* The way back is full when the receiver would say that it has the message, but not later. */
        for (int room = round > 5 ? 100000 : 0; room > 0; room--)
            if (ucp_tag_send_nbx(back, out, 8, FILLER, &at_once))
                break;
        while (receive && ucp_request_check_status(receive) == UCS_INPROGRESS)
            ucp_worker_progress(receiver);
        for (int poll = 0; round > 5 && poll < 2000; poll++)
            ucp_worker_progress(sender);
        OK(await(ucp_am_send_nbx(back, ANSWER, NULL, 0, NULL, 0, &plain)));
        PROGRESS_UNTIL(sent.mark);
        CHECK(sent.mark == 2);
        OK(await(receive));
        OK(await(send));
    }
    OK(await(ucp_ep_close_nbx(back, &plain)));
    free(out);
    free(in);
}

/* Mercury would take a rendezvous's descriptor for the data. */
static void an_error_mode_keeps_messages_eager_up_to_ucxs_size(void)
{
    enum { SIZE = (256 << 10) - 1 };
    ucp_address_t *address;
    size_t length;
    ucp_ep_h usual = ep;
    OK(ucp_worker_get_address(receiver, &address, &length));
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .address = address, .err_mode = UCP_ERR_HANDLING_MODE_PEER};
    OK(ucp_ep_create(sender, &params, &ep));
    ucp_worker_release_address(receiver, address);
    char *out = patterned(SIZE, 1);
    handle(receiver, NEW, UCP_AM_FLAG_WHOLE_MSG);
    received_in_the_handler(out, SIZE, 0);
    CHECK(!(last.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV));
    free(out);
    OK(await(ucp_ep_close_nbx(ep, &plain)));
    ep = usual;
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    OK(ucp_worker_set_am_handler(receiver, OLD, on_old, &last, UCP_AM_FLAG_WHOLE_MSG));
    handle(receiver, NEW, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *out = patterned(sizes[i], 1);
        old_api(out, sizes[i]);
        received_in_the_handler(out, sizes[i], 0);
        received_in_the_handler(out, sizes[i], UCP_AM_SEND_FLAG_EAGER);
        if (sizes[i]) {
            received_in_the_handler(out, sizes[i], UCP_AM_SEND_FLAG_RNDV);
            kept_and_received_later(out, sizes[i], UCP_AM_SEND_FLAG_EAGER);
            kept_and_received_later(out, sizes[i], UCP_AM_SEND_FLAG_RNDV);
            declined_data_ends_the_send(out, sizes[i]);
        }
        free(out);
    }
    replies();
    a_reply_endpoint_that_is_taken_over_fails_anew();
    a_reply_endpoint_can_be_kept_for_good();
    both_apis_share_one_order();
    a_keeper_amid_passing_messages_holds_its_place();
    messages_in_passing(0);
    messages_in_passing(UCP_AM_FLAG_PERSISTENT_DATA);
    a_handler_may_wait_for_any_amount_behind_its_message();
    handlers_that_flush_do_not_pile_up(0);
    handlers_that_flush_do_not_pile_up(UCP_AM_FLAG_PERSISTENT_DATA);
    a_nested_handler_may_give_up_an_outer_message();
    the_header_limit_is_exact();
    data_is_aligned_on_request(16);
    data_is_aligned_on_request(256);
    data_is_aligned_on_request(1 << 16);
    a_message_with_no_room_to_be_aligned_fails_its_endpoint();
    a_long_send_ends_before_the_answer_to_it_is_handled();
    an_error_mode_keeps_messages_eager_up_to_ucxs_size();
    return tear_down();
}
