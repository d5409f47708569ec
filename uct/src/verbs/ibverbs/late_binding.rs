//! The functions of libibverbs that are called, and are not inline in its header.

/// Has the binary that invokes it [load libibverbs on first use](ucs::late_binding).
#[macro_export]
macro_rules! bind_verbs_late {
    () => {
        ucs::stand_ins! {
            c"libibverbs.so.1" from "libibverbs1":
            fn ibv_ack_async_event(event: *mut ());
            fn ibv_ack_cq_events(cq: *mut (), count: u32);
            fn ibv_alloc_pd(context: *mut ()) -> *mut ();
            fn ibv_close_device(context: *mut ()) -> i32;
            fn ibv_create_ah(pd: *mut (), attributes: *mut ()) -> *mut ();
            fn ibv_create_comp_channel(context: *mut ()) -> *mut ();
            fn ibv_create_cq(context: *mut (), size: i32, tag: *mut (), channel: *mut (), vector: i32)
                -> *mut ();
            fn ibv_create_qp(pd: *mut (), attributes: *mut ()) -> *mut ();
            fn ibv_create_srq(pd: *mut (), attributes: *mut ()) -> *mut ();
            fn ibv_dealloc_pd(pd: *mut ()) -> i32;
            fn ibv_dereg_mr(mr: *mut ()) -> i32;
            fn ibv_destroy_ah(ah: *mut ()) -> i32;
            fn ibv_destroy_comp_channel(channel: *mut ()) -> i32;
            fn ibv_destroy_cq(cq: *mut ()) -> i32;
            fn ibv_destroy_qp(qp: *mut ()) -> i32;
            fn ibv_destroy_srq(srq: *mut ()) -> i32;
            fn ibv_event_type_str(event: u32) -> *mut ();
            fn ibv_fork_init() -> i32;
            fn ibv_free_device_list(list: *mut ());
            fn ibv_get_async_event(context: *mut (), event: *mut ()) -> i32;
            fn ibv_get_cq_event(channel: *mut (), cq: *mut (), tag: *mut ()) -> i32;
            fn ibv_get_device_list(count: *mut ()) -> *mut ();
            fn ibv_get_device_name(device: *mut ()) -> *mut ();
            fn ibv_modify_qp(qp: *mut (), attributes: *mut (), mask: i32) -> i32;
            fn ibv_open_device(device: *mut ()) -> *mut ();
            fn ibv_qp_to_qp_ex(qp: *mut ()) -> *mut ();
            fn ibv_query_device(context: *mut (), attributes: *mut ()) -> i32;
            fn ibv_query_gid(context: *mut (), port: u8, index: i32, gid: *mut ()) -> i32;
            fn ibv_query_pkey(context: *mut (), port: u8, index: i32, key: *mut ()) -> i32;
            fn ibv_query_port(context: *mut (), port: u8, attributes: *mut ()) -> i32;
            fn ibv_reg_mr(pd: *mut (), start: *mut (), len: usize, access: i32) -> *mut ();
        }
    };
}
