//! Why a server does not start.

use std::io;
use std::path::PathBuf;

/// Why a [`Server`](crate::Server) did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or contradicts another.
    #[error("{problem}")]
    #[non_exhaustive]
    Setting {
        /// What is wrong, with the values.
        problem: String,
    },
    /// The repository's folder cannot be read.
    #[error("cannot read the repository {}: {cause}", .path.display())]
    #[non_exhaustive]
    Repository {
        /// The folder.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A model that is not from the repository's folder cannot be served.
    #[error("cannot serve the model {name:?}: {reason}")]
    #[non_exhaustive]
    Model {
        /// The model's name.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
}
