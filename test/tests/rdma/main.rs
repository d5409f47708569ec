//! RDMA on a real device. `make check-rdma` runs this inside `test/softroce-vm`.

mod libfabric;
mod transports;

/// The guest's port.
const DEVICE: &str = "rxe0:1";
