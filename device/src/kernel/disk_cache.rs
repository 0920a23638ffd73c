//! Keeps compiled kernels on disk between runs.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::Path;

use crate::error::DeviceError;

/// The folder of this version of the cache. A file there is the checksum of an image (eight bytes,
/// little-endian) and then the image. A file that does not match is compiled again and replaced.
const CACHE_FOLDER: &str = "kernels-v1";

/// Returns the image that is stored under `key`, or else the one that `compile` makes, which is
/// then stored. The key must cover everything that the image depends on. A cache that cannot be
/// written is not an error.
pub(crate) fn get_or_compile(
    key: impl Hash,
    compile: impl FnOnce() -> Result<Vec<u8>, DeviceError>,
) -> Result<Vec<u8>, DeviceError> {
    let name = format!("{:016x}", checksum(key));
    let path = crate::folders::cache().map(|folder| folder.join(CACHE_FOLDER).join(name));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    let image = compile()?;
    if let Some(Err(error)) = path.as_deref().map(|path| write(path, &image)) {
        tracing::debug!(%error, ?path, "a compiled kernel was not cached");
    }
    Ok(image)
}

/// Hashes `value`. The hash may differ between Rust releases, which only costs a recompilation.
fn checksum(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (sum, image) = file.split_first_chunk()?;
    (u64::from_le_bytes(*sum) == checksum(image)).then(|| image.to_vec())
}

/// Writes the file atomically, so that processes may share the folder.
fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(image).to_le_bytes())?;
    file.write_all(image)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for len in 0..whole.len() {
            fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
