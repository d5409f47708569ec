/* An error handler, a close, a flush or a read does not overtake the callbacks that it must follow. */
#include "fixture.h"
#include <sched.h>

enum { RECORDS = 100 };

/* A reader that posts each receive from the last one's callback, and closes in its error handler. */
static struct reader {
    ucp_ep_h ep;
    int record, records, failed_receives, failures;
    /* It posts again after a failure, or posts once more in its error handler. */
    int is_stubborn, reads_in_handler;
    /* Its records are tagged messages, and it may probe for them in its main loop instead. */
    int is_tagged, probes;
    /* Other endpoints' messages pile up while it reads. */
    int is_in_crowd;
    void *receive;
    int is_receiving, is_closing;
    void *close;
} reader;

static void read_on(void);

static void on_record(void *request, ucs_status_t status, size_t length, void *unused)
{
    (void)unused;
    CHECK(!reader.is_closing || (reader.close && ucp_request_check_status(reader.close) == UCS_INPROGRESS));
    reader.is_receiving = 0;
    if (status == UCS_OK)
        CHECK(length == sizeof(int) && reader.record == reader.records++);
    else
        reader.failed_receives++;
    ucp_request_free(request);
    if (!reader.is_closing && (status == UCS_OK || reader.is_stubborn))
        read_on();
}

static void on_tagged_record(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    on_record(request, status, info->length, unused);
}

