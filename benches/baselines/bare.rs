//! Streams and memory without the dispatcher.
#![allow(unsafe_code, reason = "the baselines call the driver themselves")]

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use gpulanes::f16;
use gpulanes_device::cuda::{GpuDevice, GpuLane};
use gpulanes_device::{Backend, Lanes, Memory, Stream};

const MEMORY: usize = 1 << 30;

pub struct Bare {
    pub lanes: Vec<GpuLane>,
    memory: Box<dyn Memory>,
    used: usize,
    pub gpu: GpuDevice,
}

impl Bare {
    /// Also attaches the calling thread.
    pub fn new(compute: usize) -> Result<Self> {
        let gpu = GpuDevice::open(0, None, 1)?;
        let mut lanes = gpu.open_lanes(Lanes { compute })?;
        lanes.truncate(compute);
        lanes[0].attach()?;
        let mut memory = gpu.reserve(MEMORY)?;
        memory.map(0..MEMORY)?;
        Ok(Self { lanes, memory, used: 0, gpu })
    }

    /// The address of `bytes` that stay mapped for as long as `self` lives.
    pub fn take(&mut self, bytes: usize) -> usize {
        let address = self.memory.base() + self.used;
        self.used += bytes.next_multiple_of(256);
        assert!(self.used <= MEMORY);
        address
    }

    pub fn upload(&mut self, values: &[f16]) -> Result<usize> {
        let address = self.take(size_of_val(values));
        // SAFETY: the memory is mapped, and nothing else uses it yet.
        unsafe { cudarc::driver::result::memcpy_htod_sync(address as u64, values) }?;
        Ok(address)
    }

    /// The microseconds for each of `count` launches, shared out between a thread for each lane.
    pub fn time<S: Send>(
        &mut self,
        states: &mut [S],
        count: usize,
        launch: impl Fn(&mut GpuLane, &S, usize) -> Result<()> + Sync,
    ) -> Result<f64> {
        let (threads, launch) = (self.lanes.len(), &launch);
        let barrier = &Barrier::new(threads);
        let spans = thread::scope(|scope| {
            let workers = self.lanes.iter_mut().zip(states).map(|(lane, state)| {
                scope.spawn(move || {
                    let attached = lane.attach();
                    barrier.wait();
                    let start = attached.map(|()| Instant::now())?;
                    (0..count / threads).try_for_each(|index| launch(lane, state, index))?;
                    lane.synchronize()?;
                    Ok((start, Instant::now()))
                })
            });
            let workers: Vec<_> = workers.collect();
            workers
                .into_iter()
                .map(|worker| worker.join().expect("no panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let whole = spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (start, end) = whole.context("there are no lanes")?;
        Ok((end - start).as_secs_f64() * 1e6 / count as f64)
    }
}
