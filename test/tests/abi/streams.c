/* Listeners, connections by socket address, error handlers, and byte streams. */
#include "fixture.h"
#include <netinet/in.h>

static ucp_conn_request_h knocking;
static ucp_ep_h accepted;
/* Mercury calls from the address that it listens on. */
static const in_addr_t CALLER = INADDR_LOOPBACK + 1;

static void on_connection(ucp_conn_request_h request, void *arg)
{
    *(ucp_conn_request_h *)arg = request;
}

static void on_accept(ucp_ep_h made, void *arg)
{
    *(ucp_ep_h *)arg = made;
}

static void record_length_in_request(void *request, ucs_status_t status, size_t length)
{
    record_length(request, status, length, request);
}

static in_port_t port_of(const struct sockaddr_storage *address)
{
    return ((const struct sockaddr_in *)address)->sin_port;
}

static ucs_status_t listen_on(struct sockaddr_in *address, uint64_t handler, ucp_listener_h *made)
{
    const ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler,
        .sockaddr = {(struct sockaddr *)address, sizeof *address},
        .accept_handler = {on_accept, &accepted},
        .conn_handler = {on_connection, &knocking}};
    ucs_status_t status = ucp_listener_create(receiver, &params, made);
    if (status == UCS_OK) {
        ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
        OK(ucp_listener_query(*made, &attr));
        address->sin_port = port_of(&attr.sockaddr);
    }
    return status;
}

/* Otherwise another caller could get it. */
static int holds_port(in_port_t port)
{
    for (int descriptor = 0; descriptor < 256; descriptor++) {
        struct sockaddr_in own = {0};
        socklen_t length = sizeof own;
        if (getsockname(descriptor, (struct sockaddr *)&own, &length) == 0 && own.sin_family == AF_INET &&
            own.sin_addr.s_addr == htonl(CALLER) && own.sin_port == port)
            return 1;
    }
    return 0;
}

static ucp_ep_h dial(ucp_worker_h worker, struct sockaddr_in *address, struct outcome *failure)
{
    ucp_ep_h made;
    struct sockaddr_in from = {.sin_family = AF_INET, .sin_addr = {htonl(CALLER)}};
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = {(struct sockaddr *)address, sizeof *address},
        .local_sockaddr = {(struct sockaddr *)&from, sizeof from},
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {record_failure, failure}};
    knocking = NULL;
    OK(ucp_ep_create(worker, &params, &made));
    return made;
}

static void bytes_arrive_in_order(ucp_ep_h from, ucp_ep_h to, size_t size)
{
    char *out = patterned(3 * size, 1), *in = zeroed(3 * size);
    void *first = ucp_stream_send_nbx(from, out, size, &plain);
    void *second = ucp_stream_send_nb(from, out + size, 2 * size, BYTES, record_in_request, 0);

    size_t length, have = size + 1;
    void *receive = ucp_stream_recv_nbx(to, in, have, &length, FLAGGED(UCP_STREAM_RECV_FLAG_WAITALL));
    PROGRESS_UNTIL(!receive || ucp_stream_recv_request_test(receive, &length) == UCS_OK);
    CHECK(length == have && await(receive) == UCS_OK);

    receive = ucp_stream_recv_nb(to, in + have, size, BYTES, record_length_in_request, &length, 0);
    length = receive ? await_old(receive).info.length : length;
    CHECK(length >= 1 && length <= size);
    for (have += length; have < 3 * size; have += length) {
        void *data;
        PROGRESS_UNTIL((data = ucp_stream_recv_data_nb(to, &length)));
        CHECK(UCS_PTR_IS_PTR(data) && have + length <= 3 * size);
        memcpy(in + have, data, length);
        ucp_stream_data_release(to, data);
    }
    CHECK(matches(in, 3 * size, 1) && await(first) == UCS_OK && await_old(second).status == UCS_OK);
    free(out);
    free(in);
}

static void a_receive_takes_whole_elements(ucp_ep_h from, ucp_ep_h to, void *user_data)
{
    char in[16];
    size_t length;
    ucp_stream_poll_ep_t ready[2];
    CHECK(ucp_stream_worker_poll(receiver, ready, 2, 0) == 0);
    OK(await(ucp_stream_send_nbx(from, "abcdef", 6, &plain)));
    PROGRESS_UNTIL(ucp_stream_worker_poll(receiver, ready, 2, 0) == 1);
    CHECK(ready[0].ep == to && ready[0].user_data == user_data);
    ucp_request_param_t now = *FLAGGED(UCP_STREAM_RECV_FLAG_WAITALL);
    now.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    CHECK(await(ucp_stream_recv_nbx(to, in, 7, &length, &now)) == UCS_ERR_NO_RESOURCE);
    CHECK(!ucp_stream_recv_nbx(to, in, 4, &length, TYPED(ucp_dt_make_contig(4))) && length == 4);
    CHECK(!ucp_stream_recv_nbx(to, in + 4, 1, &length, &now) && length == 1);
    CHECK(!ucp_stream_recv_nbx(to, in + 5, 4, &length, &plain) && length == 1);
    CHECK(!memcmp(in, "abcdef", 6));
}

