//! The key under which a tuned choice is stored. All text here is part of the tuning cache's
//! format.

use std::hash::Hasher;

use fnv::FnvHasher;
use serde::{Deserialize, Serialize};

use crate::backend::GpuDevice;
use crate::plan::algorithm::{Candidate, Objective, Problem, Target, TrialOperand};

/// Everything that a choice depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TuningKey {
    pub(super) gpu: String,
    pub(super) library: String,
    pub(super) objective: String,
    pub(super) problem: String,
    /// A checksum of the candidates' names, so that a new candidate gets its trial. An entry without one
    /// matches no problem, but stays in the file for the release that wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) candidates: Option<String>,
}

impl TuningKey {
    pub(super) fn new<P: Problem>(
        problem: &P,
        candidates: &[Candidate<'_>],
        objective: Objective,
        target: Target<'_>,
    ) -> Self {
        Self {
            gpu: target.gpu.info().name.clone(),
            library: library_version(target.gpu, P::LIBRARY),
            objective: match objective {
                Objective::Latency => "latency".into(),
                Objective::Throughput => "throughput".into(),
            },
            problem: describe(problem, target.memory_limit),
            candidates: Some(checksum(candidates.iter().map(|candidate| &*candidate.name))),
        }
    }
}

/// Returns the 64-bit FNV-1a hash of the sorted names, each followed by a newline.
fn checksum<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let (mut names, mut hasher) = (Vec::from_iter(names), FnvHasher::default());
    names.sort_unstable();
    for name in names {
        hasher.write(name.as_bytes());
        hasher.write(b"\n");
    }
    format!("{:016x}", hasher.finish())
}

/// Returns the problem's settings, and then the extents and strides of each operand.
pub(crate) fn describe(problem: &impl Problem, memory_limit: usize) -> String {
    let operands = problem.operands().into_iter().map(|TrialOperand { desc, .. }| {
        let alignment = if desc.aligned { "" } else { " unaligned" };
        format!(
            "; {} by {}{alignment}",
            comma_separated(&desc.geometry.dims),
            comma_separated(&desc.geometry.strides)
        )
    });
    [problem.settings(memory_limit)].into_iter().chain(operands).collect()
}

/// Joins the numbers with commas.
pub(crate) fn comma_separated(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// Returns the library's name with the version that is loaded.
pub(super) fn library_version(gpu: &GpuDevice, name: &str) -> String {
    let found = gpu.libraries().report().into_iter().find(|library| library.0 == name);
    let version = found.and_then(|library| library.1.ok()).map(|found| found.version.clone());
    format!("{name} {}", version.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_stable_and_tells_sets_of_candidates_apart() {
        let of = |names: &[&str]| checksum(names.iter().copied());
        assert_eq!(of(&[]), "cbf29ce484222325");
        assert_eq!(of(&["a", "b"]), of(&["b", "a"]));
        assert!([&["a"][..], &["ab"], &["a", "b", "c"]].iter().all(|it| of(it) != of(&["a", "b"])));
    }
}
