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
#define UCS_PTR_BYTE_OFFSET(ptr, offset) ((void *)((intptr_t)(ptr) + (intptr_t)(offset)))
#define UCS_PTR_IS_ERR(ptr) ((uintptr_t)(ptr) >= (uintptr_t)UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(ptr) ((uintptr_t)(ptr) - 1 < (uintptr_t)UCS_ERR_LAST - 1)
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

typedef struct {
  uint64_t recv_attr;
  ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg,
                                               const void *header,
                                               size_t header_length,
                                               void *data,
                                               size_t length,
                                               const ucp_am_recv_param_t *param);

typedef struct {
  uint64_t field_mask;
  unsigned int id;
  uint32_t flags;
  ucp_am_recv_callback_t cb;
  void *arg;
} ucp_am_handler_param_t;

typedef ucs_status_t (*ucp_am_callback_t)(void *arg,
                                          void *data,
                                          size_t length,
                                          ucp_ep_h reply_ep,
                                          unsigned int flags);

// Null if the operation is complete, a small negative status if it failed, or else a request.
typedef void *ucs_status_ptr_t;

typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

typedef uint64_t ucp_tag_t;

typedef struct {
  ucp_tag_t sender_tag;
  size_t length;
} ucp_tag_recv_info_t;

typedef void (*ucp_tag_recv_nbx_callback_t)(void *request,
                                            ucs_status_t status,
                                            const ucp_tag_recv_info_t *info,
                                            void *user_data);

typedef void (*ucp_stream_recv_nbx_callback_t)(void *request,
                                               ucs_status_t status,
                                               size_t length,
                                               void *user_data);

typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request,
                                                ucs_status_t status,
                                                size_t length,
                                                void *user_data);

// The operation decides which member is read.
typedef union {
  ucp_send_nbx_callback_t send;
  ucp_tag_recv_nbx_callback_t recv;
  ucp_stream_recv_nbx_callback_t recv_stream;
  ucp_am_recv_data_nbx_callback_t recv_am;
} ucp_request_callback_t;

// A class in the low bits. Above them, an element's size or a generic type's address.
typedef uint64_t ucp_datatype_t;

// Only host memory is supported.
typedef unsigned int ucs_memory_type_t;

typedef union {
  size_t *length;
  ucp_tag_recv_info_t *tag_info;
} ucp_request_recv_info_t;

typedef struct {
  uint32_t op_attr_mask;
  uint32_t flags;
  void *request;
  ucp_request_callback_t cb;
  ucp_datatype_t datatype;
  void *user_data;
  void *reply_buffer;
  ucs_memory_type_t memory_type;
  ucp_request_recv_info_t recv_info;
  ucp_mem_h memh;
  ucp_datatype_t remote_datatype;
  const void *remote;
  size_t remote_count;
} ucp_request_param_t;

typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

typedef unsigned int ucp_atomic_op_t;

typedef unsigned int ucp_atomic_post_op_t;

typedef unsigned int ucp_atomic_fetch_op_t;

typedef unsigned int ucs_thread_mode_t;

