//! Enumerations, flags and the bits of field masks.

use std::ffi::{c_uint, c_void};

/// The version of UCX whose ABI this is.
pub const UCP_API_MAJOR: c_uint = 1;
pub const UCP_API_MINOR: c_uint = 22;
/// The size of a name, with its terminator.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

/// Null if the operation is complete, a small negative status if it failed, or else a request.
pub type ucs_status_ptr_t = *mut c_void;
/// One signed byte, wherever it appears.
pub type ucs_status_t = i8;
pub const UCS_OK: ucs_status_t = 0;
pub const UCS_INPROGRESS: ucs_status_t = 1;
pub const UCS_ERR_NO_MESSAGE: ucs_status_t = -1;
pub const UCS_ERR_NO_RESOURCE: ucs_status_t = -2;
pub const UCS_ERR_IO_ERROR: ucs_status_t = -3;
pub const UCS_ERR_NO_MEMORY: ucs_status_t = -4;
pub const UCS_ERR_INVALID_PARAM: ucs_status_t = -5;
pub const UCS_ERR_UNREACHABLE: ucs_status_t = -6;
pub const UCS_ERR_INVALID_ADDR: ucs_status_t = -7;
pub const UCS_ERR_NOT_IMPLEMENTED: ucs_status_t = -8;
pub const UCS_ERR_MESSAGE_TRUNCATED: ucs_status_t = -9;
pub const UCS_ERR_NO_PROGRESS: ucs_status_t = -10;
pub const UCS_ERR_BUFFER_TOO_SMALL: ucs_status_t = -11;
pub const UCS_ERR_NO_ELEM: ucs_status_t = -12;
pub const UCS_ERR_SOME_CONNECTS_FAILED: ucs_status_t = -13;
pub const UCS_ERR_NO_DEVICE: ucs_status_t = -14;
pub const UCS_ERR_BUSY: ucs_status_t = -15;
pub const UCS_ERR_CANCELED: ucs_status_t = -16;
pub const UCS_ERR_SHMEM_SEGMENT: ucs_status_t = -17;
pub const UCS_ERR_ALREADY_EXISTS: ucs_status_t = -18;
pub const UCS_ERR_OUT_OF_RANGE: ucs_status_t = -19;
pub const UCS_ERR_TIMED_OUT: ucs_status_t = -20;
pub const UCS_ERR_EXCEEDS_LIMIT: ucs_status_t = -21;
pub const UCS_ERR_UNSUPPORTED: ucs_status_t = -22;
pub const UCS_ERR_REJECTED: ucs_status_t = -23;
pub const UCS_ERR_NOT_CONNECTED: ucs_status_t = -24;
pub const UCS_ERR_CONNECTION_RESET: ucs_status_t = -25;
pub const UCS_ERR_FIRST_LINK_FAILURE: ucs_status_t = -40;
pub const UCS_ERR_LAST_LINK_FAILURE: ucs_status_t = -59;
pub const UCS_ERR_FIRST_ENDPOINT_FAILURE: ucs_status_t = -60;
pub const UCS_ERR_ENDPOINT_TIMEOUT: ucs_status_t = -80;
pub const UCS_ERR_LAST_ENDPOINT_FAILURE: ucs_status_t = -89;
pub const UCS_ERR_LAST: ucs_status_t = -100;

pub type ucs_thread_mode_t = c_uint;
pub const UCS_THREAD_MODE_SINGLE: ucs_thread_mode_t = 0;
pub const UCS_THREAD_MODE_SERIALIZED: ucs_thread_mode_t = 1;
pub const UCS_THREAD_MODE_MULTI: ucs_thread_mode_t = 2;
pub const UCS_THREAD_MODE_LAST: ucs_thread_mode_t = 3;

/// Only host memory is supported.
pub type ucs_memory_type_t = c_uint;
pub const UCS_MEMORY_TYPE_HOST: ucs_memory_type_t = 0;
pub const UCS_MEMORY_TYPE_CUDA: ucs_memory_type_t = 1;
pub const UCS_MEMORY_TYPE_CUDA_MANAGED: ucs_memory_type_t = 2;
pub const UCS_MEMORY_TYPE_ROCM: ucs_memory_type_t = 3;
pub const UCS_MEMORY_TYPE_ROCM_MANAGED: ucs_memory_type_t = 4;
pub const UCS_MEMORY_TYPE_RDMA: ucs_memory_type_t = 5;
pub const UCS_MEMORY_TYPE_ZE_HOST: ucs_memory_type_t = 6;
pub const UCS_MEMORY_TYPE_ZE_DEVICE: ucs_memory_type_t = 7;
pub const UCS_MEMORY_TYPE_ZE_MANAGED: ucs_memory_type_t = 8;
pub const UCS_MEMORY_TYPE_GAUDI: ucs_memory_type_t = 9;
pub const UCS_MEMORY_TYPE_LAST: ucs_memory_type_t = 10;
pub const UCS_MEMORY_TYPE_UNKNOWN: ucs_memory_type_t = 10;

