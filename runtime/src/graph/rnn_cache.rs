//! A cache of graphs for single RNN calls that repeat. Eager callers use it automatically.
//!
//! A graph refers to the weights by their address, and copies every other operand in or out. It
//! owns no tensor and uses whichever weights are at that address, so a write to them does not
//! invalidate it.
#![allow(unsafe_code, reason = "guarantees that a recorded call's operands are right")]

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulanes_device::graph::{
    Argument, InstancePolicy, OperandCopy, Program, Region, ReplayBody, Replayer, Script, Step,
};
use gpulanes_device::ops::rnn::{Presence, Rnn, Role};
use gpulanes_device::plan::{Plan, Problem, TrialOperand};
use gpulanes_device::{Access, CacheStats, Device, Geometry, Priority, Requester, View};
use lru::LruCache;
use parking_lot::Mutex;

use crate::Tensor;
use crate::submit::Caller;

/// A call gets a graph when it is seen this often. Making one costs about as much as three calls.
const CALLS_BEFORE_GRAPH: u8 = 3;
/// For each graph that may be kept, this many calls without one are remembered.
const REMEMBERED_PER_GRAPH: NonZeroUsize = NonZeroUsize::new(4).unwrap();
/// A graph is evicted only once it has been unused for this long. So a caller who cycles through
/// more calls than fit keeps the graphs that it has, and makes no others.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    rnn: Rnn,
    weights: (usize, Geometry),
}

/// One attempt to submit an RNN.
pub(crate) struct RnnCall {
    key: Key,
    is_first_attempt: bool,
}

impl RnnCall {
    pub(crate) fn new(rnn: Rnn, weights: &Tensor, is_first_attempt: bool) -> Self {
        Self {
            key: Key { rnn, weights: (weights.0.view.address, *weights.geometry()) },
            is_first_attempt,
        }
    }
}

struct Entry {
    replayer: Arc<Replayer>,
    last_call: Instant,
}

struct State {
    graphs: LruCache<Key, Entry>,
    /// How often each call has been seen, by the hash of its key. A collision only makes a graph
    /// early.
    call_counts: LruCache<u64, u8>,
    hasher: RandomState,
    stats: CacheStats,
}

impl State {
    /// Counts a call that has no graph, and returns whether it is to get one.
    fn count_call(&mut self, key: &Key) -> bool {
        let hash = self.hasher.hash_one(key);
        let seen = self.call_counts.get_or_insert_mut(hash, || 0);
        *seen = seen.saturating_add(1);
        let limit = self.graphs.cap().get();
        let is_stale = |(_, oldest): (_, &Entry)| oldest.last_call.elapsed() > MIN_IDLE_TIME;
        let admitted = *seen >= CALLS_BEFORE_GRAPH
            && (self.graphs.len() < limit || self.graphs.peek_lru().is_some_and(is_stale));
        admitted && self.call_counts.pop(&hash).is_some()
    }
}

/// The cache, or `None` if it is turned off.
pub(crate) struct RnnGraphs(Option<Mutex<State>>);

impl RnnGraphs {
    pub(crate) fn new(limit: usize) -> Self {
        Self(NonZeroUsize::new(limit).map(|limit| {
            Mutex::new(State {
                graphs: LruCache::sparse(limit),
                call_counts: LruCache::sparse(limit.saturating_mul(REMEMBERED_PER_GRAPH)),
                hasher: RandomState::new(),
                stats: CacheStats::default(),
            })
        }))
    }

    pub(crate) fn stats(&self) -> CacheStats {
        self.0.as_ref().map(Mutex::lock).map_or_else(CacheStats::default, |state| {
            let mut stats = state.stats;
            stats.entries = state.graphs.len();
            stats
        })
    }

    /// The body that replays the call, if its graph is ready. Its operands are the call's own,
    /// without scratch memory.
    pub(crate) fn replay_body(
        &self,
        device: &Device,
        call: RnnCall,
        planned: &Plan,
        caller: Caller,
    ) -> Option<ReplayBody> {
        let mut state = self.0.as_ref()?.lock();
        let last_call = Instant::now();
        let (replayer, evicted) = match state.graphs.get_mut(&call.key) {
            Some(entry) => {
                entry.last_call = last_call;
                let replayer = entry.replayer.clone();
                state.stats.hits += u64::from(call.is_first_attempt);
                (replayer, None)
            }
            None => {
                state.stats.misses += u64::from(call.is_first_attempt);
                (call.is_first_attempt && state.count_call(&call.key)).then_some(())?;
                let program = Program::new(script(&call.key, planned, caller));
                // SAFETY: the one step has the operands of the call that `planned` was made for.
                let replayer = unsafe {
                    device.replayers().add(
                        device,
                        Arc::default(),
                        "rnn",
                        program,
                        InstancePolicy::Optional,
                        usize::MAX,
                    )
                };
                (replayer.clone(), state.graphs.push(call.key, Entry { replayer, last_call }))
            }
        };
        // Dropping a lease can run a waker.
        drop((state, evicted));
        replayer.replay_body(Requester::new(Priority::Normal), None).ok()
    }
}

fn script(Key { rnn, weights }: &Key, planned: &Plan, caller: Caller) -> Script {
    let (mut script, mut arguments) = (Script::default(), Vec::new());
    let roles =
        Role::ALL.into_iter().filter(|&role| rnn.operands[role as usize] != Presence::Absent);
    // A tensor of lengths comes last, and is copied in as the input is.
    let roles = roles.chain([Role::Input]);
    for (operand, (TrialOperand { dtype, desc, access }, role)) in
        rnn.operands().into_iter().zip(roles).enumerate()
    {
        let is_weights = role == Role::Weights;
        let (address, geometry) = if is_weights { *weights } else { (0, desc.geometry) };
        let view = View { address, dtype, geometry };
        let region =
            Region { buffer: (!is_weights).then(|| script.add_buffer(view.bytes())), view };
        let is_read = access == Access::Read || rnn.accumulates(role);
        script.inputs.extend((is_read && !is_weights).then_some(OperandCopy { operand, region }));
        script.outputs.extend((access != Access::Read).then_some(OperandCopy { operand, region }));
        arguments.push(Argument { region, access, fresh: !is_read });
    }
    arguments.extend(script.add_scratch(planned.scratch));
    script.steps.push(Step {
        op: planned.op.clone(),
        arguments,
        after: Vec::new(),
        cost: Some(planned.cost),
        exclusive: planned.exclusive,
        location: caller.location,
    });
    script
}
