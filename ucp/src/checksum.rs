//! The CRC that ends an address or a key. It catches damage, not forgery.

/// Overwrites the last four bytes with the checksum of the rest.
pub fn seal(bytes: &mut [u8]) {
    if let Some((body, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = crc32fast::hash(body).to_le_bytes();
    }
}

pub fn is_sealed(bytes: &[u8]) -> bool {
    bytes
        .split_last_chunk()
        .is_some_and(|(body, checksum)| *checksum == crc32fast::hash(body).to_le_bytes())
}
