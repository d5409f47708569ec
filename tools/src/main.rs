//! The ferrule command: perftest, info and run.

fn main() {}
