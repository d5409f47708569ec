/* Two connected workers in one process, and ways to wait for them. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "../check.h"
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)
#define PROGRESS_UNTIL(condition) \
    while (!(condition))          \
    progress()
#define BYTES ucp_dt_make_contig(1)
#define EXACT ((ucp_tag_t)-1)

/* From empty to rendezvous. */
static const size_t sizes[] = {0, 1, 8, 100, 5000, 70001, (1 << 20) + 3};
static const ucp_request_param_t plain = {.op_attr_mask = 0};

/* What a completion callback saw. It is also the client's part of each pooled request. */
struct outcome {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
    unsigned mark;
};

enum { FRESH = 0x5eed };
static _Atomic int requests_made, requests_cleaned;
static ucp_context_h context;
static ucp_worker_h sender, receiver;
static ucp_ep_h ep;

static inline void init_request(void *request)
{
    *(struct outcome *)request = (struct outcome){.mark = FRESH};
    requests_made++;
}

static inline void clean_request(void *request)
{
    CHECK(((struct outcome *)request)->mark == FRESH);
    requests_cleaned++;
}

static inline void record(void *request, ucs_status_t status, void *outcome)
{
    CHECK(request);
    ((struct outcome *)outcome)->calls++;
    ((struct outcome *)outcome)->status = status;
}

static inline void record_length(void *request, ucs_status_t status, size_t length, void *outcome)
{
    record(request, status, outcome);
    ((struct outcome *)outcome)->info.length = length;
}

static inline void record_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                              void *outcome)
{
    record(request, status, outcome);
    ((struct outcome *)outcome)->info = *info;
}

static inline void record_failure(void *outcome, ucp_ep_h failed, ucs_status_t status)
{
    record(failed, status, outcome);
}

/* A callback for the old API, which has no user data. */
static inline void record_in_request(void *request, ucs_status_t status)
{
    record(request, status, request);
}

#define CALLING(member, function, data, attributes)                                       \
    (&(ucp_request_param_t){                                                              \
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | (attributes), \
        .cb.member = (function),                                                          \
        .user_data = (data)})
#define FLAGGED(value) \
    (&(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = (value)})
#define TYPED(type) \
    (&(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = (type)})

static inline void progress(void)
{
    ucp_worker_progress(sender);
    ucp_worker_progress(receiver);
}

static inline ucs_status_t await(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    PROGRESS_UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

/* Waits for a success, and calls progress on no other worker. */
static inline void await_alone(ucp_worker_h worker, void *request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    OK(await(request));
}

/* Waits for a request whose callback records in the request, and leaves it as it was made. */
static inline struct outcome await_old(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return (struct outcome){.status = UCS_PTR_STATUS(request)};
    struct outcome *mine = request;
    PROGRESS_UNTIL(mine->calls);
    struct outcome seen = *mine;
    CHECK(seen.calls == 1 && seen.mark == FRESH && ucp_request_is_completed(request));
    mine->calls = 0;
    ucp_request_free(request);
    return seen;
}

static inline ucp_worker_h make_worker(ucp_context_h owner, ucs_thread_mode_t mode)
{
    ucp_worker_h worker;
    ucp_worker_params_t params;
    /* Whatever the mask does not name is junk, as it is from real clients. */
    memset(&params, 0xa5, sizeof params);
    /* Open MPI names its flags, and leaves junk in them too. */
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
    params.thread_mode = mode;
    OK(ucp_worker_create(owner, &params, &worker));
    return worker;
}

static inline ucp_ep_h connect_workers(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(to, &address, &length));
    char *unaligned = zeroed(length + 1);
    memcpy(unaligned + 1, address, length);
    ucp_worker_release_address(to, address);

    ucp_ep_h made;
    ucp_ep_params_t params;
    memset(&params, 0xa5, sizeof params);
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = (ucp_address_t *)(unaligned + 1);
    OK(ucp_ep_create(from, &params, &made));
    free(unaligned);
    return made;
}

static inline ucp_context_h make_context(void)
{
    ucp_context_h made;
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                    UCP_FEATURE_WAKEUP | UCP_FEATURE_STREAM | UCP_FEATURE_AM,
        .request_size = sizeof(struct outcome),
        .request_init = init_request,
        .request_cleanup = clean_request};
    OK(ucp_init(&params, NULL, &made));
    return made;
}

static inline void set_up(ucs_thread_mode_t mode)
{
    context = make_context();
    sender = make_worker(context, mode);
    receiver = make_worker(context, mode);
    ep = connect_workers(sender, receiver);
}

static inline int tear_down(void)
{
    OK(await(ucp_ep_close_nbx(ep, &plain)));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
    CHECK(requests_made == requests_cleaned);
    return 0;
}

struct region {
    ucp_mem_h memh;
    ucp_rkey_h key;
    char *bytes;
    uint64_t at;
};

static inline struct region expose(void *address, size_t length, unsigned flags, unsigned prot)
{
    struct region region;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | (prot ? UCP_MEM_MAP_PARAM_FIELD_PROT : 0),
        .address = address,
        .length = length,
        .flags = flags,
        .prot = prot};
    OK(ucp_mem_map(context, &params, &region.memh));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                         UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(region.memh, &attr));
    CHECK(attr.length >= length && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    CHECK(!address || attr.address == address);
    region.bytes = attr.address;
    region.at = (uintptr_t)attr.address;

    void *packed;
    size_t size;
    OK(ucp_rkey_pack(context, region.memh, &packed, &size));
    char *unaligned = zeroed(size + 1);
    memcpy(unaligned + 1, packed, size);
    ucp_rkey_buffer_release(packed);
    CHECK(size <= 1024 && ucp_ep_rkey_unpack(ep, unaligned + 1, &region.key) == UCS_OK);
    free(unaligned);
    return region;
}

static inline void withdraw(struct region region)
{
    ucp_rkey_destroy(region.key);
    OK(ucp_mem_unmap(context, region.memh));
}

/* Returns once a message with this tag is waiting at the receiver. */
static inline void await_arrival(ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    PROGRESS_UNTIL(ucp_tag_probe_nb(receiver, tag, EXACT, 0, &info));
}

/* Sends a word and receives it, so that all tagged messages before it have arrived. */
static inline void round_trip(void)
{
    uint64_t out = 42, in = 0;
    void *receive = ucp_tag_recv_nbx(receiver, &in, 8, 0xfeed, EXACT, &plain);
    OK(await(ucp_tag_send_nbx(ep, &out, 8, 0xfeed, &plain)));
    OK(await(receive));
    CHECK(in == out);
}

#endif
