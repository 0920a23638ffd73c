//! Reads a whole file, up to a limit on its size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;

pub(super) fn read_file(path: &Path, limit: u64) -> io::Result<Bytes> {
    let too_large = || io::Error::other(format!("it has more than the {limit} bytes allowed"));
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    if len > limit {
        return Err(too_large());
    }
    bytes.try_reserve_exact(len as usize)?;
    // A pipe reports no length, so the limit is also checked while reading.
    match file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        true => Err(too_large()),
        false => Ok(bytes.into()),
    }
}
