//! Fast messaging and remote memory access between processes.
