//! Logs the order in which tasks are issued.
#![allow(unsafe_code, reason = "makes a CUDA body that enqueues nothing")]

use std::sync::Arc;
use std::time::Duration;

use gpulanes::Scope;
use gpulanes::ops::{Custom, CustomOp};
use parking_lot::Mutex;

/// Makes tasks that log their names when they are issued.
#[derive(Clone, Default)]
pub struct IssueLog(Arc<Mutex<Vec<&'static str>>>);

impl IssueLog {
    /// A short task that changes nothing, and logs `name` when it is issued.
    pub fn task(&self, scope: &Scope, name: &'static str) -> Custom {
        let [on_cpu, on_cuda] = [self.clone(), self.clone()];
        let op = CustomOp::new(name).on_cpu(move |_| on_cpu.push(name));
        // SAFETY: the body enqueues nothing, and no test declares that it overwrites an operand.
        let op = unsafe { op.on_cuda(move |_| on_cuda.push(name)) };
        scope.custom(&op).cost(Duration::from_micros(5))
    }

    /// The names that have been logged so far.
    pub fn entries(&self) -> Vec<&'static str> {
        self.0.lock().clone()
    }

    fn push(&self, name: &'static str) -> Result<(), gpulanes::ops::BodyError> {
        self.0.lock().push(name);
        Ok(())
    }
}
