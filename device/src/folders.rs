//! Where files are kept between runs.

use std::env;
use std::path::PathBuf;

/// Returns this user's cache folder for gpulanes, which need not exist yet.
pub(crate) fn cache() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(caches.join("gpulanes"))
}
