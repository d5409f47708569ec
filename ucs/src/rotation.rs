//! Fair turns for a line of waiters, such as the endpoints that wait for a transport's buffers.
//!
//! Thousands of those would crowd out the completions that they wait for, so a poll visits only
//! some, which then go to the back. The first may take all the room, so each must come first in time.

/// How many of a line of `len` get a turn. If all do, the line must be rotated by one.
pub fn turns_among(len: usize) -> usize {
    let is_coprime = |prime: &usize| !len.is_multiple_of(*prime);
    if len <= 64 { len } else { [61, 59, 53, 47, 43, 41].into_iter().find(is_coprime).unwrap_or(1) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn each_of_a_long_line_comes_first_in_time() {
        for len in (65..400).chain([61 * 59]) {
            let firsts: HashSet<_> = (0..len).map(|poll| poll * turns_among(len) % len).collect();
            assert!(firsts.len() == len && (40..=64).contains(&turns_among(len)), "among {len}");
        }
    }
}
