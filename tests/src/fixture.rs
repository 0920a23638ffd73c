//! Runs one scenario on one kind of device.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{env, process, thread};

use gpulanes::{DeviceKind, Error, Runtime, RuntimeBuilder};
use parking_lot::Mutex;

use crate::sim::Simulator;

/// A scenario that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(300);

/// The devices that every scenario runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// See [`crate::sim`].
    Simulated,
    /// The CPU device.
    Cpu,
    /// The first GPU.
    Cuda,
}

/// Makes a scenario's runtimes, and checks and ends them after it.
pub struct Fixture {
    /// The device.
    pub kind: Kind,
    runtimes: Mutex<Vec<Runtime>>,
    simulators: Mutex<Vec<Simulator>>,
}

/// Says that the current test did not run, past the harness's capture of output.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    writeln!(io::stderr(), "SKIPPED {test}: {reason}").expect("standard error is open");
}

/// Returns once `condition` holds. The fixture's watchdog ends a test in which it never does.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::yield_now();
    }
}

impl Fixture {
    /// Without a GPU, a CUDA scenario is skipped, or fails if `GPULANES_REQUIRE_CUDA=1`.
    pub fn run(kind: Kind, scenario: impl FnOnce(&Self)) {
        /// Scenarios take turns: one's teardown would wait for another's gate.
        static GPU: Mutex<()> = Mutex::new(());
        static OPENED: LazyLock<Result<(), Error>> = LazyLock::new(|| {
            Runtime::builder().device(DeviceKind::Cuda(0)).build()?.shutdown(None)
        });

        let turn = (kind == Kind::Cuda).then(|| GPU.lock());
        if let Some(Err(reason)) = turn.as_ref().map(|_| &*OPENED) {
            let required = env::var_os("GPULANES_REQUIRE_CUDA").is_some_and(|value| value == "1");
            assert!(!required, "GPULANES_REQUIRE_CUDA is set, but {reason}");
            return skip("no GPU");
        }
        let _watchdog = watchdog();
        let fixture = Self { kind, runtimes: Mutex::default(), simulators: Mutex::default() };
        scenario(&fixture);
        fixture.clear();
    }

    /// A runtime that is shut down when the scenario ends.
    pub fn runtime(&self, builder: RuntimeBuilder) -> Runtime {
        let runtime = self.unowned_runtime(builder);
        self.runtimes.lock().push(runtime.clone());
        runtime
    }

    /// A runtime with default settings but for its lanes.
    pub fn with_lanes(&self, lanes: usize) -> Runtime {
        self.runtime(Runtime::builder().lanes(lanes))
    }

    /// A runtime on which the fixture keeps no handle.
    pub fn unowned_runtime(&self, builder: RuntimeBuilder) -> Runtime {
        self.device(builder).build().expect("the device opens")
    }

    /// Puts `builder`'s own device on the fixture, as for `add_device`.
    pub fn device(&self, builder: RuntimeBuilder) -> RuntimeBuilder {
        match self.kind {
            Kind::Cpu => builder.device(DeviceKind::Cpu),
            Kind::Cuda => builder.device(DeviceKind::Cuda(0)),
            Kind::Simulated => {
                let mut simulators = self.simulators.lock();
                let simulator = Simulator::new(simulators.len() as u64);
                simulators.push(simulator.clone());
                builder.backend(Arc::new(simulator))
            }
        }
    }

    /// The simulator of the latest runtime's first device, on the simulated device.
    pub fn simulator(&self) -> Option<Simulator> {
        self.simulators.lock().last().cloned()
    }

    /// `full` on a GPU, and `reduced` elsewhere.
    pub fn scale(&self, reduced: usize, full: usize) -> usize {
        if self.kind == Kind::Cuda { full } else { reduced }
    }

    /// Bytes: this many MiB on a GPU, and as many pages of the smaller kind elsewhere.
    pub fn mebibytes(&self, count: usize) -> usize {
        count * self.scale(32 << 10, 1 << 20)
    }

    /// Shuts down the runtimes so far, and fails on any race that a simulator has seen.
    pub fn clear(&self) {
        for runtime in self.runtimes.lock().drain(..) {
            runtime.shutdown(None).expect("a test's thread may block");
        }
        for simulator in self.simulators.lock().iter() {
            assert_eq!(simulator.races(), [""; 0]);
        }
    }
}

/// Ends the process unless the result is dropped in time.
fn watchdog() -> mpsc::Sender<()> {
    let (alive, ended) = mpsc::channel();
    let test = thread::current().name().unwrap_or("a test").to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            drop(writeln!(io::stderr(), "{test} has hung"));
            process::abort();
        }
    });
    alive
}
