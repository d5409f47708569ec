//! Ferrule's benchmarks, and its comparison with UCX.
