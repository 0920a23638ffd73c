//! What a task runs, and on which kind of lane.

use std::sync::Arc;
use std::time::Duration;

use gpulanes_device::graph::{Arena, ReplayBody};
use gpulanes_device::plan::Plan;
use gpulanes_device::{LaneKind, Op};

pub(crate) struct Body {
    /// This must not be the last handle on a user's data, because that data must not be dropped
    /// under a lock of the scheduler.
    pub(crate) op: Arc<dyn Op>,
    pub(crate) kind: LaneKind,
    pub(crate) cost: Option<Duration>,
    pub(crate) exclusive: bool,
    pub(crate) scratch: usize,
    pub(crate) use_reserve: bool,
    /// The arenas of a graph, whose blocks the task holds besides those of its operands.
    pub(crate) arenas: Option<Arc<[Arc<Arena>]>>,
    /// Why the task cannot be recorded, if it cannot.
    pub(crate) unrecordable: Option<&'static str>,
    /// If set, other scopes may later depend on the task, so it cannot be cancelled and uses no
    /// tokens.
    pub(crate) is_auxiliary: bool,
    /// If set, the task's one new tensor is a cached copy.
    pub(crate) fills_cache: bool,
}

/// The parts of a [`Body`] that admission needs.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionFlags {
    pub(super) use_reserve: bool,
    pub(super) is_auxiliary: bool,
    pub(super) fills_cache: bool,
}

impl Body {
    pub(super) fn flags(&self) -> AdmissionFlags {
        let Self { use_reserve, is_auxiliary, fills_cache, .. } = *self;
        AdmissionFlags { use_reserve, is_auxiliary, fills_cache }
    }

    pub(crate) fn new(op: Arc<dyn Op>, kind: LaneKind, cost: impl Into<Option<Duration>>) -> Self {
        Self {
            op,
            kind,
            cost: cost.into(),
            exclusive: false,
            scratch: 0,
            use_reserve: false,
            arenas: None,
            unrecordable: None,
            is_auxiliary: false,
            fills_cache: false,
        }
    }

    pub(crate) fn auxiliary(self) -> Self {
        Self { is_auxiliary: true, ..self }
    }

    pub(crate) fn replay(replay: ReplayBody) -> Self {
        Self {
            exclusive: replay.exclusive,
            arenas: Some(replay.arenas),
            ..Self::new(replay.op, LaneKind::Compute, replay.cost)
        }
    }

    pub(crate) fn planned(planned: Plan) -> Self {
        Self {
            exclusive: planned.exclusive,
            scratch: planned.scratch,
            ..Self::new(planned.op, LaneKind::Compute, planned.cost)
        }
    }
}