typedef struct {
  uint64_t field_mask;
  ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

typedef unsigned int ucs_config_print_flags_t;

typedef void (*ucp_request_init_callback_t)(void *request);

typedef void (*ucp_request_cleanup_callback_t)(void *request);

typedef struct {
  uint64_t field_mask;
  uint64_t features;
  size_t request_size;
  ucp_request_init_callback_t request_init;
  ucp_request_cleanup_callback_t request_cleanup;
  uint64_t tag_sender_mask;
  int mt_workers_shared;
  size_t estimated_num_eps;
  size_t estimated_num_ppn;
  const char *name;
  size_t node_local_id;
} ucp_params_t;

typedef struct {
  uint64_t field_mask;
  size_t request_size;
  ucs_thread_mode_t thread_mode;
  uint64_t memory_types;
  char name[UCP_ENTITY_NAME_MAX];
  size_t device_counter_size;
} ucp_context_attr_t;

// How a generic datatype is packed and unpacked.
typedef struct {
  void *(*start_pack)(void *context, const void *buffer, size_t count);
  void *(*start_unpack)(void *context, void *buffer, size_t count);
  size_t (*packed_size)(void *state);
  size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
  ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
  void (*finish)(void *state);
} ucp_generic_dt_ops_t;

typedef struct {
  uint64_t field_mask;
  size_t packed_size;
  const void *buffer;
  size_t count;
} ucp_datatype_attr_t;

typedef unsigned int ucp_err_handling_mode_t;

typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

typedef struct {
  ucp_err_handler_cb_t cb;
  void *arg;
} ucp_err_handler_t;

typedef struct {
  const struct sockaddr *addr;
  socklen_t addrlen;
} ucs_sock_addr_t;

typedef struct {
  uint64_t field_mask;
  const ucp_address_t *address;
  ucp_err_handling_mode_t err_mode;
  ucp_err_handler_t err_handler;
  void *user_data;
  unsigned int flags;
  ucs_sock_addr_t sockaddr;
  ucp_conn_request_h conn_request;
  const char *name;
  ucs_sock_addr_t local_sockaddr;
} ucp_ep_params_t;

typedef struct {
  const char *transport_name;
  const char *device_name;
} ucp_transport_entry_t;

typedef struct {
  ucp_transport_entry_t *entries;
  unsigned int num_entries;
  size_t entry_size;
} ucp_transports_t;

typedef struct {
  uint64_t field_mask;
  char name[UCP_ENTITY_NAME_MAX];
  struct sockaddr_storage local_sockaddr;
  struct sockaddr_storage remote_sockaddr;
  ucp_transports_t transports;
  void *user_data;
} ucp_ep_attr_t;

typedef struct {
  uint64_t field_mask;
  size_t message_size;
} ucp_ep_evaluate_perf_param_t;

typedef struct {
  uint64_t field_mask;
  double estimated_time;
} ucp_ep_evaluate_perf_attr_t;

typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

typedef struct {
  ucp_listener_accept_callback_t cb;
  void *arg;
} ucp_listener_accept_handler_t;

typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

typedef struct {
  ucp_listener_conn_callback_t cb;
  void *arg;
} ucp_listener_conn_handler_t;

typedef struct {
  uint64_t field_mask;
  ucs_sock_addr_t sockaddr;
  ucp_listener_accept_handler_t accept_handler;
  ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

typedef struct {
  uint64_t field_mask;
  struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

typedef struct {
  uint64_t field_mask;
  struct sockaddr_storage client_address;
  uint64_t client_id;
} ucp_conn_request_attr_t;

typedef struct {
  uint64_t field_mask;
  void *address;
  size_t length;
  unsigned int flags;
  unsigned int prot;
  ucs_memory_type_t memory_type;
  const void *exported_memh_buffer;
} ucp_mem_map_params_t;

typedef struct {
  uint64_t field_mask;
  void *address;
  size_t length;
  ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

typedef unsigned int ucp_mem_advice_t;

typedef struct {
  uint64_t field_mask;
  void *address;
  size_t length;
  ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

typedef struct {
  uint64_t field_mask;
  uint64_t flags;
} ucp_memh_pack_params_t;

typedef struct {
  uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

typedef struct {
  uint64_t field_mask;
} ucp_rkey_compare_params_t;

typedef struct {
  uint64_t field_mask;
  char *debug_string;
  size_t debug_string_size;
  ucs_status_t status;
  ucs_memory_type_t mem_type;
} ucp_request_attr_t;

typedef struct {
  ucp_ep_h ep;
  void *user_data;
  unsigned int flags;
  uint8_t reserved[16];
} ucp_stream_poll_ep_t;

typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

typedef void (*ucp_tag_recv_callback_t)(void *request,
                                        ucs_status_t status,
                                        ucp_tag_recv_info_t *info);

typedef struct {
  unsigned long ucs_bits[16];
} ucs_cpu_set_t;

typedef struct {
  uint64_t field_mask;
  ucs_thread_mode_t thread_mode;
  ucs_cpu_set_t cpu_mask;
  unsigned int events;
  void *user_data;
  int event_fd;
  uint64_t flags;
  const char *name;
  size_t am_alignment;
  uint64_t client_id;
} ucp_worker_params_t;

typedef struct {
  uint64_t field_mask;
  ucs_thread_mode_t thread_mode;
  uint32_t address_flags;
  ucp_address_t *address;
  size_t address_length;
  size_t max_am_header;
  char name[UCP_ENTITY_NAME_MAX];
  size_t max_debug_string;
} ucp_worker_attr_t;

typedef struct {
  uint64_t field_mask;
  uint64_t worker_uid;
} ucp_worker_address_attr_t;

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

// Sets the handler for an id, or removes it if `cb` is null. Messages always come whole. With
// `UCP_AM_FLAG_PERSISTENT_DATA`, the handler may always keep the data by returning `UCS_INPROGRESS`.
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

// Deprecated: use `ucp_worker_set_am_recv_handler`.
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker,
                                       uint16_t id,
                                       ucp_am_callback_t cb,
                                       void *arg,
                                       uint32_t _flags);

// Sends an active message. The header is always copied.
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep,
                                 unsigned int id,
                                 const void *header,
                                 size_t header_length,
                                 const void *buffer,
                                 size_t count,
                                 const ucp_request_param_t *param);

// Deprecated: use `ucp_am_send_nbx`. This is always eager.
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep,
                                uint16_t id,
                                const void *buffer,
                                size_t count,
                                ucp_datatype_t datatype,
                                ucp_send_callback_t cb,
                                unsigned int flags);

// Receives the data that a handler was given, in the handler or after keeping it, and releases
// it even if that fails. A rendezvous always returns a request, unless it fails.
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker,
                                      void *data_desc,
                                      void *buffer,
                                      size_t count,
                                      const ucp_request_param_t *param);

// Releases the data that a handler has kept. The sender of a rendezvous sees success.
void ucp_am_data_release(ucp_worker_h worker, void *data);

// Changes one word of 4 or 8 bytes. The operand in `buffer` is copied. A reply buffer gets the old
// value; for compare-swap the operand is the comparand, and the reply buffer brings the new value.
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep,
                                   ucp_atomic_op_t opcode,
                                   const void *buffer,
                                   size_t count,
                                   uint64_t remote_addr,
                                   ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

// Deprecated: use `ucp_atomic_op_nbx` with no reply buffer.
ucs_status_t ucp_atomic_post(ucp_ep_h ep,
                             ucp_atomic_post_op_t opcode,
                             uint64_t value,
                             size_t op_size,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey);

// Deprecated: use `ucp_atomic_op_nbx` with a reply buffer.
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep,
                                     ucp_atomic_fetch_op_t opcode,
                                     uint64_t value,
                                     void *result,
                                     size_t op_size,
                                     uint64_t remote_addr,
                                     ucp_rkey_h rkey,
                                     ucp_send_callback_t cb);

// Deprecated: adds to a 32-bit word. A flush tells that it is done.
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Deprecated: adds to a 32-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep,
                               uint32_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Deprecated: replaces a 32-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep,
                               uint32_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Deprecated: compares and swaps a 32-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep,
                                uint32_t compare,
                                uint32_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint32_t *result);