pub type ucs_config_print_flags_t = c_uint;
pub const UCS_CONFIG_PRINT_CONFIG: ucs_config_print_flags_t = 1 << 0;
pub const UCS_CONFIG_PRINT_HEADER: ucs_config_print_flags_t = 1 << 1;
pub const UCS_CONFIG_PRINT_DOC: ucs_config_print_flags_t = 1 << 2;
pub const UCS_CONFIG_PRINT_HIDDEN: ucs_config_print_flags_t = 1 << 3;
pub const UCS_CONFIG_PRINT_COMMENT_DEFAULT: ucs_config_print_flags_t = 1 << 4;

pub const UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: u64 = 1 << 0;

pub const UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
pub const UCP_PARAM_FIELD_REQUEST_SIZE: u64 = 1 << 1;
pub const UCP_PARAM_FIELD_REQUEST_INIT: u64 = 1 << 2;
pub const UCP_PARAM_FIELD_REQUEST_CLEANUP: u64 = 1 << 3;
pub const UCP_PARAM_FIELD_TAG_SENDER_MASK: u64 = 1 << 4;
pub const UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_PPN: u64 = 1 << 7;
pub const UCP_PARAM_FIELD_NAME: u64 = 1 << 8;
pub const UCP_PARAM_FIELD_NODE_LOCAL_ID: u64 = 1 << 9;

pub const UCP_FEATURE_TAG: u64 = 1 << 0;
pub const UCP_FEATURE_RMA: u64 = 1 << 1;
pub const UCP_FEATURE_AMO32: u64 = 1 << 2;
pub const UCP_FEATURE_AMO64: u64 = 1 << 3;
pub const UCP_FEATURE_WAKEUP: u64 = 1 << 4;
pub const UCP_FEATURE_STREAM: u64 = 1 << 5;
pub const UCP_FEATURE_AM: u64 = 1 << 6;
pub const UCP_FEATURE_EXPORTED_MEMH: u64 = 1 << 7;
pub const UCP_FEATURE_DEVICE: u64 = 1 << 8;

pub const UCP_ATTR_FIELD_REQUEST_SIZE: u64 = 1 << 0;
pub const UCP_ATTR_FIELD_THREAD_MODE: u64 = 1 << 1;
pub const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
pub const UCP_ATTR_FIELD_NAME: u64 = 1 << 3;
pub const UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE: u64 = 1 << 4;

pub const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
pub const UCP_WORKER_PARAM_FIELD_CPU_MASK: u64 = 1 << 1;
pub const UCP_WORKER_PARAM_FIELD_EVENTS: u64 = 1 << 2;
pub const UCP_WORKER_PARAM_FIELD_USER_DATA: u64 = 1 << 3;
pub const UCP_WORKER_PARAM_FIELD_EVENT_FD: u64 = 1 << 4;
pub const UCP_WORKER_PARAM_FIELD_FLAGS: u64 = 1 << 5;
pub const UCP_WORKER_PARAM_FIELD_NAME: u64 = 1 << 6;
pub const UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT: u64 = 1 << 7;
pub const UCP_WORKER_PARAM_FIELD_CLIENT_ID: u64 = 1 << 8;
pub const UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: u64 = 1 << 0;

pub const UCP_WAKEUP_RMA: c_uint = 1 << 0;
pub const UCP_WAKEUP_AMO: c_uint = 1 << 1;
pub const UCP_WAKEUP_TAG_SEND: c_uint = 1 << 2;
pub const UCP_WAKEUP_TAG_RECV: c_uint = 1 << 3;
pub const UCP_WAKEUP_TX: c_uint = 1 << 10;
pub const UCP_WAKEUP_RX: c_uint = 1 << 11;
pub const UCP_WAKEUP_EDGE: c_uint = 1 << 16;

pub const UCP_WORKER_ATTR_FIELD_THREAD_MODE: u64 = 1 << 0;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS: u64 = 1 << 2;
pub const UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: u64 = 1 << 3;
pub const UCP_WORKER_ATTR_FIELD_NAME: u64 = 1 << 4;
pub const UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING: u64 = 1 << 5;
pub const UCP_WORKER_ADDRESS_FLAG_NET_ONLY: u32 = 1 << 0;
pub const UCP_WORKER_ADDRESS_ATTR_FIELD_UID: u64 = 1 << 0;

