//! A simulated device, which checks the order of tasks without a GPU.
//!
//! An op runs on the CPU as it is issued, but its stream counts it as unfinished until a seeded
//! random draw, or the test, lets it finish. Meanwhile the device reports any two conflicting
//! accesses to a byte that no stream order, event wait or observed completion separates.
#![allow(unsafe_code, reason = "implements the backend's unsafe methods by passing them on")]

mod clocks;
mod races;

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use gpulanes_device::{
    Backend, DeviceError, Lanes, Launch, Memory, Op, Operand, Progress, Stream, View,
};
use gpulanes_device::{CpuDevice, GpuDevice};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::clocks::Clocks;
use self::races::{MemoryAccess, Races};

/// The calls that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the backend method of that name")]
pub enum Call {
    Reserve,
    /// This call is made once for each stream.
    OpenStreams,
    SetClock,
    OnThisThread,
    Map,
    Unmap,
    Attach,
    Launch,
    Poison,
    Stamp,
    TakeStamp,
    Record,
    Wait,
    IsFinished,
}

impl Call {
    /// Every method of a backend that can fail.
    pub const ALL: [Self; 14] = [
        Self::Reserve,
        Self::OpenStreams,
        Self::SetClock,
        Self::OnThisThread,
        Self::Map,
        Self::Unmap,
        Self::Attach,
        Self::Launch,
        Self::Poison,
        Self::Stamp,
        Self::TakeStamp,
        Self::Record,
        Self::Wait,
        Self::IsFinished,
    ];
}

/// When an op of this name reaches the front of its stream, it never finishes and every later call
/// fails.
pub const TRAP: &str = "trap";

/// Counts of the scheduler's calls and resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// How many event waits have been made.
    pub waits: usize,
    /// How many streams and address ranges have not been dropped.
    pub resources: usize,
}

struct State {
    rng: StdRng,
    clocks: Clocks,
    races: Races,
    counts: Counts,
    /// The fault to inject: a call, how many more such calls succeed, and the error of the next
    /// one.
    fault: Option<(Call, usize, DeviceError)>,
    ignored_wait: Option<usize>,
    launch_stall: Option<Receiver<()>>,
    plan_stall: Option<Receiver<()>>,
}

impl State {
    fn call(&mut self, call: Call) -> Result<(), DeviceError> {
        if self.clocks.has_trapped {
            return Err(DeviceError::Fatal { call: "a call", status: "a kernel trapped".into() });
        }
        if let Some((.., error)) = self.fault.take_if(|fault| (fault.0, fault.1) == (call, 0)) {
            return Err(error);
        }
        if let Some((_, skipped, _)) = self.fault.as_mut().filter(|fault| fault.0 == call) {
            *skipped -= 1;
        }
        Ok(())
    }
}

/// The device, and the test's handle on it.
#[derive(Clone)]
pub struct Simulator(Arc<Mutex<State>>);

impl Simulator {
    /// `seed` decides when work finishes.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: StdRng::seed_from_u64(seed),
            clocks: Clocks::default(),
            races: Races::default(),
            counts: Counts::default(),
            fault: None,
            ignored_wait: None,
            launch_stall: None,
            plan_stall: None,
        })))
    }

    /// Keeps ops of this name from finishing.
    pub fn hold(&self, name: &str) {
        self.0.lock().clocks.held.insert(name.into());
    }

    /// Undoes [`Simulator::hold`].
    pub fn release(&self, name: &str) {
        self.0.lock().clocks.held.remove(name);
    }

    /// Lets `skipped` such calls succeed, and fails the next with `error`.
    pub fn fail(&self, call: Call, skipped: usize, error: DeviceError) {
        self.0.lock().fault = Some((call, skipped, error));
    }

    /// Whether the call that [`Simulator::fail`] named has not come yet.
    pub fn is_fault_due(&self) -> bool {
        self.0.lock().fault.is_some()
    }

    /// Calls `submit`, and returns once a launch has begun. That call blocks until the result is dropped.
    pub fn stall_launch(&self, submit: impl FnOnce()) -> Sender<()> {
        let (release, stall) = channel();
        self.0.lock().launch_stall = Some(stall);
        submit();
        crate::wait_until(|| self.0.lock().launch_stall.is_none());
        release
    }

    /// Blocks the thread that makes the next plan, until the result is dropped.
    pub fn stall_plan(&self) -> Sender<()> {
        let (release, stall) = channel();
        self.0.lock().plan_stall = Some(stall);
        release
    }

    /// Acts as if the scheduler had left out the event wait with this number, counted from zero.
    pub fn ignore_wait(&self, number: usize) {
        self.0.lock().ignored_wait = Some(number);
    }

    /// Descriptions of the first few data races.
    pub fn races(&self) -> Vec<String> {
        self.0.lock().races.found.clone()
    }

    /// The current counts.
    pub fn counts(&self) -> Counts {
        self.0.lock().counts
    }

    fn resource(&self) -> Resource {
        self.0.lock().counts.resources += 1;
        Resource(self.0.clone())
    }
}

impl Backend for Simulator {
    fn name(&self) -> String {
        "simulated".into()
    }

    fn default_memory_limit(&self) -> usize {
        1 << 30
    }

