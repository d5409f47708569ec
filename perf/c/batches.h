/* Times batches, and leaves out those from which a hypervisor or another process took the CPU. */
#ifndef BATCHES_H
#define BATCHES_H

#include <stdbool.h>
#include <sys/resource.h>
#include <time.h>

static inline double read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline long count_sleeps(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nvcsw;
}

struct watch {
    long sleeps;
    double cpu, wall;
};

static inline struct watch start_watch(void)
{
    struct watch watch = {.sleeps = count_sleeps()};
    watch.cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    watch.wall = read_clock(CLOCK_MONOTONIC);
    return watch;
}

/* A library's own threads and sleeps are its costs, and no disturbance. */
static inline bool was_disturbed(struct watch since)
{
    const double wall = read_clock(CLOCK_MONOTONIC) - since.wall;
    const double cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID) - since.cpu;
    return cpu < 0.95 * wall && count_sleeps() == since.sleeps;
}

struct batches {
    double seconds, clean_seconds;
    int count, clean;
};

static inline void add_batch(struct batches *batches, double seconds, bool is_disturbed)
{
    batches->seconds += seconds;
    batches->count++;
    if (!is_disturbed) {
        batches->clean_seconds += seconds;
        batches->clean++;
    }
}

/* Where nearly all are disturbed, as when two processes share a CPU, that is the case's nature. */
static inline double seconds_per_batch(struct batches batches)
{
    return 4 * batches.clean > batches.count ? batches.clean_seconds / batches.clean
                                             : batches.seconds / batches.count;
}

#endif