// Deprecated: adds to a 64-bit word. A flush tells that it is done.
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Deprecated: adds to a 64-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep,
                               uint64_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Deprecated: replaces a 64-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep,
                               uint64_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Deprecated: compares and swaps a 64-bit word, and blocks until it has the old value.
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep,
                                uint64_t compare,
                                uint64_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint64_t *result);

// The version of UCX whose ABI this is. Clients choose their code paths by it.
void ucp_get_version(unsigned int *major_version,
                     unsigned int *minor_version,
                     unsigned int *release_number);

// The same version, as text.
const char *ucp_get_version_string(void);

// Reports the highest thread mode.
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

// Reads the settings from the environment. A `filename` is not read, and gets a warning.
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);

// Frees settings. A context that was made from them keeps its own copy.
void ucp_config_release(ucp_config_t *config);

// Changes one setting. A name that Ferrule does not have is ignored, since clients tune UCX's
// transports this way and treat a refusal as fatal. One that begins with `FERRULE_` is refused.
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

// Prints the settings as `NAME=value` lines, with UCX's names for those that UCX has.
void ucp_config_print(const ucp_config_t *config,
                      FILE *stream,
                      const char *title,
                      ucs_config_print_flags_t print_flags);

// Opens a context, with the environment's settings if `config` is null. Use `ucp_init`.
ucs_status_t ucp_init_version(unsigned int _api_major_version,
                              unsigned int _api_minor_version,
                              const ucp_params_t *params,
                              const ucp_config_t *config,
                              ucp_context_h *context_p);

