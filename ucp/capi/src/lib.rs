//! Ferrule behind the C ABI of UCX.