static void read_on(void)
{
    size_t length;
    if (reader.is_tagged) {
        reader.is_receiving = 1;
        reader.receive = ucp_tag_recv_nbx(receiver, &reader.record, sizeof(int), 2, EXACT,
                                          CALLING(recv, on_tagged_record, NULL, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
        return;
    }
    ucp_request_param_t param =
        *CALLING(recv_stream, on_record, NULL, UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    param.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    reader.is_receiving = 1;
    if (!UCS_PTR_IS_PTR(ucp_stream_recv_nbx(reader.ep, &reader.record, sizeof(int), &length, &param)))
        reader.is_receiving = 0;
}

static void on_failure(void *unused, ucp_ep_h failed, ucs_status_t status)
{
    (void)unused, (void)status;
    reader.failures++;
    CHECK(reader.records == RECORDS);
    if (reader.receive)
        ucp_request_cancel(receiver, reader.receive);
    CHECK(reader.is_stubborn || !reader.is_receiving);
    if (reader.reads_in_handler)
        read_on();
    reader.close = ucp_ep_close_nbx(failed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE));
    reader.is_closing = 1;
}

/* Returns once the reader's worker has seen a stream's end, and has delivered nothing. */
static void send_all_and_end(void)
{
    const ucp_worker_h writer = make_worker(context, UCS_THREAD_MODE_SINGLE);
    const ucp_ep_h out = connect_workers(writer, receiver);
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .err_handler = {on_failure, NULL}};
    reader.ep = connect_workers(receiver, writer);
    OK(await(ucp_ep_modify_nb(reader.ep, &params)));
    if (!reader.probes)
        read_on();
    for (int record = 0; record < RECORDS; record++)
        await_alone(writer, reader.is_tagged ? ucp_tag_send_nbx(out, &record, sizeof record, 2, &plain)
                                             : ucp_stream_send_nbx(out, &record, sizeof record, &plain));
    await_alone(writer, ucp_ep_close_nbx(out, &plain));
    ucp_worker_destroy(writer);
    /* A send fails within its call once the async thread has seen the end. */
    for (void *send; !UCS_PTR_IS_ERR(send = ucp_tag_send_nbx(reader.ep, NULL, 0, 0, &plain)); sched_yield())
        if (send)
            ucp_request_free(send);
}

/* It takes 256 endpoints for one to share the reader's account of buffered messages. */
static void crowd_in(void)
{
    static const char long_message[1000];
    for (ucp_tag_t tag = 100; tag < 100 + 256; tag++) {
        const ucp_ep_h own = connect_workers(receiver, receiver);
        void *send = ucp_tag_send_nbx(own, long_message, sizeof long_message, tag, &plain);
        if (send)
            ucp_request_free(send);
        for (ucp_tag_recv_info_t info; !ucp_tag_probe_nb(receiver, tag, EXACT, 0, &info);)
            sched_yield();
    }
}

static void a_reader_gets_all_before_the_failure(struct reader habits)
{
    reader = habits;
    send_all_and_end();
    if (reader.is_in_crowd)
        crowd_in();
    for (ucp_tag_recv_info_t info; !reader.failures; progress()) {
        ucp_tag_message_h message = reader.probes ? ucp_tag_probe_nb(receiver, 2, EXACT, 1, &info) : NULL;
        if (message) {
            reader.records++;
            OK(await(ucp_tag_msg_recv_nbx(receiver, &reader.record, sizeof(int), message, &plain)));
        }
    }
    await(reader.close);
    CHECK(reader.failures == 1 && !reader.is_receiving && (reader.failed_receives || reader.probes));
}

enum { GETS = 4 };
static int gets_told;

static void on_flush(void *request, ucs_status_t status, void *is_flushed)
{
    CHECK(status == UCS_OK && gets_told == GETS);
    *(int *)is_flushed = 1;
    ucp_request_free(request);
}

static void on_get(void *request, ucs_status_t status, void *is_flushed)
{
    OK(status);
    ucp_request_free(request);
    if (gets_told++ == 0) {
        CHECK(UCS_PTR_IS_PTR(ucp_ep_flush_nbx(ep, CALLING(send, on_flush, is_flushed, 0))));
        CHECK(UCS_PTR_IS_PTR(ucp_worker_flush_nbx(sender, CALLING(send, on_flush, (int *)is_flushed + 1, 0))));
    }
}

static void a_flush_from_a_callback_follows_the_gets_before_it(void)
{
    static int source, targets[GETS], is_flushed[2];
    const struct region region = expose(&source, sizeof source, 0, 0);
    for (int nth = 0; nth < GETS; nth++)
        CHECK(UCS_PTR_IS_PTR(ucp_get_nbx(ep, &targets[nth], sizeof(int), region.at, region.key,
                                         CALLING(send, on_get, is_flushed, 0))));
    PROGRESS_UNTIL(is_flushed[0] && is_flushed[1]);
    withdraw(region);
}

static void no_bytes_overtake_a_receive_that_has_not_been_seen_to_end(void)
{
    const ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    const ucp_ep_h back = connect_workers(receiver, sender);
    char first[4], second[4];
    size_t length;
    ucp_stream_poll_ep_t ready;
    void *receive = ucp_stream_recv_nbx(back, first, 4, &length, FLAGGED(UCP_STREAM_RECV_FLAG_WAITALL));
    await_alone(sender, ucp_stream_send_nbx(ep, "AAAABBBB", 8, &plain));
    await_alone(sender, ucp_tag_send_nbx(ep, NULL, 0, 1, &plain));
    /* The async thread takes the stream's bytes, and then the tag. */
    for (ucp_tag_recv_info_t info; !ucp_tag_probe_nb(receiver, 1, EXACT, 0, &info);)
        sched_yield();

    CHECK(ucp_request_check_status(receive) == UCS_INPROGRESS);
    CHECK(!ucp_stream_recv_data_nb(back, &length) && !ucp_stream_worker_poll(receiver, &ready, 1, 0));
    CHECK(UCS_PTR_STATUS(ucp_stream_recv_nbx(back, second, 4, &length, &now)) == UCS_ERR_NO_RESOURCE);
    OK(await(receive));
    CHECK(ucp_stream_worker_poll(receiver, &ready, 1, 0) == 1 && ready.ep == back);
    CHECK(!ucp_stream_recv_nbx(back, second, 4, &length, &now));
    CHECK(!memcmp(first, "AAAA", 4) && !memcmp(second, "BBBB", 4));
}

int main(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    no_bytes_overtake_a_receive_that_has_not_been_seen_to_end();
    a_reader_gets_all_before_the_failure((struct reader){0});
    a_reader_gets_all_before_the_failure((struct reader){.is_stubborn = 1});
    a_reader_gets_all_before_the_failure((struct reader){.reads_in_handler = 1});
    a_reader_gets_all_before_the_failure((struct reader){.is_tagged = 1});
    a_reader_gets_all_before_the_failure((struct reader){.is_tagged = 1, .probes = 1});
    a_reader_gets_all_before_the_failure((struct reader){.is_in_crowd = 1});
    a_flush_from_a_callback_follows_the_gets_before_it();
    return tear_down();
}