// Closes a context. Its devices stay open while any of its workers or regions is left.
void ucp_cleanup(ucp_context_h context);

// Reports a context's attributes. Any context may be shared between threads.
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

// Lists each transport's devices, in the shape that Open MPI scans for.
void ucp_context_print_info(ucp_context_h context, FILE *stream);

// Makes a datatype that the caller's functions pack and unpack. `ops` is copied.
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops,
                                   void *context,
                                   ucp_datatype_t *datatype_p);

// Frees a datatype. Operations that have started with it go on.
void ucp_dt_destroy(ucp_datatype_t datatype);

// Reports how many bytes some elements of a datatype make: one element, unless `attr` says more.
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

// Creates an endpoint to a worker's address, to a listener, or by accepting a connection request.
// It never waits: a peer that cannot be reached fails the endpoint later.
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

// Changes an endpoint's error handler, user data or name, at once.
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

// Closes an endpoint once what it has queued has left, or at once with `UCP_EP_CLOSE_FLAG_FORCE`.
// Neither waits for the peer to call progress.
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

// Deprecated: use `ucp_ep_close_nbx`.
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned int mode);

// Deprecated: use `ucp_ep_close_nbx`.
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

// Deprecated: closes an endpoint, and blocks until what it has queued has left.
void ucp_ep_destroy(ucp_ep_h ep);

// Reports an endpoint's attributes. Only one that was made through a listener has socket addresses.
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

// Estimates the seconds that a message takes.
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep,
                                  const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

// Describes an endpoint: its transport, why that was chosen, and what it is waiting for.
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

