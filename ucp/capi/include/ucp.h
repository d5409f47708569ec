// Ferrule's C API, which has the ABI of UCX 1.22. Generated from the Rust source: do not edit.

#ifndef FERRULE_UCP_H
#define FERRULE_UCP_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

typedef struct ucp_config ucp_config_t;
typedef struct ucp_address ucp_address_t;
typedef struct ucp_context *ucp_context_h;
typedef struct ucp_worker *ucp_worker_h;
typedef struct ucp_ep *ucp_ep_h;
typedef struct ucp_listener *ucp_listener_h;
typedef struct ucp_conn_request *ucp_conn_request_h;
typedef struct ucp_mem *ucp_mem_h;
typedef struct ucp_rkey *ucp_rkey_h;
typedef struct ucp_recv_desc *ucp_tag_message_h;

#define UCS_BIT(index) (1ul << (index))
#define UCS_STATUS_IS_ERR(status) ((status) < 0)
#define UCS_STATUS_PTR(status) ((ucs_status_ptr_t)(intptr_t)(status))
#define UCS_PTR_IS_ERR(ptr) ((uintptr_t)(ptr) >= (uintptr_t)UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(ptr) ((ptr) != NULL && !UCS_PTR_IS_ERR(ptr))
#define UCS_PTR_RAW_STATUS(ptr) ((ucs_status_t)(intptr_t)(ptr))
#define UCS_PTR_STATUS(ptr) (UCS_PTR_IS_PTR(ptr) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(ptr))

#define UCP_VERSION(major, minor) ((major) << 24 | (minor) << 16)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)
#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_init(params, config, context_p) \
  ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p)

// The version of UCX whose ABI this is.
#define UCP_API_MAJOR 1

#define UCP_API_MINOR 22

// The size of a name, with its terminator.
#define UCP_ENTITY_NAME_MAX 32

#define UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL (1 << 0)

#define UCP_PARAM_FIELD_FEATURES (1 << 0)

#define UCP_PARAM_FIELD_REQUEST_SIZE (1 << 1)

#define UCP_PARAM_FIELD_REQUEST_INIT (1 << 2)

#define UCP_PARAM_FIELD_REQUEST_CLEANUP (1 << 3)

#define UCP_PARAM_FIELD_TAG_SENDER_MASK (1 << 4)

#define UCP_PARAM_FIELD_MT_WORKERS_SHARED (1 << 5)

#define UCP_PARAM_FIELD_ESTIMATED_NUM_EPS (1 << 6)

#define UCP_PARAM_FIELD_ESTIMATED_NUM_PPN (1 << 7)

#define UCP_PARAM_FIELD_NAME (1 << 8)

#define UCP_PARAM_FIELD_NODE_LOCAL_ID (1 << 9)

#define UCP_FEATURE_TAG (1 << 0)

#define UCP_FEATURE_RMA (1 << 1)

#define UCP_FEATURE_AMO32 (1 << 2)

#define UCP_FEATURE_AMO64 (1 << 3)

#define UCP_FEATURE_WAKEUP (1 << 4)

#define UCP_FEATURE_STREAM (1 << 5)

#define UCP_FEATURE_AM (1 << 6)

#define UCP_FEATURE_EXPORTED_MEMH (1 << 7)

#define UCP_FEATURE_DEVICE (1 << 8)

#define UCP_ATTR_FIELD_REQUEST_SIZE (1 << 0)

#define UCP_ATTR_FIELD_THREAD_MODE (1 << 1)

#define UCP_ATTR_FIELD_MEMORY_TYPES (1 << 2)

#define UCP_ATTR_FIELD_NAME (1 << 3)

#define UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE (1 << 4)

#define UCP_WORKER_PARAM_FIELD_THREAD_MODE (1 << 0)

#define UCP_WORKER_PARAM_FIELD_CPU_MASK (1 << 1)

#define UCP_WORKER_PARAM_FIELD_EVENTS (1 << 2)

#define UCP_WORKER_PARAM_FIELD_USER_DATA (1 << 3)

#define UCP_WORKER_PARAM_FIELD_EVENT_FD (1 << 4)

#define UCP_WORKER_PARAM_FIELD_FLAGS (1 << 5)

#define UCP_WORKER_PARAM_FIELD_NAME (1 << 6)

#define UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT (1 << 7)

#define UCP_WORKER_PARAM_FIELD_CLIENT_ID (1 << 8)

#define UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK (1 << 0)

#define UCP_WAKEUP_RMA (1 << 0)

#define UCP_WAKEUP_AMO (1 << 1)

#define UCP_WAKEUP_TAG_SEND (1 << 2)

#define UCP_WAKEUP_TAG_RECV (1 << 3)

#define UCP_WAKEUP_TX (1 << 10)

#define UCP_WAKEUP_RX (1 << 11)