    fn page_size(&self) -> usize {
        CpuDevice.page_size()
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError> {
        self.0.lock().call(Call::Reserve)?;
        Ok(Box::new(SimulatedMemory { real: CpuDevice.reserve(bytes)?, state: self.resource() }))
    }

    fn open_streams(&self, lanes: Lanes) -> Result<Vec<Box<dyn Stream>>, DeviceError> {
        self.0.lock().clocks.open(lanes.total());
        let wrap = |(lane, real)| {
            self.0.lock().call(Call::OpenStreams)?;
            Ok(Box::new(SimulatedStream { lane, real, state: self.resource() }) as _)
        };
        CpuDevice.open_streams(lanes)?.into_iter().enumerate().map(wrap).collect()
    }

    fn can_share_launches(&self) -> bool {
        true
    }

    fn on_this_thread(&self, body: &mut dyn FnMut()) -> Result<(), DeviceError> {
        self.0.lock().call(Call::OnThisThread)?;
        body();
        Ok(())
    }

    fn set_clock(&self) -> Result<(), DeviceError> {
        self.0.lock().call(Call::SetClock)
    }

    /// Making a plan begins with this call.
    fn as_gpu(&self) -> Option<&GpuDevice> {
        let stall = self.0.lock().plan_stall.take();
        stall.into_iter().for_each(|stall| _ = stall.recv());
        None
    }
}

struct Resource(Arc<Mutex<State>>);

impl Drop for Resource {
    fn drop(&mut self) {
        self.0.lock().counts.resources -= 1;
    }
}

struct SimulatedMemory {
    real: Box<dyn Memory>,
    state: Resource,
}

impl Memory for SimulatedMemory {
    fn base(&self) -> usize {
        self.real.base()
    }

    fn map(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        self.state.0.lock().call(Call::Map)?;
        self.real.map(offsets)
    }

    unsafe fn unmap(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        self.state.0.lock().call(Call::Unmap)?;
        let State { clocks, races, .. } = &mut *self.state.0.lock();
        let pages = MemoryAccess::writing(self.base() + offsets.start..self.base() + offsets.end);
        races.check("unmapping", &pages, &clocks.observed);
        // SAFETY: the contract is the same as this method's.
        unsafe { self.real.unmap(offsets) }
    }
}

struct SimulatedStream {
    lane: usize,
    real: Box<dyn Stream>,
    state: Resource,
}

impl SimulatedStream {
    fn enqueue(&self, name: &str, accesses: Vec<MemoryAccess>) {
        let State { clocks, races, .. } = &mut *self.state.0.lock();
        let clock = clocks.launch(self.lane, name);
        races.add(name, self.lane, accesses, &clock, &clocks.observed);
    }
}

impl Stream for SimulatedStream {
    fn attach(&mut self) -> Result<(), DeviceError> {
        self.state.0.lock().call(Call::Attach)
    }

    unsafe fn launch(
        &mut self,
        op: &dyn Op,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        let stall = self.state.0.lock().launch_stall.take();
        stall.into_iter().for_each(|stall| _ = stall.recv());
        self.state.0.lock().call(Call::Launch)?;
        self.enqueue(op.name(), operands.iter().map(MemoryAccess::of).collect());
        // A GPU moves large transfers in pieces, and can run out of staging memory.
        let is_transfer = matches!(op.name(), "upload" | "read");
        let draw = self.state.0.lock().rng.random_range(0..8);
        match draw {
            0 if is_transfer || op.name() == "replay" => Ok(Progress::Blocked),
            1 if is_transfer => Ok(Progress::Until(resume + 1)),
            // SAFETY: the caller meets this method's contract. Tasks are issued after their predecessors, which have
            // really finished by then.
            _ => unsafe { self.real.launch(op, operands, 0) },
        }
    }

    unsafe fn launch_together(
        &mut self,
        tasks: &[Launch<'_>],
        outcomes: &mut [Result<(), DeviceError>],
    ) -> usize {
        let accesses = |task: &Launch<'_>| task.operands.iter().map(MemoryAccess::of).collect();
        self.state.0.lock().races.check_together(&Vec::from_iter(tasks.iter().map(accesses)));
        for (task, outcome) in tasks.iter().zip(&mut *outcomes).rev() {
            // SAFETY: the caller meets this method's contract, which allows any order.
            *outcome = unsafe { self.launch(task.op, task.operands, 0) }.map(drop);
        }
        outcomes.iter().filter(|outcome| outcome.is_ok()).count()
    }

    unsafe fn poison(&mut self, view: &View) -> Result<(), DeviceError> {
        self.state.0.lock().call(Call::Poison)?;
        self.enqueue(
            "poison",
            vec![MemoryAccess::writing(view.address..view.address + view.bytes())],
        );
        // SAFETY: the contract is the same as this method's.
        unsafe { self.real.poison(view) }
    }

    fn stamp(&mut self) -> Result<(), DeviceError> {
        self.state.0.lock().call(Call::Stamp)?;
        self.real.stamp()
    }

    fn take_stamp(&mut self) -> Result<Instant, DeviceError> {
        self.state.0.lock().call(Call::TakeStamp)?;
        self.real.take_stamp()
    }

    fn record(&mut self, event: usize) -> Result<(), DeviceError> {
        let mut state = self.state.0.lock();
        state.call(Call::Record)?;
        state.clocks.record(self.lane, event);
        Ok(())
    }

    fn wait(&mut self, lane: usize, event: usize) -> Result<(), DeviceError> {
        let mut state = self.state.0.lock();
        state.call(Call::Wait)?;
        if state.ignored_wait != Some(state.counts.waits) {
            state.clocks.wait(self.lane, lane, event);
        }
        state.counts.waits += 1;
        Ok(())
    }

    fn is_finished(&mut self, event: usize) -> Result<bool, DeviceError> {
        let state = &mut *self.state.0.lock();
        state.call(Call::IsFinished)?;
        state.clocks.advance(&mut state.rng);
        Ok(state.clocks.observe(self.lane, event))
    }
}
