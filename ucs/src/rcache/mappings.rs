//! Which mappings hold some pages, and whether anything but this process can replace those.

use crate::{log, segment};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const MAPS: &str = "/proc/thread-self/maps";

/// Whether the process has a quarter of the mappings that Linux allows by default.
///
/// A new mapping never merges with a watched neighbour, so watching each buffer that a program
/// allocates would in the end make `malloc` fail. Counting is slow, so only some calls do.
pub fn are_many() -> bool {
    const MANY: usize = 16384;
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    static ARE_MANY: AtomicBool = AtomicBool::new(false);
    if CALLS.fetch_add(1, Relaxed) % 256 == 255
        && let Ok(maps) = File::open(MAPS)
    {
        let are_many = BufReader::new(maps).split(b'\n').nth(MANY).is_some();
        if !ARE_MANY.swap(are_many, Relaxed) && are_many {
            log!(
                Info,
                "new memory is registered for each transfer: there are over {MANY} mappings"
            );
        }
    }
    ARE_MANY.load(Relaxed)
}

/// The extent of the whole mappings that hold `pages`, if only an unmap can replace them.
/// The pages of a file, a memfd too, also go with `ftruncate`. Our own segments are sealed against that.
pub fn stable_around(pages: &Range<usize>) -> Option<Range<usize>> {
    static EXPLAINED: Once = Once::new();
    let explain = |why: &_| {
        EXPLAINED.call_once(|| log!(Info, "memory is registered for each transfer: /proc: {why}"));
    };
    let maps = BufReader::new(File::open(MAPS).inspect_err(explain).ok()?);
    // A file's name need not be UTF-8.
    let lines = maps.split(b'\n').map_while(Result::ok);
    extent(lines.filter_map(|line| parse(&String::from_utf8_lossy(&line))), pages)
}

/// A mapping's addresses, and whether it is stable.
fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, inode, name) = (fields.next()?, fields.nth(2)?, fields.next());
    let is_anonymous = inode == "0" || name == Some("/anon_hugepage");
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    let is_ours = name.is_some_and(segment::is_ours);
    Some((address(start)?..address(end)?, is_ours || (is_anonymous && rights.ends_with('p'))))
}

fn extent(
    mappings: impl Iterator<Item = (Range<usize>, bool)>,
    pages: &Range<usize>,
) -> Option<Range<usize>> {
    let mut found = pages.start..pages.start;
    for (mapping, is_stable) in mappings.skip_while(|(mapping, _)| mapping.end <= pages.start) {
        if !is_stable || mapping.start > found.end {
            break;
        }
        found = found.start.min(mapping.start)..mapping.end;
        if found.end >= pages.end {
            return Some(found);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_stable_memory_has_an_extent() {
        let maps = "10-20 rw-p 00000000 00:00 0                [heap]
                    20-30 rw-p 00000000 00:00 0
                    30-40 rw-s 00000000 00:01 77               /memfd:x (deleted)
                    40-50 rw-p 00000000 00:0f 78               /anon_hugepage (deleted)
                    60-70 rw-p 00000000 00:00 0
                    70-80 rw-p 00001000 00:19 79               /dev/shm/a b
                    80-88 rw-s 00000000 00:01 80               /memfd:ferrule (deleted)";
        let around = |pages| extent(maps.lines().filter_map(parse), &pages);
        assert_eq!(around(0x14..0x18), Some(0x10..0x20));
        assert_eq!(around(0x14..0x30), Some(0x10..0x30));
        assert_eq!(around(0x40..0x44), Some(0x40..0x50));
        assert_eq!(around(0x80..0x84), Some(0x80..0x88));
        for pages in [0x8..0x14, 0x28..0x34, 0x30..0x34, 0x48..0x64, 0x70..0x74, 0x90..0x94] {
            assert_eq!(around(pages.clone()), None, "{pages:x?}");
        }
    }
}