#define UCP_WAKEUP_EDGE (1 << 16)

#define UCP_WORKER_ATTR_FIELD_THREAD_MODE (1 << 0)

#define UCP_WORKER_ATTR_FIELD_ADDRESS (1 << 1)

#define UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS (1 << 2)

#define UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER (1 << 3)

#define UCP_WORKER_ATTR_FIELD_NAME (1 << 4)

#define UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING (1 << 5)

#define UCP_WORKER_ADDRESS_FLAG_NET_ONLY (1 << 0)

#define UCP_WORKER_ADDRESS_ATTR_FIELD_UID (1 << 0)

#define UCP_EP_PARAM_FIELD_REMOTE_ADDRESS (1 << 0)

#define UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE (1 << 1)

#define UCP_EP_PARAM_FIELD_ERR_HANDLER (1 << 2)

#define UCP_EP_PARAM_FIELD_USER_DATA (1 << 3)

#define UCP_EP_PARAM_FIELD_SOCK_ADDR (1 << 4)

#define UCP_EP_PARAM_FIELD_FLAGS (1 << 5)

#define UCP_EP_PARAM_FIELD_CONN_REQUEST (1 << 6)

#define UCP_EP_PARAM_FIELD_NAME (1 << 7)

#define UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR (1 << 8)

#define UCP_EP_PARAMS_FLAGS_CLIENT_SERVER (1 << 0)

#define UCP_EP_PARAMS_FLAGS_NO_LOOPBACK (1 << 1)

#define UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID (1 << 2)

#define UCP_EP_CLOSE_FLAG_FORCE (1 << 0)

#define UCP_EP_CLOSE_MODE_FORCE 0

#define UCP_EP_CLOSE_MODE_FLUSH 1

#define UCP_EP_ATTR_FIELD_NAME (1 << 0)

#define UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR (1 << 1)

#define UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR (1 << 2)

#define UCP_EP_ATTR_FIELD_TRANSPORTS (1 << 3)

#define UCP_EP_ATTR_FIELD_USER_DATA (1 << 4)

#define UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE (1 << 0)

#define UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME (1 << 0)

#define UCP_LISTENER_PARAM_FIELD_SOCK_ADDR (1 << 0)

#define UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER (1 << 1)

#define UCP_LISTENER_PARAM_FIELD_CONN_HANDLER (1 << 2)

#define UCP_LISTENER_ATTR_FIELD_SOCKADDR (1 << 0)

#define UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR (1 << 0)

#define UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID (1 << 1)

#define UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE (1 << 0)

#define UCP_DATATYPE_ATTR_FIELD_BUFFER (1 << 1)

#define UCP_DATATYPE_ATTR_FIELD_COUNT (1 << 2)

#define UCP_OP_ATTR_FIELD_REQUEST (1 << 0)

#define UCP_OP_ATTR_FIELD_CALLBACK (1 << 1)

#define UCP_OP_ATTR_FIELD_USER_DATA (1 << 2)

#define UCP_OP_ATTR_FIELD_DATATYPE (1 << 3)

#define UCP_OP_ATTR_FIELD_FLAGS (1 << 4)

#define UCP_OP_ATTR_FIELD_REPLY_BUFFER (1 << 5)

#define UCP_OP_ATTR_FIELD_MEMORY_TYPE (1 << 6)

#define UCP_OP_ATTR_FIELD_RECV_INFO (1 << 7)

#define UCP_OP_ATTR_FIELD_MEMH (1 << 8)

#define UCP_OP_ATTR_FIELD_REMOTE_DATATYPE (1 << 9)

#define UCP_OP_ATTR_FIELD_REMOTE (1 << 10)

#define UCP_OP_ATTR_FIELD_REMOTE_COUNT (1 << 11)

#define UCP_OP_ATTR_FLAG_NO_IMM_CMPL (1 << 16)

#define UCP_OP_ATTR_FLAG_FAST_CMPL (1 << 17)

#define UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL (1 << 18)

#define UCP_OP_ATTR_FLAG_MULTI_SEND (1 << 19)

#define UCP_REQUEST_ATTR_FIELD_INFO_STRING (1 << 0)

#define UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE (1 << 1)

#define UCP_REQUEST_ATTR_FIELD_STATUS (1 << 2)

#define UCP_REQUEST_ATTR_FIELD_MEM_TYPE (1 << 3)

#define UCP_MEM_MAP_PARAM_FIELD_ADDRESS (1 << 0)

#define UCP_MEM_MAP_PARAM_FIELD_LENGTH (1 << 1)

#define UCP_MEM_MAP_PARAM_FIELD_FLAGS (1 << 2)

#define UCP_MEM_MAP_PARAM_FIELD_PROT (1 << 3)

#define UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE (1 << 4)

#define UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER (1 << 5)