pub const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
pub const UCP_EP_PARAM_FIELD_USER_DATA: u64 = 1 << 3;
pub const UCP_EP_PARAM_FIELD_SOCK_ADDR: u64 = 1 << 4;
pub const UCP_EP_PARAM_FIELD_FLAGS: u64 = 1 << 5;
pub const UCP_EP_PARAM_FIELD_CONN_REQUEST: u64 = 1 << 6;
pub const UCP_EP_PARAM_FIELD_NAME: u64 = 1 << 7;
pub const UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR: u64 = 1 << 8;
pub const UCP_EP_PARAMS_FLAGS_CLIENT_SERVER: c_uint = 1 << 0;
pub const UCP_EP_PARAMS_FLAGS_NO_LOOPBACK: c_uint = 1 << 1;
pub const UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID: c_uint = 1 << 2;

pub type ucp_err_handling_mode_t = c_uint;
pub const UCP_ERR_HANDLING_MODE_NONE: ucp_err_handling_mode_t = 0;
pub const UCP_ERR_HANDLING_MODE_PEER: ucp_err_handling_mode_t = 1;
pub const UCP_ERR_HANDLING_MODE_FAILOVER: ucp_err_handling_mode_t = 2;

pub const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;
pub const UCP_EP_CLOSE_MODE_FORCE: c_uint = 0;
pub const UCP_EP_CLOSE_MODE_FLUSH: c_uint = 1;

pub const UCP_EP_ATTR_FIELD_NAME: u64 = 1 << 0;
pub const UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR: u64 = 1 << 1;
pub const UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR: u64 = 1 << 2;
pub const UCP_EP_ATTR_FIELD_TRANSPORTS: u64 = 1 << 3;
pub const UCP_EP_ATTR_FIELD_USER_DATA: u64 = 1 << 4;
pub const UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE: u64 = 1 << 0;
pub const UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME: u64 = 1 << 0;

pub const UCP_LISTENER_PARAM_FIELD_SOCK_ADDR: u64 = 1 << 0;
pub const UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER: u64 = 1 << 1;
pub const UCP_LISTENER_PARAM_FIELD_CONN_HANDLER: u64 = 1 << 2;
pub const UCP_LISTENER_ATTR_FIELD_SOCKADDR: u64 = 1 << 0;
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR: u64 = 1 << 0;
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID: u64 = 1 << 1;

/// A class in the low bits. Above them, an element's size or a generic type's address.
pub type ucp_datatype_t = u64;
pub const UCP_DATATYPE_CONTIG: ucp_datatype_t = 0;
pub const UCP_DATATYPE_STRIDED: ucp_datatype_t = 1;
pub const UCP_DATATYPE_IOV: ucp_datatype_t = 2;
pub const UCP_DATATYPE_SGL: ucp_datatype_t = 4;
pub const UCP_DATATYPE_GENERIC: ucp_datatype_t = 7;
pub const UCP_DATATYPE_SHIFT: ucp_datatype_t = 3;
pub const UCP_DATATYPE_CLASS_MASK: ucp_datatype_t = 7;
pub const UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE: u64 = 1 << 0;
pub const UCP_DATATYPE_ATTR_FIELD_BUFFER: u64 = 1 << 1;
pub const UCP_DATATYPE_ATTR_FIELD_COUNT: u64 = 1 << 2;

pub const UCP_OP_ATTR_FIELD_REQUEST: u32 = 1 << 0;
pub const UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
pub const UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
pub const UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
pub const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
pub const UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5;
pub const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
pub const UCP_OP_ATTR_FIELD_RECV_INFO: u32 = 1 << 7;
pub const UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
pub const UCP_OP_ATTR_FIELD_REMOTE_DATATYPE: u32 = 1 << 9;
pub const UCP_OP_ATTR_FIELD_REMOTE: u32 = 1 << 10;
pub const UCP_OP_ATTR_FIELD_REMOTE_COUNT: u32 = 1 << 11;
pub const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
pub const UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17;
pub const UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18;
pub const UCP_OP_ATTR_FLAG_MULTI_SEND: u32 = 1 << 19;

pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING: u64 = 1 << 0;
pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE: u64 = 1 << 1;
pub const UCP_REQUEST_ATTR_FIELD_STATUS: u64 = 1 << 2;
pub const UCP_REQUEST_ATTR_FIELD_MEM_TYPE: u64 = 1 << 3;

