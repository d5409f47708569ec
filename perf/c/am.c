/* Active messages. The handler places each in the inbox, as an application that keeps them would. */
#include "bench.h"

enum { HANDLER_ID = 1 };

static uint64_t arrived;
static size_t next_slot;

static void on_fetched(void *request, ucs_status_t status, size_t length, void *context)
{
    (void)length, (void)context;
    require(status, "fetching an active message");
    ucp_request_free(request);
    arrived++;
}

static ucs_status_t on_message(void *context, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    (void)context, (void)header, (void)header_length;
    if (length != options.size)
        fail("an active message of %zu bytes arrived with %zu", options.size, length);
    char *message = incoming(next_slot);
    if (++next_slot == options.window)
        next_slot = 0;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucp_request_param_t fetch = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK,
            .cb.recv_am = on_fetched,
        };
        ucs_status_ptr_t request = ucp_am_recv_data_nbx(self.worker, data, message, length, &fetch);
        if (UCS_PTR_IS_PTR(request))
            return UCS_OK;
        finish(request);
    } else {
        memcpy(message, data, length);
    }
    arrived++;
    return UCS_OK;
}

void am_prepare(void)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB,
        .id = HANDLER_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
    };
    require(ucp_worker_set_am_recv_handler(self.worker, &handler), "setting the handler");
}

static inline ucs_status_ptr_t post_send(size_t slot, uint64_t number)
{
    const char *message = stamp(outgoing(slot), number);
    return ucp_am_send_nbx(self.peer, HANDLER_ID, NULL, 0, message, options.size, &DEFAULTS);
}

static inline void await_arrivals(uint64_t count)
{
    while (arrived < count)
        ucp_worker_progress(self.worker);
}

void am_latency(size_t iterations)
{
    while (iterations--) {
        uint64_t number = ++self.sequence;
        if (self.rank == LEADER)
            finish(post_send(0, number));
        await_arrivals(number);
        check(incoming(0), number);
        if (self.rank == FOLLOWER)
            finish(post_send(0, number));
    }
}

void am_bandwidth(size_t iterations)
{
    ucs_status_ptr_t requests[MAX_WINDOW];
    const size_t window = options.window;
    while (iterations--) {
        if (self.rank == LEADER) {
            for (size_t slot = 0; slot < window; slot++)
                requests[slot] = post_send(slot, ++self.sequence);
            finish_all(requests, window);
            await_signal(TAG_ACK);
        } else {
            await_arrivals(self.sequence + window);
            for (size_t slot = 0; slot < window; slot++)
                check(incoming(slot), ++self.sequence);
            send_signal(self.peer, TAG_ACK);
        }
    }
}
