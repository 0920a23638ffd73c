//! Slow work that precedes tasks, done on background threads: compiling, planning and capturing.
//!
//! A [`Deferred`] is a value that is computed once. A [`ThreadPool`] computes such values, and a
//! [`Cache`] keeps them by key. Submitters poll a value and never block on it.

mod cache;
mod deferred;
mod thread_pool;

pub use cache::CacheStats;
pub(crate) use cache::{Cache, Lookup};
pub(crate) use deferred::Deferred;
pub(crate) use thread_pool::ThreadPool;
