//! The errors of loading and running a model.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A message lists this many of a model's unsupported parts.
const MAX_ITEMS_SHOWN: usize = 100;
const MAX_TEXT_CHARS: usize = 400;

/// Why a model was not loaded, or a run gave no outputs.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's file, or one with its weights, cannot be read.
    #[error("cannot read {}: {cause}", .path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
    /// The model is damaged, contradicts itself or is beyond a limit.
    #[error("{problem}")]
    #[non_exhaustive]
    Model {
        /// What is wrong, and where.
        problem: String,
    },
    /// The model needs operators or types that this crate does not have.
    #[error("the model uses features that are not supported:{}", listed(.items))]
    #[non_exhaustive]
    Unsupported {
        /// Each such input or output, and each operator with its count and its first node. Each has its reason.
        items: Vec<String>,
    },
    /// An input is unknown, missing, or not what the model declares.
    #[error("input {name:?} {problem}")]
    #[non_exhaustive]
    Input {
        /// The input.
        name: String,
        /// What is wrong, with the values.
        problem: String,
    },
    /// A node cannot work with the shapes or values that these inputs lead to.
    #[error("{node}: {problem}")]
    #[non_exhaustive]
    Node {
        /// The node's operator and name.
        node: String,
        /// What is wrong, with the values.
        problem: String,
    },
    /// An argument or setting is wrong.
    #[error("{problem}")]
    #[non_exhaustive]
    Argument {
        /// What is wrong, with the values.
        problem: String,
    },
    /// As many streams are open as their limit allows.
    #[error("{limit} stream(s) are open, which is the limit")]
    #[non_exhaustive]
    TooManyStreams {
        /// The limit.
        limit: usize,
    },
    /// The runtime refused or failed a task, for example for lack of memory or because of a deadline.
    #[error(transparent)]
    Runtime(#[from] gpulanes::Error),
}

fn listed(items: &[String]) -> String {
    let shown: String =
        items.iter().take(MAX_ITEMS_SHOWN).map(|item| format!("\n  {item}")).collect();
    match items.len().saturating_sub(MAX_ITEMS_SHOWN) {
        0 => shown,
        more => format!("{shown}\n  and {more} more"),
    }
}

/// Truncates `text` for a message, because a model can contain a name or a list of any length.
pub(crate) fn shortened(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

impl Error {
    pub(crate) fn file(path: &Path, cause: io::Error) -> Self {
        Self::File { path: path.into(), cause: Arc::new(cause) }
    }

    pub(crate) fn model(problem: impl ToString) -> Self {
        Self::Model { problem: problem.to_string() }
    }

    pub(crate) fn defect() -> Self {
        Self::model("a defect in gpulanes-onnx made this run panic")
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Runtime(gpulanes::Error::OutOfMemory { .. }))
    }

    pub(crate) fn input(name: &str, problem: impl ToString) -> Self {
        Self::Input { name: name.into(), problem: problem.to_string() }
    }

    pub(crate) fn argument(problem: impl ToString) -> Self {
        Self::Argument { problem: problem.to_string() }
    }
}

/// An error that does not yet say which part of the model it is about.
#[derive(Clone, Debug)]
pub(crate) enum Problem {
    Invalid(String),
    Unsupported(String),
}

impl Problem {
    pub(crate) fn in_node(self, node: &str) -> Error {
        match self {
            Self::Invalid(problem) => {
                Error::Node { node: node.into(), problem: shortened(&problem) }
            }
            Self::Unsupported(what) => {
                Error::Unsupported { items: vec![format!("{node}: {}", shortened(&what))] }
            }
        }
    }

    pub(crate) fn into_text(self) -> String {
        let (Self::Invalid(text) | Self::Unsupported(text)) = self;
        text
    }
}

pub(crate) type Result<T, E = Problem> = std::result::Result<T, E>;

/// A [`Problem::Invalid`] with this message.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::error::Problem::Invalid(format!($($message)*)) };
}

/// A [`Problem::Unsupported`] with this message.
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::error::Problem::Unsupported(format!($($message)*)) };
}

/// Returns a [`Problem::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {invalid, require, unsupported};
