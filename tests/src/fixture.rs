//! Runs one scenario on one kind of device.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{env, process, thread};

use gpulanes::{DeviceKind, Error, Runtime, RuntimeBuilder};
use parking_lot::Mutex;

use crate::sim::Simulator;

/// A scenario that takes longer than this is taken to have hung. Under a sanitizer, `GPULANES_TEST_SECONDS` allows more.
const TIMEOUT_SECONDS: u64 = 300;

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

/// Makes a scenario's runtimes. After the scenario, it shuts them down and checks for data races.
pub struct Fixture {
    /// The kind of device that the scenario runs on.
    pub kind: Kind,
    runtimes: Mutex<Vec<Runtime>>,
    simulators: Mutex<Vec<Simulator>>,
}

/// Reports that the current test was skipped. It writes to standard error directly, so that the
/// test harness does not capture the message.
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
    /// Runs `scenario` on a device of this kind. Without a GPU, a CUDA scenario is skipped, or
    /// fails if `GPULANES_REQUIRE_CUDA=1`.
    pub fn run(kind: Kind, scenario: impl FnOnce(&Self)) {
        /// Only one scenario runs on the GPU at a time, because the shutdown of one would wait for
        /// another's gate.
        static GPU: Mutex<()> = Mutex::new(());
        static OPENED: LazyLock<Result<(), Error>> = LazyLock::new(|| {
            Runtime::builder().device(DeviceKind::Cuda(0)).build()?.shutdown(None)
        });

        let gpu_guard = (kind == Kind::Cuda).then(|| GPU.lock());
        if let Some(Err(reason)) = gpu_guard.as_ref().map(|_| &*OPENED) {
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

    /// A runtime with this many lanes, and otherwise the default settings.
    pub fn with_lanes(&self, lanes: usize) -> Runtime {
        self.runtime(Runtime::builder().lanes(lanes))
    }

    /// A runtime on which the fixture keeps no handle.
    pub fn unowned_runtime(&self, builder: RuntimeBuilder) -> Runtime {
        self.device(builder).build().expect("the device opens")
    }

    /// Sets `builder`'s device to the fixture's kind. Use it for the argument of `add_device`.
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

    /// The simulator behind the latest runtime's first device, if the fixture's kind is the
    /// simulated device.
    pub fn simulator(&self) -> Option<Simulator> {
        self.simulators.lock().last().cloned()
    }

    /// Chooses a problem size: `full` on a GPU, and `reduced` on the other devices.
    pub fn scale(&self, reduced: usize, full: usize) -> usize {
        if self.kind == Kind::Cuda { full } else { reduced }
    }

    /// The bytes of `count` MiB on a GPU. The other devices have smaller pages, so there it is the
    /// bytes of the same number of pages.
    pub fn mebibytes(&self, count: usize) -> usize {
        count * self.scale(32 << 10, 1 << 20)
    }

    /// Shuts down the runtimes made so far, and fails if a simulator has seen a data race.
    pub fn clear(&self) {
        for runtime in self.runtimes.lock().drain(..) {
            runtime.shutdown(None).expect("a test's thread may block");
        }
        for simulator in self.simulators.lock().iter() {
            assert_eq!(simulator.races(), [""; 0]);
        }
    }
}

/// Aborts the process unless the returned sender is dropped in time.
fn watchdog() -> mpsc::Sender<()> {
    let (alive, ended) = mpsc::channel();
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let seconds =
        std::env::var("GPULANES_TEST_SECONDS").map_or(TIMEOUT_SECONDS, |it| it.parse().unwrap());
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(seconds)) == Err(RecvTimeoutError::Timeout) {
            drop(writeln!(io::stderr(), "{test} has hung"));
            process::abort();
        }
    });
    alive
}
