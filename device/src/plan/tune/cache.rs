//! The file that keeps the tuner's choices. A problem with it is never more than a warning.
//!
//! A writer locks a second file beside it, reads what others have added, and renames a whole new
//! file into place. So readers need no lock, and no process loses another's choices.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::key::TuningKey;

pub(super) const DEFAULT_FILE_NAME: &str = "tuning-v1.json";
const VERSION: u64 = 1;
/// Beyond this many entries, the oldest choices are forgotten. Releases that stored no checksum of
/// the candidates kept up to 16,384 entries, and such a file still has room for a new entry beside
/// each old one.
const MAX_ENTRIES: usize = 65_536;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    key: TuningKey,
    choice: String,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// The choices, oldest first.
    choices: Vec<Entry>,
}

#[derive(Debug, thiserror::Error)]
enum CacheError {
    #[error("it has format version {0}, and this gpulanes knows {VERSION}")]
    Version(u64),
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) struct Cache {
    /// The file's path. This becomes `None` if it turns out that choices cannot be saved.
    path: Option<PathBuf>,
    entries: Vec<Entry>,
}

impl Cache {
    pub(super) fn open(path: Option<PathBuf>) -> Self {
        // Renaming must replace a link's target, not the link.
        let path = path.map(|path| fs::canonicalize(&path).unwrap_or(path));
        let entries = path.as_deref().map_or(Ok(Vec::new()), read).unwrap_or_else(|error| {
            tracing::warn!(?path, %error, "the tuning cache is ignored");
            Vec::new()
        });
        Self { path, entries }
    }

    pub(super) fn warn_if_stale(&self, gpu: &str, libraries: &[String]) {
        let is_current =
            |Entry { key, .. }: &Entry| key.gpu == gpu && libraries.contains(&key.library);
        if !self.entries.is_empty() && !self.entries.iter().any(is_current) {
            tracing::warn!(
                path = ?self.path,
                gpu,
                ?libraries,
                "the tuning cache is ignored: it was made for other GPUs or libraries"
            );
        }
    }

    pub(super) fn get(&self, key: &TuningKey) -> Option<&str> {
        self.entries.iter().find(|entry| entry.key == *key).map(|entry| &*entry.choice)
    }

    pub(super) fn put(&mut self, key: TuningKey, choice: &str) {
        let entry = Entry { key, choice: choice.into() };
        match self.path.as_deref().map(|path| save(path, &entry)) {
            Some(Ok(entries)) => return self.entries = entries,
            Some(Err(error)) => {
                let path = self.path.take();
                tracing::warn!(?path, %error, "tuning choices are not saved");
            }
            None => {}
        }
        add(&mut self.entries, entry);
    }
}

fn add(entries: &mut Vec<Entry>, entry: Entry) {
    entries.retain(|known| known.key != entry.key);
    entries.push(entry);
    entries.drain(..entries.len().saturating_sub(MAX_ENTRIES));
}

fn read(path: &Path) -> Result<Vec<Entry>, CacheError> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }

    let bytes = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a file").into()),
        _ => fs::read(path)?,
    };
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if bytes.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    match serde_json::from_slice::<Header>(bytes)?.version {
        VERSION => Ok(serde_json::from_slice::<Contents>(bytes)?.choices),
        other => Err(CacheError::Version(other)),
    }
}