pub const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_MAP_PARAM_FIELD_FLAGS: u64 = 1 << 2;
pub const UCP_MEM_MAP_PARAM_FIELD_PROT: u64 = 1 << 3;
pub const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
pub const UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER: u64 = 1 << 5;
pub const UCP_MEM_MAP_NONBLOCK: c_uint = 1 << 0;
pub const UCP_MEM_MAP_ALLOCATE: c_uint = 1 << 1;
pub const UCP_MEM_MAP_FIXED: c_uint = 1 << 2;
pub const UCP_MEM_MAP_SYMMETRIC_RKEY: c_uint = 1 << 3;
pub const UCP_MEM_MAP_LOCK: c_uint = 1 << 4;
pub const UCP_MEM_MAP_PROT_LOCAL_READ: c_uint = 1 << 0;
pub const UCP_MEM_MAP_PROT_LOCAL_WRITE: c_uint = 1 << 1;
pub const UCP_MEM_MAP_PROT_REMOTE_READ: c_uint = 1 << 8;
pub const UCP_MEM_MAP_PROT_REMOTE_WRITE: c_uint = 1 << 9;

pub const UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_ATTR_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ATTR_FIELD_MEM_TYPE: u64 = 1 << 2;
pub const UCP_MEMH_PACK_PARAM_FIELD_FLAGS: u64 = 1 << 0;
pub const UCP_MEMH_PACK_FLAG_EXPORT: u64 = 1 << 0;
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_ADVISE_PARAM_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADVICE: u64 = 1 << 2;

pub type ucp_mem_advice_t = c_uint;
pub const UCP_MADV_NORMAL: ucp_mem_advice_t = 0;
pub const UCP_MADV_WILLNEED: ucp_mem_advice_t = 1;

pub type ucp_atomic_op_t = c_uint;
pub const UCP_ATOMIC_OP_ADD: ucp_atomic_op_t = 0;
pub const UCP_ATOMIC_OP_SWAP: ucp_atomic_op_t = 1;
pub const UCP_ATOMIC_OP_CSWAP: ucp_atomic_op_t = 2;
pub const UCP_ATOMIC_OP_AND: ucp_atomic_op_t = 3;
pub const UCP_ATOMIC_OP_OR: ucp_atomic_op_t = 4;
pub const UCP_ATOMIC_OP_XOR: ucp_atomic_op_t = 5;
pub const UCP_ATOMIC_OP_LAST: ucp_atomic_op_t = 6;

pub type ucp_atomic_post_op_t = c_uint;
pub const UCP_ATOMIC_POST_OP_ADD: ucp_atomic_post_op_t = 0;
pub const UCP_ATOMIC_POST_OP_AND: ucp_atomic_post_op_t = 1;
pub const UCP_ATOMIC_POST_OP_OR: ucp_atomic_post_op_t = 2;
pub const UCP_ATOMIC_POST_OP_XOR: ucp_atomic_post_op_t = 3;
pub const UCP_ATOMIC_POST_OP_LAST: ucp_atomic_post_op_t = 4;

pub type ucp_atomic_fetch_op_t = c_uint;
pub const UCP_ATOMIC_FETCH_OP_FADD: ucp_atomic_fetch_op_t = 0;
pub const UCP_ATOMIC_FETCH_OP_SWAP: ucp_atomic_fetch_op_t = 1;
pub const UCP_ATOMIC_FETCH_OP_CSWAP: ucp_atomic_fetch_op_t = 2;
pub const UCP_ATOMIC_FETCH_OP_FAND: ucp_atomic_fetch_op_t = 3;
pub const UCP_ATOMIC_FETCH_OP_FOR: ucp_atomic_fetch_op_t = 4;
pub const UCP_ATOMIC_FETCH_OP_FXOR: ucp_atomic_fetch_op_t = 5;
pub const UCP_ATOMIC_FETCH_OP_LAST: ucp_atomic_fetch_op_t = 6;

pub const UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1 << 0;
pub const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
pub const UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
pub const UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
pub const UCP_AM_FLAG_WHOLE_MSG: u32 = 1 << 0;
pub const UCP_AM_FLAG_PERSISTENT_DATA: u32 = 1 << 1;
pub const UCP_AM_SEND_FLAG_REPLY: u32 = 1 << 0;
pub const UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
pub const UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2;
pub const UCP_AM_SEND_FLAG_COPY_HEADER: u32 = 1 << 3;
pub const UCP_AM_SEND_REPLY: u32 = 1 << 0;
pub const UCP_AM_RECV_ATTR_FIELD_REPLY_EP: u64 = 1 << 0;
pub const UCP_AM_RECV_ATTR_FLAG_DATA: u64 = 1 << 16;
pub const UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
pub const UCP_CB_PARAM_FLAG_DATA: c_uint = 1 << 0;

pub const UCP_STREAM_RECV_FLAG_WAITALL: u32 = 1 << 0;
