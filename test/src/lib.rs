//! Tests that cross processes or hosts, or use outside programs.
