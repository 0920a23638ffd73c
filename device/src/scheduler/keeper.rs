//! The service thread that owns a device's resources. It maps and unmaps pages, wakes submitters at
//! their deadlines, and tears down.
#![allow(unsafe_code, reason = "unmaps the pages that the pool has set aside")]

use std::task::Poll;
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender};
use gpulanes_pool::{Extent, Remap};

use super::handle::{Hooks, Shared};
use crate::backend::{Backend, Memory, Stream};
use crate::error::{DeviceError, guarded, shielded};
use crate::sync::{Arc, Mutex};
use crate::threads;

pub(super) enum Chore {
    Remap(Remap),
    /// Answers with the bytes given back.
    Trim(Sender<usize>),
    /// [`Shared::alarm`] has changed.
    SetAlarm,
    Close,
}

/// The pages of a pool. A handle keeps those of live blocks mapped after their device has ended.
#[derive(Clone)]
pub struct PoolMemory(pub(super) Arc<Mutex<Box<dyn Memory>>>);

/// Dropping it drains the device and frees all that it has so far, in the order of the fields.
pub(super) struct Keeper {
    pub(super) hooks: Option<Arc<dyn Hooks>>,
    /// The workers.
    pub(super) threads: Vec<JoinHandle<()>>,
    /// Each is locked by its worker for life. They are freed only when all workers have ended,
    /// because freeing a library handle waits for the whole device.
    pub(super) streams: Vec<Arc<Mutex<Box<dyn Stream>>>>,
    pub(super) memory: PoolMemory,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) shared: Arc<Shared>,
}

impl Keeper {
    pub(super) fn serve(mut self, chores: &Receiver<Chore>) {
        loop {
            let alarm = *self.shared.alarm.lock();
            let chore = match alarm {
                Some(time) => chores.recv_deadline(time),
                None => chores.recv().map_err(RecvTimeoutError::from),
            };
            match chore {
                Ok(Chore::Remap(remap)) => self.remap(remap),
                // The caller may have gone, and then needs no answer.
                Ok(Chore::Trim(answer)) => drop(answer.send(self.trim())),
                Ok(Chore::SetAlarm) => continue,
                Err(RecvTimeoutError::Timeout) => *self.shared.alarm.lock() = None,
                Ok(Chore::Close) | Err(RecvTimeoutError::Disconnected) => break,
            }
            self.shared.board.retry.notify();
        }
    }

    fn remap(&mut self, Remap { unmap, map, needed }: Remap) {
        self.unmap(unmap);
        let range = map.range();
        let mut outcome = self.call(|memory| memory.map(range.clone())).map(|()| range.len());
        if matches!(outcome, Err(DeviceError::OutOfMemory { .. })) && needed < range.len() {
            let least = range.start..range.start + needed;
            outcome = self.call(|memory| memory.map(least)).map(|()| needed);
        }
        let mut ledger = self.shared.ledger();
        ledger.pool.settle(map, *outcome.as_ref().unwrap_or(&0));
        if outcome.is_err() {
            ledger.pool.refuse(needed);
        }
        drop(ledger);
        if let Err(error) = outcome {
            tracing::warn!(%error, needed, "the pool could not grow");
        }
    }

    fn trim(&mut self) -> usize {
        let extents = self.shared.ledger().pool.trim();
        self.unmap(extents)
    }

    fn unmap(&mut self, extents: Vec<Extent>) -> usize {
        let mut bytes = 0;
        for extent in extents {
            // SAFETY: the pool hands out only pages without a live or retired block, and puts no
            // block in them until they are settled and mapped again.
            match self.call(|memory| unsafe { memory.unmap(extent.range()) }) {
                Ok(()) => bytes += extent.range().len(),
                // Nobody knows which of the pages are left, so none can be trusted.
                Err(error) => _ = self.shared.board.lose(error),
            }
            self.shared.ledger().pool.settle(extent, 0);
        }
        bytes
    }

    fn call(
        &mut self,
        call: impl FnOnce(&mut dyn Memory) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let board = &self.shared.board;
        if let Some(loss) = board.lost() {
            return Err(loss.error.clone());
        }
        guarded(|| call(&mut **self.memory.0.lock())).inspect_err(|error| {
            if let DeviceError::Fatal { .. } = error {
                board.lose(error.clone());
            }
        })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let shared = &*self.shared;
        shared.ledger().closed = true;
        shared.board.retry.notify();
        threads::drive(shared.board.retry.until(|| match shared.ledger().pending() {
            0 => Poll::Ready(()),
            _ => Poll::Pending,
        }));
        shared.board.stop();
        shielded(|| self.hooks.iter().for_each(|hooks| hooks.stop()));
        for thread in self.threads.drain(..) {
            if thread.join().is_err() {
                tracing::error!("a thread of the runtime panicked");
            }
        }
        if let Some(DeviceError::Exiting) = shared.board.lost().map(|loss| &loss.error) {
            // The system is about to free it all, and the libraries would wait for kernels first.
            std::mem::forget((std::mem::take(&mut self.streams), self.backend.clone()));
            self.memory.0.lock().abandon();
            return;
        }
        shielded(|| {
            self.streams.clear();
            self.hooks.iter().for_each(|hooks| hooks.release());
        });
    }
}
