/* Versions, settings, attributes, printed descriptions, and calls that must be refused. */
#define _DEFAULT_SOURCE
#include "fixture.h"
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static char printed[1 << 14];

#define PRINTS(call, text)                                   \
    do {                                                     \
        FILE *stream = fmemopen(printed, sizeof printed, "w"); \
        call;                                                \
        fclose(stream);                                      \
        CHECK(strstr(printed, text));                        \
    } while (0)

static void library(void)
{
    unsigned major, minor, release;
    char text[40];
    ucp_get_version(&major, &minor, &release);
    snprintf(text, sizeof text, "%u.%u.%u", major, minor, release);
    CHECK(major == UCP_API_MAJOR && minor == UCP_API_MINOR);
    CHECK(!strcmp(text, ucp_get_version_string()));
    ucp_lib_attr_t attr = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    CHECK(ucp_lib_query(&attr) == UCS_OK && attr.max_thread_level == UCS_THREAD_MODE_MULTI);
    CHECK(!strcmp(ucs_status_string(UCS_ERR_MESSAGE_TRUNCATED), "Message truncated"));
}

static void settings(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_DEVICE | UCP_FEATURE_EXPORTED_MEMH,
                                 .name = "a name that is too long to be kept whole"};
    ucp_config_t *config;
    ucp_context_h made;
    setenv("MINE_UCX_RNDV_THRESH", "8k", 1);
    OK(ucp_config_read("MINE", NULL, &config));
    PRINTS(ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG), "\nUCX_RNDV_THRESH=8K\n");
    CHECK(ucp_config_modify(config, "RNDV_THRESH", "big") == UCS_ERR_INVALID_PARAM);
    OK(ucp_config_modify(config, "CM_REUSEADDR", "y"));
    CHECK(ucp_config_modify(config, "TLS", "tpc") < 0 || ucp_init(&params, config, &made) < 0);
    OK(ucp_config_modify(config, "TLS", "tcp"));
    OK(ucp_init(&params, config, &made));
    ucp_config_release(config);

    /* Open MPI finds its transports by scanning for lines of this shape. */
    char transport[32], device[32];
    PRINTS(ucp_context_print_info(made, stream), "resource");
    const char *line = strstr(printed, "resource");
    CHECK(sscanf(line, "resource %*d : md %*d dev %*d flags -- %31[^/]/%31s", transport, device) == 2);
    CHECK(!strcmp(transport, "tcp") && !strcmp(device, "lo"));

    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_REQUEST_SIZE |
                                             UCP_ATTR_FIELD_MEMORY_TYPES,
                               .device_counter_size = 99};
    OK(ucp_context_query(made, &attr));
    CHECK(strlen(attr.name) == UCP_ENTITY_NAME_MAX - 1 && !strncmp(attr.name, params.name, 31));
    CHECK(attr.request_size % 16 == 0 && attr.memory_types == 1 && attr.device_counter_size == 99);
    ucp_cleanup(made);
}

static uint64_t worker_id(ucp_worker_h worker, uint32_t flags)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                            UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                              .address_flags = flags};
    CHECK(ucp_worker_query(worker, &attr) == UCS_OK && attr.address_length <= 112);
    /* MPICH 5 reads this much, whatever the length. */
    CHECK(((char *)attr.address)[4095] == 0);
    ucp_worker_address_attr_t about = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_address_query(attr.address, &about));
    ucp_worker_release_address(worker, attr.address);
    return about.worker_uid;
}

static double estimate(size_t size)
{
    const ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t attr = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    OK(ucp_ep_evaluate_perf(ep, &param, &attr));
    return attr.estimated_time;
}

static void descriptions(void)
{
    CHECK(worker_id(sender, 0) == worker_id(sender, UCP_WORKER_ADDRESS_FLAG_NET_ONLY));
    CHECK(worker_id(sender, 0) != worker_id(receiver, 0));
    CHECK(0 < estimate(8) && estimate(8) < estimate(1 << 20));

    const char *transport = getenv("UCX_TLS");
    ucp_transport_entry_t entries[4];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS | UCP_EP_ATTR_FIELD_NAME,
                          .transports = {entries, COUNT(entries), sizeof entries[0]}};
    CHECK(transport);
    const char *in_ucx = strcmp(transport, "shm") ? transport : "posix";
    const ucp_ep_h used_or_not[] = {ep, connect_workers(sender, receiver)};
    for (size_t i = 0; i < COUNT(used_or_not); i++) {
        CHECK(ucp_ep_query(used_or_not[i], &attr) == UCS_OK && *attr.name);
        CHECK(attr.transports.num_entries == 1 && !strcmp(entries[0].transport_name, in_ucx));
    }
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    CHECK(ucp_ep_query(ep, &attr) == UCS_ERR_NOT_CONNECTED);
    PRINTS(ucp_ep_print_info(ep, stream), transport);
    PRINTS(ucp_worker_print_info(sender, stream), transport);
    PRINTS(ucp_mem_print_info("1M", context, stream), "1048576 bytes");
}

