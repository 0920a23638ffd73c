//! Notes the order in which tasks are issued.
#![allow(unsafe_code, reason = "makes a CUDA body that enqueues nothing")]

use std::sync::Arc;
use std::time::Duration;

use gpulanes::Scope;
use gpulanes::ops::{Custom, CustomOp};
use parking_lot::Mutex;

/// The names of its tasks that have run.
#[derive(Clone, Default)]
pub struct Logbook(Arc<Mutex<Vec<&'static str>>>);

impl Logbook {
    /// A short task that changes nothing, and notes its name when it is issued.
    pub fn task(&self, scope: &Scope, name: &'static str) -> Custom {
        let [on_cpu, on_cuda] = [self.clone(), self.clone()];
        let op = CustomOp::new(name).on_cpu(move |_| on_cpu.note(name));
        // SAFETY: it enqueues nothing, and no test declares an operand of it overwritten.
        let op = unsafe { op.on_cuda(move |_| on_cuda.note(name)) };
        scope.custom(&op).cost(Duration::from_micros(5))
    }

    /// The names so far.
    pub fn entries(&self) -> Vec<&'static str> {
        self.0.lock().clone()
    }

    fn note(&self, name: &'static str) -> Result<(), gpulanes::ops::BodyError> {
        self.0.lock().push(name);
        Ok(())
    }
}
