/* The library leaves its host process alone: signals, forks and descriptors. */
#define _DEFAULT_SOURCE
#include "fixture.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

enum { DESCRIPTORS = 256 };

struct signals {
    void (*handler[32])(int);
    int blocked[32];
};

static struct signals signals_now(void)
{
    struct signals now = {0};
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        CHECK(sigaction(number, NULL, &action) == 0);
        now.handler[number] = action.sa_handler;
        now.blocked[number] = sigismember(&mask, number);
    }
    return now;
}

/* SIGUSR1 would end the process if a thread of the library's had it unblocked. */
static void no_other_thread_takes_a_signal(void)
{
    sigset_t one, before;
    int taken;
    sigemptyset(&one);
    sigaddset(&one, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &one, &before);
    kill(getpid(), SIGUSR1);
    round_trip();
    CHECK(sigwait(&one, &taken) == 0 && taken == SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void just_exit(void)
{
}

static void destroy_what_was_inherited(void)
{
    ucp_ep_destroy(ep);
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
}

static void start_afresh(void)
{
    requests_made = requests_cleaned = 0;
    set_up(UCS_THREAD_MODE_SINGLE);
    round_trip();
    tear_down();
}

static void the_parent_survives_a_child_that(void (*acts)(void))
{
    int status;
    const pid_t child = fork();
    if (child == 0) {
        /* What only the parent's other threads pointed to is lost in any child. */
        VALGRIND_CLO_CHANGE("--leak-check=no");
        acts();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    round_trip();
}

int main(void)
{
    int inherited[DESCRIPTORS];
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        inherited[fd] = fcntl(fd, F_GETFD) >= 0;
    const struct signals before = signals_now();

    set_up(UCS_THREAD_MODE_SINGLE);
    round_trip();
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        CHECK(inherited[fd] || fcntl(fd, F_GETFD) != 0);
    const struct signals during = signals_now();
    no_other_thread_takes_a_signal();
    the_parent_survives_a_child_that(just_exit);
    the_parent_survives_a_child_that(destroy_what_was_inherited);
    the_parent_survives_a_child_that(start_afresh);
    tear_down();

    const struct signals after = signals_now();
    CHECK(!memcmp(&before, &during, sizeof before) && !memcmp(&before, &after, sizeof before));
    return 0;
}