// Listens on a socket address. Progress passes each client to the one handler in `params`.
ucs_status_t ucp_listener_create(ucp_worker_h worker,
                                 const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

// Stops listening. Connection requests that the handler has been given stay valid.
void ucp_listener_destroy(ucp_listener_h listener);

// Reports the address that a listener is bound to, with the port that it got.
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

// Turns a client down, and frees its request.
ucs_status_t ucp_listener_reject(ucp_listener_h _listener, ucp_conn_request_h conn_request);

// Reports where a client calls from, and the id that it shows, or zero.
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

// Lets peers access the caller's memory, or allocates some, which peers on this host then reach
// directly.
ucs_status_t ucp_mem_map(ucp_context_h context,
                         const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

// Ends peers' access, and frees the memory if it was allocated. Later accesses fail, unless an RDMA
// device has given the key out again.
ucs_status_t ucp_mem_unmap(ucp_context_h _context, ucp_mem_h memh);

// Reports where a region is.
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

// Tells the kernel how part of a region will be used.
ucs_status_t ucp_mem_advise(ucp_context_h _context,
                            ucp_mem_h memh,
                            ucp_mem_advise_params_t *params);

// Allocates a region of the size that `mem_spec` gives, such as `1M`, and describes it.
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

// Packs the key that lets peers access a region. It must go to `ucp_memh_buffer_release`.
ucs_status_t ucp_memh_pack(ucp_mem_h memh,
                           const ucp_memh_pack_params_t *params,
                           void **buffer_p,
                           size_t *buffer_size_p);

// Frees a packed key.
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *_params);

// Deprecated: use `ucp_memh_pack`.
ucs_status_t ucp_rkey_pack(ucp_context_h _context,
                           ucp_mem_h memh,
                           void **rkey_buffer_p,
                           size_t *size_p);

// Deprecated: use `ucp_memh_buffer_release`.
void ucp_rkey_buffer_release(void *rkey_buffer);

// Unpacks a peer's key. It is good with any endpoint to that peer.
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

// Gives a local pointer to a peer's memory, if that was allocated on this host.
// Otherwise this returns `UCS_ERR_UNREACHABLE`.
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

// Orders two keys. The result is zero exactly if they are to the same region.
ucs_status_t ucp_rkey_compare(ucp_worker_h _worker,
                              ucp_rkey_h rkey1,
                              ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *_params,
                              int *result);

// Frees a key. Operations that have started with it go on.
void ucp_rkey_destroy(ucp_rkey_h rkey);

// `UCS_INPROGRESS`, or how the operation ended.
ucs_status_t ucp_request_check_status(void *request);

// Deprecated: use `ucp_request_check_status`.
int ucp_request_is_completed(void *request);

// A tag receive's status and, once it has ended, the sender's tag and the message's length.
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

// Deprecated: use `ucp_tag_recv_request_test`.
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

// A stream receive's status and, once it has ended, the length received.
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

// Cancels a tag receive that no message has matched, and runs its callback. Others go on.
void ucp_request_cancel(ucp_worker_h worker, void *request);

// Lets go of a request. If it is pending, its operation goes on but its callback will not run.
// If another thread is in that callback, this waits for it, unless it is called from a callback
// itself. So hold no lock that the callback takes.
void ucp_request_free(void *request);

// Deprecated: like `ucp_request_free`, but the callback still runs.
void ucp_request_release(void *request);

// Deprecated: gives a request that is complete already, or null if memory is short.
void *ucp_request_alloc(ucp_worker_h worker);

// Reports a request's attributes.
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

// Writes to a peer's memory. Completion frees the buffer; a flush tells that the bytes are there.
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep,
                             const void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// Deprecated: use `ucp_put_nbx`.
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep,
                            const void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// Deprecated: a put with no request. After `UCS_INPROGRESS`, the buffer is in use until a flush.
ucs_status_t ucp_put_nbi(ucp_ep_h ep,
                         const void *buffer,
                         size_t length,
                         uint64_t remote_addr,
                         ucp_rkey_h rkey);

// Deprecated: a put that blocks until it is complete.
ucs_status_t ucp_put(ucp_ep_h ep,
                     const void *buffer,
                     size_t length,
                     uint64_t remote_addr,
                     ucp_rkey_h rkey);

// Reads from a peer's memory.
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep,
                             void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// Deprecated: use `ucp_get_nbx`.
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep,
                            void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// Deprecated: a get with no request. After `UCS_INPROGRESS`, the buffer is in use until a flush.
ucs_status_t ucp_get_nbi(ucp_ep_h ep,
                         void *buffer,
                         size_t length,
                         uint64_t remote_addr,
                         ucp_rkey_h rkey);

// Deprecated: a get that blocks until it is complete.
ucs_status_t ucp_get(ucp_ep_h ep,
                     void *buffer,
                     size_t length,
                     uint64_t remote_addr,
                     ucp_rkey_h rkey);

// Completes once the endpoint's earlier accesses are complete at the target and its earlier
// sends have left. It reports a refusal that no request has.
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

// Deprecated: use `ucp_ep_flush_nbx`.
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned int _flags, ucp_send_callback_t cb);

// Deprecated: flushes an endpoint, and blocks until that is complete.
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

// Flushes all of a worker's endpoints.
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

// Deprecated: use `ucp_worker_flush_nbx`.
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker,
                                     unsigned int _flags,
                                     ucp_send_callback_t cb);

// Deprecated: flushes all of a worker's endpoints, and blocks until that is complete.
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

// Holds each endpoint's later operations until its earlier accesses are complete. It blocks like a
// flush if the program could pass one with a store, to its own memory or through `ucp_rkey_ptr`,
// and for an endpoint that has thousands queued.
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

// Describes a status in a few words.
const char *ucs_status_string(ucs_status_t status);

// Appends to the endpoint's stream.
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep,
                                     const void *buffer,
                                     size_t count,
                                     const ucp_request_param_t *param);

// Receives some whole elements, or all of them with `UCP_STREAM_RECV_FLAG_WAITALL`.
// If this returns null, `length` says how many bytes that made.
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep,
                                     void *buffer,
                                     size_t count,
                                     size_t *length,
                                     const ucp_request_param_t *param);

// Lends whatever has arrived, until `ucp_stream_data_release`. Null if nothing has.
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);

// Gives back what `ucp_stream_recv_data_nb` has lent.
void ucp_stream_data_release(ucp_ep_h _ep, void *data);

