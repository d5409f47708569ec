/* The command line, the processes and the timing loop. */
#include "bench.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define TAG UCP_FEATURE_TAG
#define AM UCP_FEATURE_AM
#define RMA UCP_FEATURE_RMA
#define ATOMICS UCP_FEATURE_AMO64
#define PING_PONG (ROUND_TRIP | FILLS_LEADER | FILLS_FOLLOWER)
#define STREAM (WINDOWED | FILLS_FOLLOWER)

static const struct benchmark BENCHMARKS[] = {
    {"tag_lat", "tagged ping-pong, one way", TAG, PING_PONG, .iterate = tag_latency},
    {"tag_bw", "windows of tagged messages", TAG, STREAM, .iterate = tag_bandwidth},
    {"wait_lat", "the ping-pong, in ucp_worker_wait", TAG | UCP_FEATURE_WAKEUP, PING_PONG, .iterate = waiting_latency},
    {"iov_lat", "the ping-pong, in runs of 8 bytes", TAG, PING_PONG, .iterate = iov_latency},
    {"am_lat", "active-message ping-pong", AM, PING_PONG, am_prepare, .iterate = am_latency},
    {"am_bw", "windows of active messages", AM, STREAM, am_prepare, .iterate = am_bandwidth},
    {"put_lat", "put ping-pong, polling memory", RMA, PING_PONG, .iterate = put_latency},
    {"put_bw", "windows of puts, each flushed", RMA, STREAM, .iterate = put_bandwidth},
    {"flush_bw", "windows of puts that each have a flush", RMA, STREAM, .iterate = flush_bandwidth},
    {"get_lat", "one get at a time", RMA, FILLS_LEADER, .iterate = get},
    {"get_bw", "windows of gets", RMA, WINDOWED | FILLS_LEADER, .iterate = get},
    {"atomic_lat", "one fetch-and-add at a time", ATOMICS, 0, .iterate = fetch_add},
    {"atomic_bw", "windows of adds, each flushed", ATOMICS, WINDOWED, .iterate = add},
    {"match_posted", "any-source receives, hit last first", TAG, DEEP, .iterate = match_posted},
    {"match_unexpected", "arrivals, received last first", TAG, DEEP, .iterate = match_unexpected},
    {"sleeping_sender", "until a sleeper's message arrives", TAG, 0, .run = sleeping_sender},
    {"computing_sender", "until its last of three arrives", TAG, 0, .run = computing_sender},
    {"idle_cpu", "the part of a core that a sleeper uses", TAG, 0, .run = idle_cpu},
    {"senders", "many into one; the slowest's share", TAG, MANY_SENDERS, .run = many_senders},
    {"endpoints", "creating an endpoint", TAG, 0, .run = endpoints},
    {"short_path", "send and receive on one thread", TAG, ALONE, .run = short_path},
    {"line_lat", "floor: a bare cache line", 0, ROUND_TRIP, .iterate = line_latency},
    {"socket_lat", "floor: a bare socket", 0, PING_PONG, open_sockets, .iterate = socket_latency},
    {"socket_bw", "floor: a write a window", 0, STREAM, open_sockets, .iterate = socket_bandwidth},
    {0},
};

enum { BATCHES = 25, SHORT_BATCHES = 200, PATIENCE_SECONDS = 30, DEFAULT_WINDOW = 64, WINDOW_BYTES = 4 << 20 };

struct options options = {.size = 8, .depth = 10000, .senders = 16, .seconds = 0.1};
struct board *board;

static _Noreturn void usage(void)
{
    fputs("usage: LD_LIBRARY_PATH=LIBRARY_DIR ucp_bench CASE [OPTION]...\n\n", stderr);
    for (const struct benchmark *each = BENCHMARKS; each->name; each++)
        fprintf(stderr, "  %-18s%s\n", each->name, each->meaning);
    fputs("\n  -x NAME      transport: shm, tcp, rc or ud (shm)\n"
          "  -s SIZE      message size, such as 8, 4k or 1m (8)\n"
          "  -t SECONDS   time to measure for (0.1)\n"
          "  -n COUNT     measure this many iterations instead\n"
          "  -w COUNT     window (64, or as many as fit in 4 MiB)\n"
          "  -u           let each tagged message arrive before its receive is posted\n"
          "  -r           the receiver reads every byte, not only both ends\n"
          "  -m           report the median of 200 batches, each of -n iterations\n"
          "  -T           measure again whenever each process can read a byte of input\n"
          "  -o           one-sided cases use the program's memory, not the library's\n"
          "  -N           puts and gets take no request, and end with a flush, as MPI's do\n"
          "  -P           with -N, progress follows each, as in Open MPI after the first 1000\n"
          "  -g MICROS    the target of accesses computes so long after each call of progress\n"
          "  -G MICROS    so does the origin of gets\n"
          "  -a BYTES     offset of the receive buffers from a page boundary (0)\n"
          "  -d COUNT     depth of the matching queue, or number of endpoints (10000)\n"
          "  -i COUNT     idle connected peers (0)\n"
          "  -p COUNT     senders (16)\n"
          "  -c A,B       the two CPUs (the first two allowed)\n"
          "  -1           both processes on one CPU\n"
          "  -C           first each process computes while the other waits\n"
          "  -S           a second thread spins on progress on the leader's CPU\n"
          "  -V           print the library's version and path, and run no case\n",
          stderr);
    exit(2);
}

