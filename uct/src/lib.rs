//! Ferrule's transports: shared memory, TCP and RDMA behind one trait.
