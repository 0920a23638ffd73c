//! The file that `--trace` names.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpulanes::Trace;

/// The file is opened before the run, so that a bad path fails early, but is truncated only after the
/// run.
pub struct TraceFile<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> TraceFile<'a> {
    pub fn open(path: &'a Path, workload: Option<&Path>) -> Result<Self> {
        let real = |path| fs::canonicalize(path).ok();
        let is_workload = real(path).is_some_and(|path| Some(path) == workload.and_then(real));
        ensure!(
            !is_workload,
            "{} is the workload; name another file for the trace",
            path.display()
        );
        let file = File::options().create(true).append(true).open(path);
        Ok(Self { path, file: file.with_context(|| unwritable(path))? })
    }

    pub fn write(self, trace: &Trace) -> Result<()> {
        let write = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            trace.write_json(&self.file)
        };
        write().with_context(|| unwritable(self.path))
    }
}

fn unwritable(path: &Path) -> String {
    format!("the trace cannot be written to {}", path.display())
}
