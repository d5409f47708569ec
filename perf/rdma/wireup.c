/* Many ranks on two CPUs connect to each other at once, as at the start of an MPI job. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { RANKS = 16, PEERS = RANKS - 1, MAX_ADDRESS = 2048, PATIENCE_SECONDS = 300 };
/* The application's work between endpoints, during which its peers' requests come in. */
static const double WORK_SECONDS = 100e-6;

static struct {
    atomic_int ready, done;
    char addresses[RANKS][MAX_ADDRESS];
    double creations[RANKS * PEERS], starts[RANKS], ends[RANKS];
} *board;

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "wireup: %s failed\n", what);
        _exit(1);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Before the library starts, so that its own thread shares the CPU, as under an MPI launcher. */
static void pin(int rank)
{
    cpu_set_t allowed, chosen;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    require(CPU_COUNT(&allowed) >= 2, "finding two CPUs");
    CPU_ZERO(&chosen);
    for (int cpu = 0, found = 0; CPU_COUNT(&chosen) == 0; cpu++)
        if (CPU_ISSET(cpu, &allowed) && found++ == rank % 2)
            CPU_SET(cpu, &chosen);
    require(sched_setaffinity(0, sizeof chosen, &chosen) == 0, "sched_setaffinity");
}

static ucp_worker_h start_worker(int rank)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t defaults = {0};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t length;
    require(ucp_init(&params, NULL, &context) == UCS_OK, "ucp_init");
    require(ucp_worker_create(context, &defaults, &worker) == UCS_OK, "ucp_worker_create");
    require(ucp_worker_get_address(worker, &address, &length) == UCS_OK && length <= MAX_ADDRESS,
            "ucp_worker_get_address");
    memcpy(board->addresses[rank], address, length);
    return worker;
}

/* Yields, as MPI libraries do when they know that cores are shared. */
static void progress(ucp_worker_h worker)
{
    if (!ucp_worker_progress(worker))
        sched_yield();
}

static void finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        progress(worker);
    require(UCS_PTR_IS_PTR(request) ? ucp_request_check_status(request) == UCS_OK : !request,
            "a message");
}

static _Noreturn void be_rank(int rank)
{
    const ucp_request_param_t defaults = {0};
    ucs_status_ptr_t sends[PEERS];
    pin(rank);
    ucp_worker_h worker = start_worker(rank);
    for (board->ready++; board->ready < RANKS;)
        usleep(20000);

    board->starts[rank] = now();
    for (int i = 0; i < PEERS; i++) {
        const void *address = board->addresses[(rank + 1 + i) % RANKS];
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        ucp_ep_h endpoint;
        for (const double until = now() + WORK_SECONDS; now() < until;)
            ;
        const double start = now();
        require(ucp_ep_create(worker, &to, &endpoint) == UCS_OK, "ucp_ep_create");
        board->creations[rank * PEERS + i] = now() - start;
        sends[i] = ucp_tag_send_nbx(endpoint, &rank, sizeof rank, rank, &defaults);
    }
    for (int i = 0; i < PEERS; i++) {
        int peer = (rank + 1 + i) % RANKS, greeting = -1;
        finish(worker, ucp_tag_recv_nbx(worker, &greeting, sizeof greeting, peer, -1, &defaults));
        require(greeting == peer, "checking a message");
        finish(worker, sends[i]);
    }
    board->ends[rank] = now();
    for (board->done++; board->done < RANKS;)
        progress(worker);
    _exit(0);
}

static int ascending(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

static double percentile(double *values, size_t count, size_t rank)
{
    qsort(values, count, sizeof *values, ascending);
    return values[(count - 1) * rank / 100];
}

int main(void)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(board != MAP_FAILED, "mmap");
    alarm(PATIENCE_SECONDS);
    for (int rank = 0; rank < RANKS; rank++) {
        const pid_t child = fork();
        require(child >= 0, "fork");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            be_rank(rank);
        }
    }
    for (int status; wait(&status) > 0;)
        require(status == 0, "a rank");
    printf("ucp_ep_create: median %.0f us, p99 %.0f us, longest %.0f us; all connected in %.0f ms\n",
           1e6 * percentile(board->creations, RANKS * PEERS, 50),
           1e6 * percentile(board->creations, RANKS * PEERS, 99),
           1e6 * percentile(board->creations, RANKS * PEERS, 100),
           1e3 * (percentile(board->ends, RANKS, 100) - percentile(board->starts, RANKS, 0)));
}
