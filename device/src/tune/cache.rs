//! The file that keeps the tuner's choices. No trouble with it is more than a warning.
//!
//! A writer locks a second file beside it, reads what others have added, and renames a whole new
//! file into place. So readers need no lock, and no process loses another's choices.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(super) const USUAL_NAME: &str = "tuning-v1.json";
const VERSION: u64 = 1;
/// Beyond this many, the oldest choices are forgotten.
const MAX_CHOICES: usize = 16_384;

/// All that a choice depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Question {
    pub(super) gpu: String,
    pub(super) library: String,
    pub(super) objective: String,
    pub(super) problem: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    question: Question,
    choice: String,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// Oldest first.
    choices: Vec<Entry>,
}

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error("it has format version {0}, and this gpulanes knows {VERSION}")]
    Version(u64),
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) struct Cache {
    /// `None` once it has turned out that choices cannot be saved.
    path: Option<PathBuf>,
    entries: Vec<Entry>,
}

impl Cache {
    pub(super) fn open(path: Option<PathBuf>) -> Self {
        // Renaming must replace a link's target, not the link.
        let path = path.map(|path| fs::canonicalize(&path).unwrap_or(path));
        let entries = path.as_deref().map_or(Ok(Vec::new()), read).unwrap_or_else(|trouble| {
            tracing::warn!(?path, %trouble, "the tuning cache is ignored");
            Vec::new()
        });
        Self { path, entries }
    }

    pub(super) fn warn_if_stale(&self, gpu: &str, libraries: &[String]) {
        let is_current = |Entry { question, .. }: &Entry| {
            question.gpu == gpu && libraries.contains(&question.library)
        };
        if !self.entries.is_empty() && !self.entries.iter().any(is_current) {
            tracing::warn!(
                path = ?self.path,
                gpu,
                ?libraries,
                "the tuning cache is ignored: it was made for other GPUs or libraries"
            );
        }
    }

    pub(super) fn get(&self, question: &Question) -> Option<&str> {
        self.entries.iter().find(|entry| entry.question == *question).map(|entry| &*entry.choice)
    }

    pub(super) fn put(&mut self, question: Question, choice: &str) {
        let entry = Entry { question, choice: choice.into() };
        match self.path.as_deref().map(|path| save(path, &entry)) {
            Some(Ok(entries)) => return self.entries = entries,
            Some(Err(trouble)) => {
                let path = self.path.take();
                tracing::warn!(?path, %trouble, "tuning choices are not saved");
            }
            None => {}
        }
        add(&mut self.entries, entry);
    }
}

fn add(entries: &mut Vec<Entry>, entry: Entry) {
    entries.retain(|known| known.question != entry.question);
    entries.push(entry);
    entries.drain(..entries.len().saturating_sub(MAX_CHOICES));
}

fn read(path: &Path) -> Result<Vec<Entry>, Trouble> {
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
        other => Err(Trouble::Version(other)),
    }
}

/// Adds `entry` to the file, and returns all that is in it now.
fn save(path: &Path, entry: &Entry) -> Result<Vec<Entry>, Trouble> {
    let path = &std::path::absolute(path)?;
    let beside = |ending: &str| {
        let mut name = path.clone().into_os_string();
        name.push(ending);
        PathBuf::from(name)
    };
    let folder = path.parent().ok_or(io::Error::from(ErrorKind::IsADirectory))?;
    // Nothing is made beside what is no cache of this version.
    if let Err(trouble @ (Trouble::Version(_) | Trouble::Io(_))) = read(path) {
        return Err(trouble);
    }
    fs::create_dir_all(folder)?;
    let lock = File::options().create(true).append(true).open(beside(".lock"))?;
    lock.lock()?;
    let mut choices = match read(path) {
        // It may be some other file that was named by mistake.
        Err(Trouble::Damaged(_)) => fs::rename(path, beside(".damaged")).map(|()| Vec::new())?,
        outcome => outcome?,
    };
    add(&mut choices, entry.clone());
    let contents = Contents { version: VERSION, choices };
    // The lock makes this name ours.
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

    fn question(problem: impl ToString) -> Question {
        Question {
            gpu: "H100".into(),
            library: "cuDNN 9.14.0".into(),
            objective: "latency".into(),
            problem: problem.to_string(),
        }
    }

    fn with_file(contents: &str) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache.json");
        fs::write(&path, contents).unwrap();
        (folder, path)
    }

    #[test]
    fn version_1_opens_and_answers_only_its_own_question() {
        let (_folder, path) = with_file(
            r#"{"version": 1, "choices": [{"gpu": "H100", "library": "cuDNN 9.14.0",
                "objective": "latency", "problem": "conv", "choice": "engine 3"}]}"#,
        );
        let (cache, asked) = (Cache::open(Some(path)), question("conv"));
        assert_eq!(cache.get(&asked), Some("engine 3"));
        for other in [
            Question { gpu: "H200".into(), ..asked.clone() },
            Question { library: "cuDNN 9.15.0".into(), ..asked.clone() },
            Question { objective: "throughput".into(), ..asked.clone() },
            question("gemm"),
        ] {
            assert_eq!(cache.get(&other), None);
        }
    }

    #[test]
    fn writers_at_once_lose_nothing_and_readers_see_whole_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("new/cache.json");
        thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    let mut cache = Cache::open(Some(path.clone()));
                    for index in 0..10 {
                        cache.put(question(10 * writer + index), "first");
                        cache.put(question(10 * writer + index), "second");
                        assert!(read(path).unwrap().len() > index);
                    }
                });
            }
        });
        let cache = Cache::open(Some(path.clone()));
        assert!(
            cache.entries.len() == 40
                && (0..40).all(|index| cache.get(&question(index)) == Some("second"))
        );
    }

    #[test]
    fn a_damaged_file_is_set_aside() {
        for damaged in
            [r#"{"version": 1, "choices": [{"gpu": "H1"#, "my notes", r#"{"version": 1}"#]
        {
            let (folder, path) = with_file(damaged);
            assert!(matches!(read(&path), Err(Trouble::Damaged(_))));
            Cache::open(Some(path.clone())).put(question("conv"), "engine 3");
            assert_eq!(Cache::open(Some(path)).get(&question("conv")), Some("engine 3"));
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
            cache.put(question("conv"), "engine 3");
            assert_eq!(cache.get(&question("conv")), Some("engine 3"));
        }
        assert_eq!(fs::read_to_string(path).unwrap(), newer);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
