//! Tokens, which order tasks that share no tensor.

use std::fmt;
use std::sync::Arc;

use gpulanes_device::{Admit, Committed, Edges, RemoteTask};
use parking_lot::{Mutex, MutexGuard};

/// Stands for something outside the runtime that tasks use, such as a file or a communicator. Tasks
/// that read and write a token are ordered as if it were a tensor, on any devices, and errors pass
/// from its writer to its readers in the same way.
///
/// [`Scope::reading`](crate::Scope::reading) and [`Scope::writing`](crate::Scope::writing) declare
/// these accesses for tasks of any op. A clone is the same token.
///
/// ```
/// use std::sync::mpsc;
/// use gpulanes::{Runtime, Token};
///
/// # fn main() -> Result<(), gpulanes::Error> {
/// let (rt, log) = (Runtime::builder().build()?, Token::new());
/// let (sender, lines) = mpsc::channel();
/// for line in 0..3 {
///     let sender = sender.clone();
///     rt.writing(&log).host_task("log", move |_| Ok(sender.send(line)?))?.submit()?;
/// }
/// rt.flush().wait()?;
/// assert!(lines.try_iter().eq(0..3));
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Token(Arc<Mutex<Users>>);

#[derive(Default)]
struct Users {
    writer: Option<RemoteTask>,
    readers: Vec<RemoteTask>,
}

impl Token {
    /// A token that no task has used. Its first readers wait for nothing.
    pub fn new() -> Self {
        Self::default()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Use {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
}

/// The tokens of a scope, in the order of their addresses, which is the order of locking.
#[derive(Clone, Default)]
pub(crate) struct Tokens(Vec<(Token, Use)>);

impl Tokens {
    pub(crate) fn entry(&mut self, token: &Token) -> &mut Use {
        let address = |token: &Token| Arc::as_ptr(&token.0);
        let found = self.0.binary_search_by_key(&address(token), |(known, _)| address(known));
        let index = found.unwrap_or_else(|index| {
            self.0.insert(index, (token.clone(), Use::default()));
            index
        });
        &mut self.0[index].1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Locks the tokens. The caller must already hold every lock that it admits the task under.
    pub(crate) fn lock(&self) -> LockedTokens<'_> {
        LockedTokens(self.0.iter().map(|(token, usage)| (token.0.lock(), *usage)).collect())
    }
}

/// Keeps other tasks, on any device, from using the tokens until this task is admitted.
#[derive(Default)]
pub(crate) struct LockedTokens<'a>(Vec<(MutexGuard<'a, Users>, Use)>);

impl LockedTokens<'_> {
    #[inline]
    pub(crate) fn find_edges(&self, admission: &impl Admit, edges: &mut Edges) {
        for (users, usage) in &self.0 {
            users.writer.iter().for_each(|writer| admission.add_edge(edges, writer, usage.reads));
            if usage.writes {
                users.readers.iter().for_each(|reader| admission.add_edge(edges, reader, false));
            }
        }
    }

    #[inline]
    pub(crate) fn add_task(self, task: &Committed<'_>) {
        for (mut users, usage) in self.0 {
            if usage.writes {
                *users = Users { writer: Some(task.remote()), readers: Vec::new() };
                continue;
            }
            let readers = &mut users.readers;
            // Removing complete readers only from a full list, and leaving it at least half empty,
            // keeps the amortised cost of a read constant.
            if readers.len() == readers.capacity() {
                readers.retain(|reader| !reader.task().is_complete());
                readers.reserve(readers.len());
            }
            readers.push(task.remote());
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, DeviceKind, Runtime, Token};

    #[test]
    fn a_token_keeps_no_entry_for_each_past_reader() {
        let rt = Runtime::builder().device(DeviceKind::Cpu).queue_capacity(16).build().unwrap();
        let token = Token::new();
        for _ in 0..5000 {
            rt.reading(&token).full(DType::F32, [1], 1.0).submit().unwrap();
        }
        assert!(token.0.lock().readers.len() < 200);
    }
}
