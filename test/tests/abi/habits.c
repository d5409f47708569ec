/* What programs do to their own process, and the library must bear. Each habit has a child to itself. */
#define _GNU_SOURCE
#include "fixture.h"
#include <fcntl.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* As large as Fortran's threadprivate arrays can be. Each thread's stack has to hold it. */
static _Thread_local volatile char private_data[4 << 20];

static void communicate(void)
{
    set_up(UCS_THREAD_MODE_SINGLE);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *out = patterned(sizes[i], i), *in = zeroed(sizes[i]);
        void *receive = ucp_tag_recv_nbx(receiver, in, sizes[i], 1, EXACT, &plain);
        OK(await(ucp_tag_send_nbx(ep, out, sizes[i], 1, &plain)));
        OK(await(receive));
        CHECK(matches(in, sizes[i], i));
        free(out), free(in);
    }
}

static void trapping_floating_point_exceptions(void)
{
    const int trapped = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
    setenv("UCX_RCACHE_MAX_SIZE", "inf", 1);
    feenableexcept(trapped);
    const int before = fegetexcept();
    communicate();
    CHECK(fegetexcept() == before && !fetestexcept(trapped));
}

static void closing_the_standard_streams(void)
{
    const int errors = dup(2);
    for (int fd = 0; fd < 3; fd++)
        close(fd);
    communicate();
    expose(NULL, 4096, UCP_MEM_MAP_ALLOCATE, 0);
    int taken = 0;
    for (int fd = 0; fd < 3; fd++)
        taken += fcntl(fd, F_GETFD) >= 0;
    dup2(errors, 2);
    CHECK(!taken);
}

static void logging_into_a_broken_pipe(void)
{
    int ends[2];
    ucp_ep_h none;
    signal(SIGPIPE, SIG_DFL);
    communicate();
    CHECK(pipe(ends) == 0 && dup2(ends[1], 2) == 2 && close(ends[0]) == 0);
    CHECK(ucp_ep_create(sender, &(ucp_ep_params_t){.field_mask = 0}, &none) < 0);
}

static void *communicate_on_a_thread(void *nothing)
{
    communicate();
    tear_down();
    return nothing;
}

static void calling_from_a_small_stack(void)
{
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    CHECK(pthread_attr_setstacksize(&small, sizeof private_data + (48 << 10)) == 0);
    CHECK(pthread_create(&thread, &small, communicate_on_a_thread, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
}

static _Atomic int faults;

/* It needs more stack than a thread would have left beside the private data. */
static void allow_the_write(int number, siginfo_t *fault, void *state)
{
    (void)number, (void)state;
    volatile char room[256 << 10];
    for (size_t at = sizeof room; at > 0; at -= 1024)
        room[at - 1] = private_data[at];
    mprotect((void *)((uintptr_t)fault->si_addr & -(uintptr_t)getpagesize()), 1, PROT_READ | PROT_WRITE);
    faults++;
}

static void tracking_writes_by_faults(void)
{
    communicate();
    char *in = mmap(NULL, 8, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = allow_the_write, .sa_flags = SA_SIGINFO}, NULL);
    void *receive = ucp_tag_recv_nbx(receiver, in, 8, 1, EXACT, &plain);
    await_alone(sender, ucp_tag_send_nbx(ep, "tracked", 8, 1, &plain));
    /* Only the async thread can write it. */
    while (!faults)
        ucp_worker_progress(sender);
    CHECK(await(receive) == UCS_OK && !strcmp(in, "tracked"));
}

/* The kernel refuses such pages, where a copy of the library's own would fault. */
static void tracking_long_buffers(void)
{
    communicate();
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = allow_the_write, .sa_flags = SA_SIGINFO}, NULL);
    for (size_t i = 1; i < COUNT(sizes); i++) {
        char *out = mmap(NULL, sizes[i], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        char *in = mmap(NULL, sizes[i], PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        fill(out, sizes[i], i);
        CHECK(mprotect(out, sizes[i], PROT_NONE) == 0);
        void *receive = ucp_tag_recv_nbx(receiver, in, sizes[i], 1, EXACT, &plain);
        OK(await(ucp_tag_send_nbx(ep, out, sizes[i], 1, &plain)));
        CHECK(await(receive) == UCS_OK && matches(in, sizes[i], i));
    }
}

static long resident_peak_in_kib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* A look at how much memory is left must not take 16 MiB of it. */
static void locking_all_future_memory(void)
{
    char in;
    struct rlimit lockable;
    getrlimit(RLIMIT_MEMLOCK, &lockable);
    if (lockable.rlim_cur < 1 << 20)
        fail(__FILE__, __LINE__, "this test needs a `ulimit -l` of 1024");
    communicate();
    const long before = resident_peak_in_kib();
    CHECK(mlockall(MCL_FUTURE) == 0);
    ucs_status_ptr_t request = NULL;
    for (int posted = 0; posted < 10000 && !UCS_PTR_IS_ERR(request); posted++)
        request = ucp_tag_recv_nbx(receiver, &in, 1, 1, EXACT, &plain);
    /* Without privilege, `ulimit -l` is all that is left. */
    CHECK(UCS_PTR_IS_PTR(request) || UCS_PTR_STATUS(request) == UCS_ERR_NO_MEMORY);
    CHECK(resident_peak_in_kib() - before < 12 << 10);
}

static void allocating_more_regions_than_it_has_descriptors(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}) == 0);
    set_up(UCS_THREAD_MODE_SINGLE);
    for (int count = 0; count < 300; count++)
        expose(NULL, 8, UCP_MEM_MAP_ALLOCATE, 0);
    CHECK(dup(2) >= 0);
    round_trip();
}

static void unpacking_more_keys_than_it_has_mappings(void)
{
    void *packed;
    size_t size;
    communicate();
    struct region region = expose(NULL, 8, UCP_MEM_MAP_ALLOCATE, 0);
    OK(ucp_rkey_pack(context, region.memh, &packed, &size));
    for (int count = 0; count < 70000; count++)
        OK(ucp_ep_rkey_unpack(ep, packed, &region.key));
    OK(await(ucp_put_nbx(ep, "through", 8, region.at, region.key, &plain)));
    OK(await(ucp_ep_flush_nbx(ep, &plain)));
    CHECK(!strcmp(region.bytes, "through") && mmap(NULL, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

#define BEAR(habit) bear(habit, #habit)

static int bear(void (*habit)(void), const char *name)
{
    int status;
    const pid_t child = fork();
    if (child == 0) {
        habit();
        _Exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    if (status)
        fprintf(stderr, "%s: status %#x\n", name, status);
    return status != 0;
}

int main(void)
{
    return BEAR(trapping_floating_point_exceptions) + BEAR(closing_the_standard_streams) +
           BEAR(logging_into_a_broken_pipe) + BEAR(calling_from_a_small_stack) +
           BEAR(tracking_writes_by_faults) + BEAR(tracking_long_buffers) +
           BEAR(locking_all_future_memory) +
           BEAR(allocating_more_regions_than_it_has_descriptors) +
           BEAR(unpacking_more_keys_than_it_has_mappings);
}