#define UCP_MEM_MAP_NONBLOCK (1 << 0)

#define UCP_MEM_MAP_ALLOCATE (1 << 1)

#define UCP_MEM_MAP_FIXED (1 << 2)

#define UCP_MEM_MAP_SYMMETRIC_RKEY (1 << 3)

#define UCP_MEM_MAP_LOCK (1 << 4)

#define UCP_MEM_MAP_PROT_LOCAL_READ (1 << 0)

#define UCP_MEM_MAP_PROT_LOCAL_WRITE (1 << 1)

#define UCP_MEM_MAP_PROT_REMOTE_READ (1 << 8)

#define UCP_MEM_MAP_PROT_REMOTE_WRITE (1 << 9)

#define UCP_MEM_ATTR_FIELD_ADDRESS (1 << 0)

#define UCP_MEM_ATTR_FIELD_LENGTH (1 << 1)

#define UCP_MEM_ATTR_FIELD_MEM_TYPE (1 << 2)

#define UCP_MEMH_PACK_PARAM_FIELD_FLAGS (1 << 0)

#define UCP_MEMH_PACK_FLAG_EXPORT (1 << 0)

#define UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS (1 << 0)

#define UCP_MEM_ADVISE_PARAM_FIELD_LENGTH (1 << 1)

#define UCP_MEM_ADVISE_PARAM_FIELD_ADVICE (1 << 2)

#define UCP_AM_HANDLER_PARAM_FIELD_ID (1 << 0)

#define UCP_AM_HANDLER_PARAM_FIELD_FLAGS (1 << 1)

#define UCP_AM_HANDLER_PARAM_FIELD_CB (1 << 2)

#define UCP_AM_HANDLER_PARAM_FIELD_ARG (1 << 3)

#define UCP_AM_FLAG_WHOLE_MSG (1 << 0)

#define UCP_AM_FLAG_PERSISTENT_DATA (1 << 1)

#define UCP_AM_SEND_FLAG_REPLY (1 << 0)

#define UCP_AM_SEND_FLAG_EAGER (1 << 1)

#define UCP_AM_SEND_FLAG_RNDV (1 << 2)

#define UCP_AM_SEND_FLAG_COPY_HEADER (1 << 3)

#define UCP_AM_SEND_REPLY (1 << 0)

#define UCP_AM_RECV_ATTR_FIELD_REPLY_EP (1 << 0)

#define UCP_AM_RECV_ATTR_FLAG_DATA (1 << 16)

#define UCP_AM_RECV_ATTR_FLAG_RNDV (1 << 17)

#define UCP_CB_PARAM_FLAG_DATA (1 << 0)

#define UCP_STREAM_RECV_FLAG_WAITALL (1 << 0)

// One signed byte, wherever it appears.
typedef int8_t ucs_status_t;

typedef unsigned int ucs_thread_mode_t;