static size_t parse_size(const char *text)
{
    static const char UNITS[] = "kKmMgG";
    char *end;
    size_t value = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(UNITS, *end) : NULL;
    if (end == text || *text == '-' || (*end && !unit))
        fail("'%s' is not a number", text);
    return unit ? value << 10 * (1 + (unit - UNITS) / 2) : value;
}

static void choose_transport(const char *name)
{
    const bool is_shm = strcmp(name, "shm") == 0, is_rdma = !is_shm && strcmp(name, "tcp") != 0;
    char list[16];
    if (is_rdma && strcmp(name, "rc") != 0 && strcmp(name, "ud") != 0)
        fail("the transport is shm, tcp, rc or ud, not '%s'", name);
    snprintf(list, sizeof list, "%s,self", is_shm ? "sm" : name);
    setenv("UCX_TLS", list, 1);
    if (!is_rdma)
        setenv("UCX_NET_DEVICES", "lo", 1);
}

static void choose_cpus(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        fail("cannot read the affinity: %s", strerror(errno));
    for (int cpu = 0, found = 0; cpu < CPU_SETSIZE && found < 2; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            options.cpus[FOLLOWER] = options.cpus[found++] = cpu;
}

static _Noreturn void print_library(void)
{
    unsigned major, minor, release;
    Dl_info library;
    ucp_get_version(&major, &minor, &release);
    if (!dladdr(dlsym(RTLD_DEFAULT, "ucp_worker_progress"), &library))
        fail("cannot tell which library is loaded");
    printf("%u.%u %s\n", major, minor, library.dli_fname);
    exit(0);
}

static const struct benchmark *parse_arguments(int count, char **arguments)
{
    const char *transport = "shm";
    choose_cpus();
    for (int flag; (flag = getopt(count, arguments, "x:s:t:n:w:urmoNPg:G:a:d:i:p:c:1CSTV")) != -1;) {
        switch (flag) {
        case 'x': transport = optarg; break;
        case 's': options.size = parse_size(optarg); break;
        case 't': options.seconds = atof(optarg); break;
        case 'n': options.iterations = parse_size(optarg); break;
        case 'w': options.window = parse_size(optarg); break;
        case 'u': options.unexpected = true; break;
        case 'r': options.read_all = true; break;
        case 'm': options.median = true; break;
        case 'o': options.own_memory = true; break;
        case 'N': options.no_requests = true; break;
        case 'P': options.alternates = true; break;
        case 'g': options.gaps[FOLLOWER] = atof(optarg) * 1e-6; break;
        case 'G': options.gaps[LEADER] = atof(optarg) * 1e-6; break;
        case 'a': options.misalignment = parse_size(optarg); break;
        case 'd': options.depth = parse_size(optarg); break;
        case 'i': options.idle_peers = parse_size(optarg); break;
        case 'p': options.senders = parse_size(optarg); break;
        case '1': options.cpus[FOLLOWER] = options.cpus[LEADER]; break;
        case 'C': options.computes_first = true; break;
        case 'S': options.spinner = true; break;
        case 'T': options.takes_turns = true; break;
        case 'c':
            if (sscanf(optarg, "%d,%d", &options.cpus[LEADER], &options.cpus[FOLLOWER]) != 2)
                usage();
            break;
        case 'V': print_library();
        default: usage();
        }
    }
    choose_transport(transport);
    if (!options.size || !options.depth || !options.senders || options.seconds <= 0)
        fail("the size, depth, senders and time must be positive");
    if (options.window > MAX_WINDOW || options.senders >= MAX_PROCESSES)
        fail("the limits are a window of %d and %d senders", MAX_WINDOW, MAX_PROCESSES - 1);
    for (const struct benchmark *each = BENCHMARKS; each->name && optind == count - 1; each++)
        if (strcmp(each->name, arguments[optind]) == 0)
            return each;
    usage();
}

static void choose_window(const struct benchmark *benchmark)
{
    const size_t fitting = WINDOW_BYTES / options.size;
    if (!(benchmark->traits & WINDOWED))
        options.window = 1;
    else if (!options.window)
        options.window = fitting > DEFAULT_WINDOW ? DEFAULT_WINDOW : fitting ? fitting : 1;
}

/* Runs the number of iterations on the board, and returns the seconds that they took. */
static double run_batch(const struct benchmark *benchmark)
{
    const bool filled = benchmark->traits & (self.rank == LEADER ? FILLS_LEADER : FILLS_FOLLOWER);
    if (filled)
        spoil_inbox();
    const struct watch watch = start_watch();
    barrier();
    const size_t iterations = board->iterations;
    if (!iterations) {
        barrier();
        return -1;
    }
    const double start = now();
    benchmark->iterate(iterations);
    const double elapsed = now() - start;
    board->is_disturbed[self.rank] = was_disturbed(watch);
    barrier();
    if (filled)
        check_inbox();
    return elapsed;
}

static double mean_batch(const struct benchmark *benchmark)
{
    struct batches batches = {0};
    do {
        const double took = run_batch(benchmark);
        add_batch(&batches, took, board->is_disturbed[LEADER] || board->is_disturbed[FOLLOWER]);
    } while (!options.iterations && batches.seconds < options.seconds);
    return seconds_per_batch(batches);
}

int by_value(const void *left, const void *right)
{
    const double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* An emulated guest is not told when its host takes the CPU. */
static double median_batch(const struct benchmark *benchmark)
{
    double times[SHORT_BATCHES];
    for (int batch = 0; batch < SHORT_BATCHES; batch++)
        times[batch] = run_batch(benchmark);
    qsort(times, SHORT_BATCHES, sizeof *times, by_value);
    return times[SHORT_BATCHES / 2];
}

static void renew_patience(void)
{
    alarm(PATIENCE_SECONDS + 20 * options.seconds);
}

static bool await_turn(void)
{
    char cue;
    if (!options.takes_turns)
        return false;
    alarm(0);
    fflush(stdout);
    const bool has_come = read(STDIN_FILENO, &cue, 1) == 1;
    renew_patience();
    return has_come;
}

/* The batch grows to its part of the budget during the warm-up, which touches a library's buffers. */
static void lead(const struct benchmark *benchmark)
{
    board->iterations = 1;
    const double warm = now() + options.seconds / 4;
    for (int full_batches = 0; full_batches < 2 || now() < warm;) {
        const double took = run_batch(benchmark);
        if (took > options.seconds)
            break;
        if (took < options.seconds / BATCHES / 2) {
            board->iterations *= 2;
            full_batches = 0;
        } else {
            full_batches++;
        }
    }
    const size_t iterations = options.iterations ? options.iterations : board->iterations;
    double messages = iterations;
    messages *= benchmark->traits & DEEP ? options.depth : options.window;
    messages *= benchmark->traits & ROUND_TRIP ? 2 : 1;
    do {
        board->iterations = iterations;
        if (options.takes_turns)
            run_batch(benchmark);
        const double elapsed = options.median ? median_batch(benchmark) : mean_batch(benchmark);
        board->iterations = 0;
        run_batch(benchmark);
        printf("%.2f ns, %.6f GB/s\n", elapsed * 1e9 / messages, messages * options.size / elapsed / 1e9);
    } while (await_turn());
}

static void follow(const struct benchmark *benchmark)
{
    while (run_batch(benchmark) >= 0 || await_turn())
        ;
}

/* Pinning comes first, so that the library's own threads share the CPU, as under an MPI launcher. */
static _Noreturn void be_rank(int rank, const struct benchmark *benchmark)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(options.cpus[rank != LEADER], &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        fail("cannot pin to CPU %d: %s", options.cpus[rank != LEADER], strerror(errno));
    renew_patience();
    self.rank = rank;
    if (rank > FOLLOWER && !(benchmark->traits & MANY_SENDERS))
        be_idle_peers();
    join(benchmark);
    if (options.computes_first && benchmark->features && rank <= FOLLOWER)
        compute_in_turn();
    if (benchmark->run)
        benchmark->run();
    else if (rank == LEADER)
        lead(benchmark);
    else
        follow(benchmark);
    fflush(stdout);
    /* The others stay until the leader is done, so that it never meets a dead peer. */
    while (rank != LEADER)
        pause();
    _exit(0);
}

/* Only the leader ends of its own accord, so the first exit decides the outcome. */
static int supervise(const struct benchmark *benchmark, int count)
{
    pid_t children[MAX_PROCESSES];
    for (int rank = 0; rank < count; rank++) {
        if ((children[rank] = fork()) < 0)
            fail("cannot fork: %s", strerror(errno));
        if (children[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            prctl(PR_SET_PTRACER, getppid()); /* Lets siblings use cross-memory attach under Yama. */
            be_rank(rank, benchmark);
        }
    }
    int status;
    const pid_t first = wait(&status);
    for (int rank = 0; rank < count; rank++)
        if (children[rank] != first)
            kill(children[rank], SIGKILL);
    while (wait(NULL) > 0)
        ;
    if (WIFSIGNALED(status))
        fail("%s", WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status)));
    return WEXITSTATUS(status);
}

int main(int count, char **arguments)
{
    const struct benchmark *benchmark = parse_arguments(count, arguments);
    choose_window(benchmark);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        fail("cannot map the board: %s", strerror(errno));
    if (!benchmark->features && benchmark->prepare)
        benchmark->prepare();
    if (benchmark->traits & ALONE)
        be_rank(LEADER, benchmark);
    if (benchmark->traits & MANY_SENDERS)
        return supervise(benchmark, 1 + options.senders);
    return supervise(benchmark, options.idle_peers ? 3 : 2);
}
