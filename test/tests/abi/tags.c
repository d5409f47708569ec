/* Tagged messages through every entry point, expected and unexpected. */
#include "fixture.h"

static void record_tag_in_request(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    record_tag(request, status, info, request);
}

static void expected(size_t size, char *out, char *in)
{
    struct outcome seen = {0};
    void *receive = ucp_tag_recv_nbx(receiver, in, size, 0x1200, 0xff00,
                                     CALLING(recv, record_tag, &seen, 0));
    CHECK(UCS_PTR_IS_PTR(receive) && !seen.calls);
    OK(await(ucp_tag_send_nbx(ep, out, size, 0x1234, &plain)));
    PROGRESS_UNTIL(seen.calls);
    CHECK(seen.status == UCS_OK && seen.info.sender_tag == 0x1234 && seen.info.length == size);

    ucp_tag_recv_info_t info;
    OK(ucp_tag_recv_request_test(receive, &info));
    CHECK(info.sender_tag == 0x1234 && info.length == size);
    ucp_request_free(receive);
}

static void unexpected(size_t size, char *out, char *in)
{
    void *send = ucp_tag_send_nbx(ep, out, size, 2, &plain);
    await_arrival(2);
    struct outcome seen = {0};
    ucp_request_param_t *param = CALLING(recv, record_tag, &seen, UCP_OP_ATTR_FIELD_RECV_INFO);
    param->recv_info.tag_info = &seen.info;
    void *receive = ucp_tag_recv_nbx(receiver, in, size, 0, 0, param);
    OK(await(receive));
    CHECK(seen.calls == (receive != NULL) && seen.info.sender_tag == 2 && seen.info.length == size);
    OK(await(send));
}

static void old_calls(size_t size, char *out, char *in)
{
    void *send = ucp_tag_send_nb(ep, out, size, BYTES, 3, record_in_request);
    await_arrival(3);
    void *receive = ucp_tag_recv_nb(receiver, in, size, BYTES, 3, EXACT, record_tag_in_request);
    CHECK(UCS_PTR_IS_PTR(receive));
    struct outcome seen = await_old(receive);
    CHECK(seen.status == UCS_OK && seen.info.length == size);
    OK(await_old(send).status);
}

static void synchronous(size_t size, char *out, char *in)
{
    void *first = ucp_tag_send_sync_nbx(ep, out, size, 4, &plain);
    void *second = ucp_tag_send_sync_nb(ep, out, size, BYTES, 5, record_in_request);
    await_arrival(5);
    CHECK(!ucp_request_is_completed(first) && !ucp_request_is_completed(second));
    OK(await(ucp_tag_recv_nbx(receiver, in, size, 4, EXACT, &plain)));
    OK(await(first));
    CHECK(!ucp_request_is_completed(second));
    OK(await(ucp_tag_recv_nbx(receiver, in, size, 5, EXACT, &plain)));
    OK(await_old(second).status);
}

static void probed(size_t size, char *out, char *in)
{
    for (int old = 0; old < 2; old++) {
        void *send = ucp_tag_send_nbx(ep, out, size, 6, &plain);
        ucp_tag_recv_info_t info;
        ucp_tag_message_h message;
        PROGRESS_UNTIL((message = ucp_tag_probe_nb(receiver, 0, 0, 1, &info)));
        CHECK(info.sender_tag == 6 && info.length == size);
        CHECK(!ucp_tag_probe_nb(receiver, 0, 0, 0, &info));
        memset(in, 0, size);
        if (old) {
            void *receive =
                ucp_tag_msg_recv_nb(receiver, in, size, BYTES, message, record_tag_in_request);
            CHECK(UCS_PTR_IS_PTR(receive) && await_old(receive).info.length == size);
        } else {
            OK(await(ucp_tag_msg_recv_nbx(receiver, in, size, message, &plain)));
        }
        CHECK(!memcmp(in, out, size));
        OK(await(send));
    }
}