typedef struct {
  uint64_t field_mask;
  ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

typedef unsigned int ucs_config_print_flags_t;

// Only host memory is supported.
typedef unsigned int ucs_memory_type_t;

typedef unsigned int ucp_err_handling_mode_t;

// A class in the low bits. Above them, an element's size or a generic type's address.
typedef uint64_t ucp_datatype_t;

typedef unsigned int ucp_mem_advice_t;

typedef unsigned int ucp_atomic_op_t;

typedef unsigned int ucp_atomic_post_op_t;

typedef unsigned int ucp_atomic_fetch_op_t;

typedef struct {
  void *buffer;
  size_t length;
} ucp_dt_iov_t;

#define UCS_OK 0

#define UCS_INPROGRESS 1

#define UCS_ERR_NO_MESSAGE -1

#define UCS_ERR_NO_RESOURCE -2

#define UCS_ERR_IO_ERROR -3

#define UCS_ERR_NO_MEMORY -4

#define UCS_ERR_INVALID_PARAM -5

#define UCS_ERR_UNREACHABLE -6

#define UCS_ERR_INVALID_ADDR -7

#define UCS_ERR_NOT_IMPLEMENTED -8

#define UCS_ERR_MESSAGE_TRUNCATED -9

#define UCS_ERR_NO_PROGRESS -10

#define UCS_ERR_BUFFER_TOO_SMALL -11

#define UCS_ERR_NO_ELEM -12

#define UCS_ERR_SOME_CONNECTS_FAILED -13

#define UCS_ERR_NO_DEVICE -14

#define UCS_ERR_BUSY -15

#define UCS_ERR_CANCELED -16

#define UCS_ERR_SHMEM_SEGMENT -17

#define UCS_ERR_ALREADY_EXISTS -18

#define UCS_ERR_OUT_OF_RANGE -19

#define UCS_ERR_TIMED_OUT -20

#define UCS_ERR_EXCEEDS_LIMIT -21

#define UCS_ERR_UNSUPPORTED -22

#define UCS_ERR_REJECTED -23

#define UCS_ERR_NOT_CONNECTED -24

#define UCS_ERR_CONNECTION_RESET -25

#define UCS_ERR_FIRST_LINK_FAILURE -40

#define UCS_ERR_LAST_LINK_FAILURE -59

#define UCS_ERR_FIRST_ENDPOINT_FAILURE -60

#define UCS_ERR_ENDPOINT_TIMEOUT -80

#define UCS_ERR_LAST_ENDPOINT_FAILURE -89

#define UCS_ERR_LAST -100

#define UCS_THREAD_MODE_SINGLE 0

#define UCS_THREAD_MODE_SERIALIZED 1

#define UCS_THREAD_MODE_MULTI 2

#define UCS_THREAD_MODE_LAST 3

#define UCS_MEMORY_TYPE_HOST 0

#define UCS_MEMORY_TYPE_CUDA 1

#define UCS_MEMORY_TYPE_CUDA_MANAGED 2

#define UCS_MEMORY_TYPE_ROCM 3

#define UCS_MEMORY_TYPE_ROCM_MANAGED 4

#define UCS_MEMORY_TYPE_RDMA 5

#define UCS_MEMORY_TYPE_ZE_HOST 6

#define UCS_MEMORY_TYPE_ZE_DEVICE 7

#define UCS_MEMORY_TYPE_ZE_MANAGED 8

#define UCS_MEMORY_TYPE_GAUDI 9

#define UCS_MEMORY_TYPE_LAST 10

#define UCS_MEMORY_TYPE_UNKNOWN 10

#define UCS_CONFIG_PRINT_CONFIG (1 << 0)

#define UCS_CONFIG_PRINT_HEADER (1 << 1)

#define UCS_CONFIG_PRINT_DOC (1 << 2)

#define UCS_CONFIG_PRINT_HIDDEN (1 << 3)

#define UCS_CONFIG_PRINT_COMMENT_DEFAULT (1 << 4)

#define UCP_ERR_HANDLING_MODE_NONE 0

#define UCP_ERR_HANDLING_MODE_PEER 1

#define UCP_ERR_HANDLING_MODE_FAILOVER 2

#define UCP_DATATYPE_CONTIG 0

#define UCP_DATATYPE_STRIDED 1

#define UCP_DATATYPE_IOV 2

#define UCP_DATATYPE_SGL 4

#define UCP_DATATYPE_GENERIC 7

#define UCP_DATATYPE_SHIFT 3

#define UCP_DATATYPE_CLASS_MASK 7

#define UCP_MADV_NORMAL 0

#define UCP_MADV_WILLNEED 1

#define UCP_ATOMIC_OP_ADD 0

#define UCP_ATOMIC_OP_SWAP 1

#define UCP_ATOMIC_OP_CSWAP 2

#define UCP_ATOMIC_OP_AND 3

#define UCP_ATOMIC_OP_OR 4

#define UCP_ATOMIC_OP_XOR 5

#define UCP_ATOMIC_OP_LAST 6

#define UCP_ATOMIC_POST_OP_ADD 0

#define UCP_ATOMIC_POST_OP_AND 1

#define UCP_ATOMIC_POST_OP_OR 2

#define UCP_ATOMIC_POST_OP_XOR 3

#define UCP_ATOMIC_POST_OP_LAST 4

#define UCP_ATOMIC_FETCH_OP_FADD 0

#define UCP_ATOMIC_FETCH_OP_SWAP 1

#define UCP_ATOMIC_FETCH_OP_CSWAP 2

#define UCP_ATOMIC_FETCH_OP_FAND 3

#define UCP_ATOMIC_FETCH_OP_FOR 4

#define UCP_ATOMIC_FETCH_OP_FXOR 5

#define UCP_ATOMIC_FETCH_OP_LAST 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of UCX whose ABI this is. Clients choose their code paths by it.
void ucp_get_version(unsigned int *major_version,
                     unsigned int *minor_version,
                     unsigned int *release_number);

// The same version, as text.
const char *ucp_get_version_string(void);

// Reports the highest thread mode.
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

// Reads the settings from the environment. `filename` must be null.
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);

// Frees settings. A context that was made from them keeps its own copy.
void ucp_config_release(ucp_config_t *config);

// Changes one setting. A name that Ferrule does not have is ignored with a warning, since
// clients tune UCX's transports this way and treat a refusal as fatal.
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

// Prints the settings as `NAME=value` lines, with UCX's names for those that UCX has.
void ucp_config_print(const ucp_config_t *config,
                      FILE *stream,
                      const char *title,
                      ucs_config_print_flags_t print_flags);

// Describes a status in a few words.
const char *ucs_status_string(ucs_status_t status);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRULE_UCP_H */
