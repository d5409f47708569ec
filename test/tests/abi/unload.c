/* Loads the library as a plugin would, and unloads it while a worker is still alive. */
#include "../check.h"
#include <dlfcn.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CALL(function) ((__typeof__(function) *)dlsym(library, #function))

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    for (int round = 0; round < 3; round++) {
        void *library = dlopen(argv[1], RTLD_NOW);
        CHECK(library);
        const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                     .features = UCP_FEATURE_TAG};
        ucp_context_h context;
        ucp_worker_h worker;
        CHECK(CALL(ucp_init_version)(1, 22, &params, NULL, &context) == UCS_OK);
        CHECK(CALL(ucp_worker_create)(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
        if (round != 1) {
            CALL(ucp_worker_destroy)(worker);
            CALL(ucp_cleanup)(context);
        }
        CHECK(dlclose(library) == 0);
        /* The async thread is still running the library's code, so it must still be mapped. */
        CHECK(dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
    }
    int status;
    const pid_t child = fork();
    if (child == 0)
        exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return 0;
}
