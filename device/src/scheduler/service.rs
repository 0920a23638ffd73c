//! The service thread, which owns a device's resources. It maps and unmaps pages, wakes submitters
//! at their deadlines, and shuts the device down.
#![allow(unsafe_code, reason = "unmaps the pages that the pool has set aside")]

use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam::channel::{self, Receiver, select};
use gpulanes_pool::{Extent, Remap};

use super::background::Hooks;
use super::lanes::LaneSet;
use super::lock::AdmissionLock;
use super::request::{Request, ServiceLink};
use super::status::Status;
use crate::backend::{Backend, Memory};
use crate::error::{DeviceError, catch_panic, log_panic};
use crate::sync::{Arc, Mutex};
use crate::threads;

/// A handle on the pages of a pool. It keeps the pages of live blocks mapped after their device has
/// shut down.
#[derive(Clone)]
pub struct PoolMemory(pub(super) Arc<Mutex<Box<dyn Memory>>>);

/// The state of the service thread. Dropping it waits for the pending tasks and then frees
/// everything, in the order of the fields. That also cleans up after a start that failed half way.
pub(super) struct Service {
    pub(super) hooks: Option<Arc<dyn Hooks>>,
    pub(super) workers: Vec<JoinHandle<()>>,
    /// The streams are freed only when all workers have ended, because freeing a library handle waits for
    /// the whole device.
    pub(super) lanes: Arc<LaneSet>,
    pub(super) memory: PoolMemory,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) admission: Arc<AdmissionLock>,
    pub(super) status: Arc<Status>,
    pub(super) link: Arc<ServiceLink>,
}

impl Service {
    /// Moves the service to a thread of its own. If that fails, the service is dropped.
    pub(super) fn spawn(self, requests: Receiver<Request>) -> Result<(), DeviceError> {
        let link = self.link.clone();
        let thread = threads::spawn("gpulanes-device".into(), move || {
            log_panic(|| self.serve(&requests));
            // Dropping the receiver ends the wait of every trim that was not answered.
            drop(requests);
            link.set_ended();
        });
        thread.map(drop)
    }

    fn serve(mut self, requests: &Receiver<Request>) {
        let (status, mut expiry) = (self.status.clone(), None);
        loop {
            let [alarm, grace] = [*self.link.alarm.lock(), expiry]
                .map(|time| time.map_or_else(channel::never, channel::at));
            select! {
                recv(requests) -> request => {
                    match request {
                        Ok(Request::Remap(remap)) => self.remap(remap),
                        // The caller may have gone, and then needs no answer.
                        Ok(Request::Trim(answer)) => drop(answer.send(self.trim())),
                        Ok(Request::SetAlarm) => continue,
                        Ok(Request::Close) | Err(_) => break,
                    }
                    status.wake_submitters();
                }
                recv(alarm) -> _ => {
                    *self.link.alarm.lock() = None;
                    status.retry.interrupt();
                }
                recv(status.waiters.watch_requests) -> _ => expiry = status.waiters.expire(Instant::now()),
                recv(grace) -> _ => expiry = status.waiters.expire(Instant::now()),
            }
        }
    }

    fn remap(&mut self, Remap { unmap, map, needed }: Remap) {
        self.unmap(unmap);
        let Some(map) = map else { return };
        let range = map.range();
        let mut outcome = self.call(|memory| memory.map(range.clone())).map(|()| range.len());
        if matches!(outcome, Err(DeviceError::OutOfMemory { .. })) && needed < range.len() {
            let needed_range = range.start..range.start + needed;
            outcome = self.call(|memory| memory.map(needed_range)).map(|()| needed);
        }
        let mut state = self.admission.lock();
        state.pool.finish_mapping(map, *outcome.as_ref().unwrap_or(&0));
        if outcome.is_err() {
            state.pool.report_out_of_memory(needed);
        }
        drop(state);
        if let Err(error) = outcome {
            tracing::warn!(%error, needed, "the pool could not grow");
        }
    }

    fn trim(&mut self) -> usize {
        let extents = self.admission.lock().pool.trim();
        self.unmap(extents)
    }

    fn unmap(&mut self, extents: Vec<Extent>) -> usize {
        let mut bytes = 0;
        for extent in extents {
            // SAFETY: the pool hands out only pages without a live or retired block, and puts no
            // block in them until they are mapped again.
            match self.call(|memory| unsafe { memory.unmap(extent.range()) }) {
                Ok(()) => bytes += extent.range().len(),
                // It is unknown which of the pages are still mapped, so none can be trusted.
                Err(error) => _ = self.status.lose(error),
            }
            self.admission.lock().pool.finish_mapping(extent, 0);
        }
        bytes
    }

    fn call(
        &mut self,
        call: impl FnOnce(&mut dyn Memory) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let status = &self.status;
        if let Some(loss) = status.lost() {
            return Err(loss.error.clone());
        }
        catch_panic(|| call(&mut **self.memory.0.lock())).inspect_err(|error| {
            if let DeviceError::Fatal { .. } = error {
                status.lose(error.clone());
            }
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.admission.close();
        self.status.retry.interrupt();
        threads::block_on_unchecked(self.status.retry.until(
            || match self.admission.lock().pending() {
                0 => Poll::Ready(()),
                _ => Poll::Pending,
            },
        ));
        self.status.stop();
        log_panic(|| self.hooks.iter().for_each(|hooks| hooks.stop()));
        for thread in self.workers.drain(..) {
            if thread.join().is_err() {
                tracing::error!("a worker panicked");
            }
        }
        if self.status.is_exiting() {
            // The system is about to free everything, and the libraries would wait for running
            // kernels first.
            std::mem::forget((self.lanes.take_workers(), self.backend.clone()));
            self.memory.0.lock().abandon();
            return;
        }
        log_panic(|| {
            drop(self.lanes.take_workers());
            self.hooks.iter().for_each(|hooks| hooks.release());
        });
    }
}