static void refusals(void)
{
    char junk[1024];
    ucp_ep_h no_ep;
    ucp_mem_h no_memory;
    ucp_rkey_h no_key;
    ucp_context_h no_context;
    fill(junk, sizeof junk, 3);
    ucp_ep_params_t params = {.address = (ucp_address_t *)junk};
    CHECK(ucp_ep_create(sender, &params, &no_ep) == UCS_ERR_INVALID_PARAM);
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    CHECK(ucp_ep_create(sender, &params, &no_ep) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_ep_rkey_unpack(ep, junk, &no_key) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_init(&(ucp_params_t){0}, NULL, &no_context) == UCS_ERR_INVALID_PARAM);

    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = junk,
                                .length = sizeof junk,
                                .memory_type = UCS_MEMORY_TYPE_CUDA,
                                .exported_memh_buffer = junk};
    CHECK(ucp_mem_map(context, &map, &no_memory) == UCS_ERR_INVALID_PARAM);
    map.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    CHECK(ucp_mem_map(context, &map, &no_memory) == UCS_ERR_UNSUPPORTED);
    map.field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
    CHECK(ucp_mem_map(context, &map, &no_memory) == UCS_ERR_UNSUPPORTED);

    const ucp_request_param_t gpu = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                     .memory_type = UCS_MEMORY_TYPE_CUDA};
    const ucp_request_param_t *huge = TYPED(ucp_dt_make_contig(1 << 20));
    CHECK(await(ucp_tag_send_nbx(ep, junk, 8, 0, &gpu)) == UCS_ERR_UNSUPPORTED);
    CHECK(await(ucp_tag_send_nbx(ep, junk, 8, 0, TYPED(UCP_DATATYPE_STRIDED))) == UCS_ERR_UNSUPPORTED);
    CHECK(await(ucp_tag_send_nbx(ep, junk, SIZE_MAX / 2, 0, huge)) == UCS_ERR_INVALID_PARAM);
    round_trip();
}

/* These have no header here. */
ucs_status_t uct_query_components(void **components, unsigned *count);
ucs_status_t uct_md_open(void *component, const char *name, const void *config, void **md);
void *ucs_mpool_get(void *pool);
ucs_status_t ucm_test_events(int events), ucm_test_external_events(int events);
ucs_status_t ucs_str_to_memunits(const char *text, size_t *bytes);
ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, void *info);
ucs_status_t ucp_device_local_mem_list_create(const void *params, void **list);
void ucs_log_dispatch(const char *file, unsigned line, const char *function, int level, void *component,
                      const char *format, ...);
void ucs_fatal_error_format(const char *file, unsigned line, const char *function, const char *format, ...);
ucs_status_t ucs_global_opts_set_value(const char *name, const char *value);
void *ucs_malloc(size_t size, const char *name), ucs_free(void *memory), ucs_debug_disable_signals(void);
extern int ucs_global_opts[];

static void a_clients_log_goes_to_standard_output(void)
{
    FILE *log = tmpfile();
    const int usual = dup(STDOUT_FILENO);
    dup2(fileno(log), STDOUT_FILENO);
    ucs_log_dispatch("a.c", 7, "f", 2, NULL, "%d %s %.1f %lu %c %x %*d %.2f %s", -1, "two", 3.5, 4ul, '5', 6, 2, 7, 8.25, "nine");
    ucs_log_dispatch("a.c", 8, "f", 9, NULL, "%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%s", 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, "");
    if (fork() == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        ucs_fatal_error_format("a.c", 9, "f", "%s has failed", "an assertion");
        _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    dup2(usual, STDOUT_FILENO);
    rewind(log);
    CHECK(fgets(printed, sizeof printed, log) && !strcmp(printed, "a.c:7: warning: -1 two 3.5 4 5 6  7 8.25 nine\n"));
    CHECK(fgets(printed, sizeof printed, log) && strstr(printed, "a.c:8: trace: %d%d"));
    CHECK(fgets(printed, sizeof printed, log) && !strcmp(printed, "a.c:9: fatal: an assertion has failed\n"));
    fclose(log);
}

static void companions(void)
{
    void *made = &made;
    unsigned count = 1;
    size_t bytes;
    CHECK(uct_query_components(&made, &count) == UCS_OK && count == 0);
    CHECK(uct_md_open(NULL, "mlx5_0", NULL, &made) == UCS_ERR_UNSUPPORTED && !ucs_mpool_get(NULL));
    CHECK(ucm_test_events(1 << 17) == UCS_OK && ucm_test_external_events(1 << 17) == UCS_OK);
    CHECK(ucs_str_to_memunits("8k", &bytes) == UCS_OK && bytes == 8192);
    CHECK(ucp_device_local_mem_list_create(NULL, &made) == UCS_ERR_UNSUPPORTED);
    CHECK(ucs_memtype_cache_lookup(NULL, 0, NULL) == UCS_ERR_UNSUPPORTED);
    CHECK(ucs_global_opts[0] == 2 && ucs_global_opts_set_value("LOG_LEVEL", "info") == UCS_ERR_NO_ELEM);
    CHECK(made = ucs_malloc(8, "iov"));
    ucs_free(made);
    ucs_debug_disable_signals();
}

int main(void)
{
    library();
    companions();
    a_clients_log_goes_to_standard_output();
    settings();
    set_up(UCS_THREAD_MODE_SINGLE);
    round_trip();
    descriptions();
    refusals();
    return tear_down();
}