// Lists up to `max_eps` endpoints whose streams have got data, and returns how many.
ssize_t ucp_stream_worker_poll(ucp_worker_h worker,
                               ucp_stream_poll_ep_t *poll_eps,
                               size_t max_eps,
                               unsigned int _flags);

// Deprecated: use `ucp_stream_send_nbx`.
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep,
                                    const void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_send_callback_t cb,
                                    unsigned int _flags);

// Deprecated: use `ucp_stream_recv_nbx`.
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep,
                                    void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_stream_recv_callback_t cb,
                                    size_t *length,
                                    unsigned int flags);

// Looks for a message that has arrived, and returns null if there is none. With `remove`, it is
// taken out of matching and must go to `ucp_tag_msg_recv_nbx`.
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker,
                                   ucp_tag_t tag,
                                   ucp_tag_t tag_mask,
                                   int remove,
                                   ucp_tag_recv_info_t *info);

// Receives a message that `ucp_tag_probe_nb` has removed.
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker,
                                      void *buffer,
                                      size_t count,
                                      ucp_tag_message_h message,
                                      const ucp_request_param_t *param);

// Deprecated: use `ucp_tag_msg_recv_nbx`. This always returns a request, and may call back first.
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker,
                                     void *buffer,
                                     size_t count,
                                     ucp_datatype_t datatype,
                                     ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb);

// Receives the first message whose tag equals `tag` in the bits of `tag_mask`.
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker,
                                  void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  ucp_tag_t tag_mask,
                                  const ucp_request_param_t *param);

// Deprecated: use `ucp_tag_recv_nbx`. This always returns a request, and may call back first.
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker,
                                 void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb);

// Deprecated: use `ucp_tag_recv_nbx` with a request of the caller's. `UCS_OK` means posted.
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker,
                              void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              ucp_tag_t tag_mask,
                              void *req);

// Sends a tagged message. It is complete once the buffer may be reused.
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep,
                                  const void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  const ucp_request_param_t *param);

// Sends a tagged message that is complete only once a receive has matched it.
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep,
                                       const void *buffer,
                                       size_t count,
                                       ucp_tag_t tag,
                                       const ucp_request_param_t *param);

// Deprecated: use `ucp_tag_send_nbx`.
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep,
                                 const void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_send_callback_t cb);

// Deprecated: use `ucp_tag_send_nbx` with a request of the caller's.
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep,
                              const void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              void *req);

// Deprecated: use `ucp_tag_send_sync_nbx`.
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep,
                                      const void *buffer,
                                      size_t count,
                                      ucp_datatype_t datatype,
                                      ucp_tag_t tag,
                                      ucp_send_callback_t cb);

// Gives a descriptor that turns readable, after `ucp_worker_arm`, when there is something to do.
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

// Prepares to sleep on the descriptor. `UCS_ERR_BUSY` means: call progress, and try again.
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

// Sleeps until progress has something to do, or the worker is signalled.
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

// Pauses in a loop that waits for `address` to change. It may return before it has.
void ucp_worker_wait_mem(ucp_worker_h _worker, void *_address);

// Ends the current or the next sleep. Any thread may call this.
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

// Creates a worker, which is single-threaded unless `params` says otherwise.
ucs_status_t ucp_worker_create(ucp_context_h context,
                               const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

// Destroys a worker with its endpoints and requests, once its completed sends have left.
void ucp_worker_destroy(ucp_worker_h worker);

// Moves data and runs callbacks. Returns zero if it did nothing. Amid a run of puts or gets it
// may not look for arrivals, so only `ucp_worker_arm` tells that there are none.
unsigned int ucp_worker_progress(ucp_worker_h worker);

// Reports a worker's attributes. An address must go to `ucp_worker_release_address`.
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

// Gives what peers need in order to reach the worker. Every address has the same length.
ucs_status_t ucp_worker_get_address(ucp_worker_h worker,
                                    ucp_address_t **address_p,
                                    size_t *address_length_p);

// Frees an address.
void ucp_worker_release_address(ucp_worker_h _worker, ucp_address_t *address);

// Reports which worker an address belongs to.
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

// Describes a worker's transports and endpoints, and all that it is waiting for.
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRULE_UCP_H */
