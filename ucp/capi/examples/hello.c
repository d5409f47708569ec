/* A process forks, and the parent sends the child a tagged message.
 *
 *     cc hello.c -o hello $(pkg-config --cflags --libs ferrule) && ./hello
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { GREETING = 7 };
static const ucp_request_param_t defaults = {.op_attr_mask = 0};

static void check(ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "hello: %s\n", ucs_status_string(status));
        exit(1);
    }
}

/* A call returns null if it is done, an error, or a request that progress completes. */
static void finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    check(status);
}

static void receive_greeting(ucp_worker_h worker, int parent)
{
    ucp_address_t *address;
    size_t length;
    check(ucp_worker_get_address(worker, &address, &length));
    check(write(parent, address, length) > 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    ucp_worker_release_address(worker, address);

    char text[64] = "";
    const ucp_tag_t every_bit = (ucp_tag_t)-1;
    finish(worker, ucp_tag_recv_nbx(worker, text, sizeof text - 1, GREETING, every_bit, &defaults));
    puts(text);
}

static void send_greeting(ucp_worker_h worker, int child)
{
    char address[4096];
    check(read(child, address, sizeof address) > 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                  .address = (const ucp_address_t *)address};
    ucp_ep_h ep;
    check(ucp_ep_create(worker, &peer, &ep));

    const char text[] = "Hello from Ferrule";
    finish(worker, ucp_tag_send_nbx(ep, text, sizeof text, GREETING, &defaults));
    finish(worker, ucp_ep_close_nbx(ep, &defaults));
}

int main(void)
{
    /* A worker's address can travel by any means. Here that is a socket. */
    int sockets[2];
    check(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    const pid_t child = fork();
    check(child >= 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    close(sockets[child ? 1 : 0]);

    const ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    const ucp_worker_params_t defaults = {.field_mask = 0};
    ucp_worker_h worker;
    check(ucp_init(&wanted, NULL, &context));
    check(ucp_worker_create(context, &defaults, &worker));
    if (child)
        send_greeting(worker, sockets[0]);
    else
        receive_greeting(worker, sockets[1]);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);

    int status = 0;
    return child && (waitpid(child, &status, 0) != child || status != 0);
}
