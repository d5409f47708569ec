/* What the machine can do with no library: a bare cache line and a bare, polled socket. */
#include "bench.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <unistd.h>

void line_latency(size_t iterations)
{
    while (iterations--) {
        while (atomic_load_explicit(&board->line, memory_order_acquire) != self.sequence + self.rank)
            ;
        atomic_store_explicit(&board->line, self.sequence + self.rank + 1, memory_order_release);
        self.sequence += 2;
    }
}

/* Called before the fork, so that each side inherits its end. */
void open_sockets(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    const int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0);
    board->sockets[LEADER] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, name, length) || listen(listener, 1) || getsockname(listener, name, &length) ||
        connect(board->sockets[LEADER], name, length))
        fail("cannot connect over loopback: %s", strerror(errno));
    board->sockets[FOLLOWER] = accept(listener, NULL, NULL);
    for (int rank = LEADER; rank <= FOLLOWER; rank++)
        if (setsockopt(board->sockets[rank], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on))
            fail("cannot set TCP_NODELAY: %s", strerror(errno));
    close(listener);
}

static size_t moved(ssize_t result)
{
    if (result > 0)
        return result;
    if (result == 0 || errno != EAGAIN)
        fail("the socket broke: %s", result ? strerror(errno) : "end of stream");
    return 0;
}

static void write_all(const char *bytes, size_t length)
{
    for (size_t done = 0; done < length;)
        done += moved(send(board->sockets[self.rank], bytes + done, length - done, MSG_DONTWAIT));
}

static void read_all(char *bytes, size_t length)
{
    for (size_t done = 0; done < length;)
        done += moved(recv(board->sockets[self.rank], bytes + done, length - done, MSG_DONTWAIT));
}

void socket_latency(size_t iterations)
{
    while (iterations--) {
        uint64_t number = ++self.sequence;
        if (self.rank == LEADER)
            write_all(stamp(outgoing(0), number), options.size);
        read_all(incoming(0), options.size);
        check(incoming(0), number);
        if (self.rank == FOLLOWER)
            write_all(stamp(outgoing(0), number), options.size);
    }
}

/* A whole window is handed to the kernel at once. */
void socket_bandwidth(size_t iterations)
{
    const size_t length = (options.window - 1) * self.stride + options.size;
    char ack = 0;
    while (iterations--) {
        if (self.rank == LEADER) {
            for (size_t slot = 0; slot < options.window; slot++)
                stamp(outgoing(slot), ++self.sequence);
            write_all(self.outbox, length);
            read_all(&ack, 1);
        } else {
            read_all(self.inbox, length);
            for (size_t slot = 0; slot < options.window; slot++)
                check(incoming(slot), ++self.sequence);
            write_all(&ack, 1);
        }
    }
}