/// Adds `entry` to the file, and returns all the entries that the file now has.
fn save(path: &Path, entry: &Entry) -> Result<Vec<Entry>, CacheError> {
    let path = &std::path::absolute(path)?;
    let beside = |ending: &str| {
        let mut name = path.clone().into_os_string();
        name.push(ending);
        PathBuf::from(name)
    };
    let folder = path.parent().ok_or(io::Error::from(ErrorKind::IsADirectory))?;
    // If the path names something other than a cache of this version, no file is created beside it.
    if let Err(error @ (CacheError::Version(_) | CacheError::Io(_))) = read(path) {
        return Err(error);
    }
    fs::create_dir_all(folder)?;
    let lock = File::options().create(true).append(true).open(beside(".lock"))?;
    lock.lock()?;
    let mut choices = match read(path) {
        // The damaged file is kept under another name, because it may be an unrelated file that was
        // named by mistake.
        Err(CacheError::Damaged(_)) => fs::rename(path, beside(".damaged")).map(|()| Vec::new())?,
        outcome => outcome?,
    };
    add(&mut choices, entry.clone());
    let contents = Contents { version: VERSION, choices };
    // No other process writes to this name while this one holds the lock.
    let mut file = File::create(beside(".new"))?;
    file.write_all(&serde_json::to_vec_pretty(&contents)?)?;
    file.sync_data()?;
    fs::rename(beside(".new"), path)?;
    Ok(contents.choices)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn key(problem: impl ToString) -> TuningKey {
        TuningKey {
            gpu: "H100".into(),
            library: "cuDNN 9.14.0".into(),
            objective: "latency".into(),
            problem: problem.to_string(),
            candidates: Some("0123".into()),
        }
    }

    fn with_file(contents: &str) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache.json");
        fs::write(&path, contents).unwrap();
        (folder, path)
    }

    #[test]
    fn version_1_opens_and_matches_only_an_equal_key() {
        let (_folder, path) = with_file(
            r#"{"version": 1, "choices": [{"gpu": "H100", "library": "cuDNN 9.14.0",
                "objective": "latency", "problem": "conv", "candidates": "0123", "choice": "engine 3"}]}"#,
        );
        let (cache, asked) = (Cache::open(Some(path)), key("conv"));
        assert_eq!(cache.get(&asked), Some("engine 3"));
        for other in [
            TuningKey { gpu: "H200".into(), ..asked.clone() },
            TuningKey { library: "cuDNN 9.15.0".into(), ..asked.clone() },
            TuningKey { objective: "throughput".into(), ..asked.clone() },
            TuningKey { candidates: Some("4567".into()), ..asked.clone() },
            key("gemm"),
        ] {
            assert_eq!(cache.get(&other), None);
        }
    }

    #[test]
    fn entries_without_candidates_are_timed_again_and_kept() {
        let released = include_str!("tuning-v1.json");
        let choices = |text: &str| {
            let contents: serde_json::Value = serde_json::from_str(text).unwrap();
            assert_eq!(contents["version"], 1);
            contents["choices"].as_array().unwrap().clone()
        };
        let (before, (_folder, path)) = (choices(released), with_file(released));
        let mut cache = Cache::open(Some(path.clone()));
        assert!(!before.is_empty() && cache.entries.len() == before.len());
        for entry in cache.entries.clone() {
            let key = TuningKey { candidates: Some("0123".into()), ..entry.key };
            assert_eq!(cache.get(&key), None);
            cache.put(key.clone(), "new kernel");
            assert_eq!(Cache::open(Some(path.clone())).get(&key), Some("new kernel"));
        }
        let after = choices(&fs::read_to_string(path).unwrap());
        assert_eq!((after.len(), &after[..before.len()]), (2 * before.len(), &before[..]));
    }

    #[test]
    fn concurrent_writers_lose_nothing_and_readers_see_whole_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("new/cache.json");
        thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    let mut cache = Cache::open(Some(path.clone()));
                    for index in 0..10 {
                        cache.put(key(10 * writer + index), "first");
                        cache.put(key(10 * writer + index), "second");
                        assert!(read(path).unwrap().len() > index);
                    }
                });
            }
        });
        let cache = Cache::open(Some(path.clone()));
        assert!(
            cache.entries.len() == 40
                && (0..40).all(|index| cache.get(&key(index)) == Some("second"))
        );
    }

    #[test]
    fn a_damaged_file_is_set_aside() {
        for damaged in
            [r#"{"version": 1, "choices": [{"gpu": "H1"#, "my notes", r#"{"version": 1}"#]
        {
            let (folder, path) = with_file(damaged);
            assert!(matches!(read(&path), Err(CacheError::Damaged(_))));
            Cache::open(Some(path.clone())).put(key("conv"), "engine 3");
            assert_eq!(Cache::open(Some(path)).get(&key("conv")), Some("engine 3"));
            assert_eq!(
                fs::read_to_string(folder.path().join("cache.json.damaged")).unwrap(),
                damaged
            );
        }
    }

    #[test]
    fn a_newer_format_or_a_folder_is_left_alone() {
        let newer = r#"{"version": 2, "choices": "of another shape"}"#;
        let (folder, path) = with_file(newer);
        for unusable in [path.clone(), folder.path().into()] {
            let mut cache = Cache::open(Some(unusable));
            cache.put(key("conv"), "engine 3");
            assert_eq!(cache.get(&key("conv")), Some("engine 3"));
        }
        assert_eq!(fs::read_to_string(path).unwrap(), newer);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