static void accepted_connection(struct sockaddr_in *address)
{
    struct outcome client_failure = {0}, server_failure = {0};
    ucp_ep_h client = dial(sender, address, &client_failure), server;
    ucp_ep_attr_t attr = {.field_mask =
                              UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(client, &attr));
    PROGRESS_UNTIL(knocking);
    ucp_conn_request_attr_t caller = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    OK(ucp_conn_request_query(knocking, &caller));
    CHECK(((struct sockaddr_in *)&caller.client_address)->sin_addr.s_addr == htonl(CALLER));
    CHECK(port_of(&attr.local_sockaddr) == port_of(&caller.client_address));
    CHECK(port_of(&attr.remote_sockaddr) == address->sin_port);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .conn_request = knocking,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .user_data = &server_failure,
        .err_handler = {record_failure, &accepted}};
    OK(ucp_ep_create(receiver, &params, &server));
    /* The user data takes the place of the handler's argument. */
    params.field_mask = UCP_EP_PARAM_FIELD_USER_DATA | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    OK(await(ucp_ep_modify_nb(server, &params)));

    for (size_t i = 2; i < COUNT(sizes); i++) {
        bytes_arrive_in_order(client, server, sizes[i]);
        bytes_arrive_in_order(server, client, sizes[i]);
    }
    a_receive_takes_whole_elements(client, server, &server_failure);

    OK(ucp_ep_query(server, &attr));
    CHECK(port_of(&attr.local_sockaddr) == address->sin_port);
    CHECK(port_of(&attr.remote_sockaddr) == port_of(&caller.client_address));
    CHECK(holds_port(port_of(&caller.client_address)));

    char byte;
    size_t length;
    void *starved = ucp_stream_recv_nbx(server, &byte, 1, &length, &plain);
    OK(await(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));
    PROGRESS_UNTIL(server_failure.calls);
    CHECK(!holds_port(port_of(&caller.client_address)));
    CHECK(await(starved) < 0 && await(ucp_tag_send_nbx(server, &byte, 1, 0, &plain)) < 0);
    await(ucp_ep_close_nb(server, UCP_EP_CLOSE_MODE_FORCE));
    CHECK(server_failure.calls == 1 && server_failure.status == UCS_ERR_CONNECTION_RESET);
    CHECK(client_failure.calls == 0);
}

static void rejected_connection(ucp_listener_h listener, struct sockaddr_in *address)
{
    ucp_worker_h worker;
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID,
                                        .client_id = 77};
    OK(ucp_worker_create(context, &params, &worker));
    struct outcome failure = {0};
    ucp_ep_h client = dial(worker, address, &failure);
    while (!knocking)
        ucp_worker_progress(worker), progress();
    ucp_conn_request_attr_t caller = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    CHECK(ucp_conn_request_query(knocking, &caller) == UCS_OK && caller.client_id == 77);
    OK(ucp_listener_reject(listener, knocking));
    while (!failure.calls)
        ucp_worker_progress(worker), progress();
    CHECK(failure.status == UCS_ERR_REJECTED);
    ucp_ep_destroy(client);
    ucp_worker_destroy(worker);
}

static void endpoints_without_loopback_pair_up(void)
{
    ucp_ep_h own_peer = connect_workers(sender, sender);
    bytes_arrive_in_order(own_peer, own_peer, 100);

    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(sender, &attr));
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS,
        .address = attr.address,
        .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h ends[6];
    for (size_t i = 0; i < 4; i++)
        OK(ucp_ep_create(sender, &params, &ends[i]));
    for (size_t i = 0; i < 4; i++)
        bytes_arrive_in_order(ends[3 - i], ends[(3 - i) ^ 1], 100);

    /* One may send before the other exists. */
    char in[3];
    size_t length;
    OK(ucp_ep_create(sender, &params, &ends[4]));
    OK(await(ucp_stream_send_nbx(ends[4], "abc", 3, &plain)));
    OK(ucp_ep_create(sender, &params, &ends[5]));
    OK(await(ucp_stream_recv_nbx(ends[5], in, 3, &length, FLAGGED(UCP_STREAM_RECV_FLAG_WAITALL))));
    CHECK(!memcmp(in, "abc", 3));
    for (size_t i = 0; i < COUNT(ends); i++)
        OK(await(ucp_ep_close_nbx(ends[i], &plain)));
    ucp_worker_release_address(sender, attr.address);
}

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_h listener, second;
    set_up(UCS_THREAD_MODE_SINGLE);
    OK(listen_on(&address, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &listener));
    CHECK(listen_on(&address, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &second) == UCS_ERR_BUSY);
    accepted_connection(&address);
    rejected_connection(listener, &address);
    ucp_listener_destroy(listener);
    /* Its old connections linger in the kernel. */
    OK(listen_on(&address, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &listener));
    ucp_listener_destroy(listener);

    struct outcome failure = {0};
    address.sin_port = 0;
    OK(listen_on(&address, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, &listener));
    ucp_ep_h client = dial(sender, &address, &failure);
    PROGRESS_UNTIL(accepted);
    ucp_listener_destroy(listener);
    bytes_arrive_in_order(client, accepted, 100);

    /* Endpoints that two workers made to each other are the two ends of one stream. */
    ucp_ep_h back = connect_workers(receiver, sender);
    bytes_arrive_in_order(ep, back, 100);
    bytes_arrive_in_order(back, ep, 100);
    endpoints_without_loopback_pair_up();
    return tear_down();
}