/* As MPI_Recv does: uninitialised storage, and no look at what the call returned. */
static void caller_owned_requests(size_t size, char *out, char *in)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    const size_t room = attr.request_size;
    for (int variant = 0; variant < 4; variant++) {
        const int arrives_first = variant & 1, old = variant & 2;
        char *storage[] = {malloc(room), malloc(room)};
        CHECK(storage[0] && storage[1]);
        void *send = storage[0] + room, *receive = storage[1] + room;
        ucs_status_t sent = UCS_OK;
        if (arrives_first) {
            sent = ucp_tag_send_nbr(ep, out, size, BYTES, 7, send);
            await_arrival(7);
        }
        const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                                           .request = receive};
        if (old)
            OK(ucp_tag_recv_nbr(receiver, in, size, BYTES, 7, EXACT, receive));
        else
            (void)ucp_tag_recv_nbx(receiver, in, size, 7, EXACT, &param);
        if (!arrives_first)
            sent = ucp_tag_send_nbr(ep, out, size, BYTES, 7, send);

        ucp_tag_recv_info_t info;
        PROGRESS_UNTIL(ucp_request_test(receive, &info) != UCS_INPROGRESS);
        CHECK(ucp_request_test(receive, &info) == UCS_OK && info.length == size);
        free(storage[1]);
        PROGRESS_UNTIL(sent == UCS_OK || ucp_request_check_status(send) == UCS_OK);
        free(storage[0]);
    }
}

static void a_caller_owned_request_holds_an_immediate_error(void)
{
    _Alignas(16) char storage[512];
    char in[4];
    ucp_tag_recv_info_t info;
    ucp_request_param_t *param = TYPED(BYTES);
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_REQUEST;
    param->request = storage + sizeof storage;
    OK(await(ucp_tag_send_nbx(ep, "too long", 8, 9, &plain)));
    await_arrival(9);
    memset(storage, 0xa5, sizeof storage);
    (void)ucp_tag_recv_nbx(receiver, in, sizeof in, 0, 0, param);
    CHECK(ucp_request_test(param->request, &info) == UCS_ERR_MESSAGE_TRUNCATED);
    CHECK(info.sender_tag == 9 && info.length == 8);

    memset(storage, 0, sizeof storage);
    param->datatype = UCP_DATATYPE_STRIDED;
    (void)ucp_tag_recv_nbx(receiver, in, sizeof in, 0, 0, param);
    CHECK(ucp_request_test(param->request, &info) == UCS_ERR_UNSUPPORTED);
}

static void truncated(size_t size)
{
    char *out = patterned(size + 9, 1), *in = zeroed(size + 1);
    enum { EXPECTED, UNEXPECTED, PROBED, WAYS };
    for (int way = 0; way < WAYS; way++) {
        void *send = NULL;
        if (way != EXPECTED) {
            send = ucp_tag_send_nbx(ep, out, size + 9, 8, &plain);
            await_arrival(8);
        }
        ucp_tag_recv_info_t info;
        ucp_tag_message_h message = way == PROBED ? ucp_tag_probe_nb(receiver, 0, 0, 1, &info) : NULL;
        void *receive = way == PROBED
                            ? ucp_tag_msg_recv_nb(receiver, in, size, BYTES, message, record_tag_in_request)
                            : ucp_tag_recv_nb(receiver, in, size, BYTES, 0, 0, record_tag_in_request);
        CHECK(UCS_PTR_IS_PTR(receive));
        if (way == EXPECTED)
            send = ucp_tag_send_nbx(ep, out, size + 9, 8, &plain);
        struct outcome seen = await_old(receive);
        CHECK(seen.status == UCS_ERR_MESSAGE_TRUNCATED && seen.info.sender_tag == 8 && !in[size]);
        CHECK(seen.info.length == size + 9);
        OK(await(send));
    }
    free(out);
    free(in);
}

int main(void)
{
    void (*const cases[])(size_t, char *, char *) = {expected,    unexpected, old_calls,
                                                     synchronous, probed,     caller_owned_requests};
    set_up(UCS_THREAD_MODE_SINGLE);
    for (size_t s = 0; s < COUNT(sizes); s++) {
        for (size_t c = 0; c < COUNT(cases); c++) {
            char *out = patterned(sizes[s], c), *in = zeroed(sizes[s]);
            cases[c](sizes[s], out, in);
            CHECK(matches(in, sizes[s], c));
            free(out);
            free(in);
        }
        truncated(sizes[s]);
    }
    a_caller_owned_request_holds_an_immediate_error();
    return tear_down();
}
