#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uct::fuzz::ring(bytes);
    uct::fuzz::shared_copy(bytes);
});
