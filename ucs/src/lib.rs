//! Ferrule's services: locks, the async thread, pools, settings and errors.
