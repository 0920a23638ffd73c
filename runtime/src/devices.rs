//! The devices of one runtime.

use std::sync::Arc;

use gpulanes_device::ops::Numerics;
use gpulanes_device::{Device, RefCountPadding, RetrySignal};
use parking_lot::Mutex;

use crate::derived::{LayoutCopies, Replicas};
use crate::graph::RnnGraphs;
use crate::scope::TaskOptions;
use crate::{DeviceKind, Error, RuntimeBuilder};

/// The index of the device for host tasks, which comes after all others.
const HOST: usize = usize::MAX;

/// The state that all scopes and tensors on one device share.
#[repr(C)]
pub(crate) struct Core {
    pub(crate) _padding: RefCountPadding,
    pub(crate) device: Device,
    /// The options of the outermost scope, but without the list of devices, so that a tensor does
    /// not keep the other devices open.
    pub(crate) bare_options: Arc<TaskOptions>,
    pub(crate) numerics: Numerics,
    pub(crate) persistent_rnns: bool,
    pub(crate) rnn_graphs: RnnGraphs,
    pub(crate) layout_copies: LayoutCopies,
    pub(crate) replicas: Replicas,
    pub(crate) kind: DeviceKind,
    pub(crate) fallback: Option<Error>,
}

impl Core {
    pub(crate) fn shares_runtime_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.bare_options, &other.bare_options)
    }

    /// Fails in a forked child of the process that built the runtime.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        self.device.check_process().map_err(Error::of_submit_error)
    }

    /// The device's index in the public API. The device for host tasks has none.
    pub(crate) fn number(&self) -> Option<usize> {
        Some(self.device.index()).filter(|&index| index != HOST)
    }

    /// Drops the cached copies of tensors on this device.
    pub(crate) fn evict_copies(&self) {
        self.layout_copies.evict();
        self.replicas.evict(self);
    }
}

/// The device for host tasks. It has threads of its own, so it starts only when it is first used.
#[derive(Default)]
enum Host {
    Unstarted(Box<RuntimeBuilder>, RetrySignal),
    Started(Arc<Core>),
    #[default]
    Closed,
}

#[derive(Default)]
pub(crate) struct Devices {
    numbered: Vec<Arc<Core>>,
    host: Mutex<Host>,
}

impl Devices {
    pub(crate) fn new(numbered: Vec<Arc<Core>>, host: RuntimeBuilder, retry: RetrySignal) -> Self {
        Self { numbered, host: Mutex::new(Host::Unstarted(Box::new(host), retry)) }
    }

    pub(crate) fn numbered(&self) -> &[Arc<Core>] {
        &self.numbered
    }

    pub(crate) fn host(&self) -> Result<Arc<Core>, Error> {
        let mut host = self.host.lock();
        let core = match &*host {
            Host::Unstarted(settings, retry) => {
                settings.start(HOST, &self.numbered[0].bare_options, retry)?
            }
            Host::Started(core) => return Ok(core.clone()),
            Host::Closed => return Err(Error::ShutDown),
        };
        *host = Host::Started(core.clone());
        Ok(core)
    }

    /// The numbered devices, and the device for host tasks if it has been started.
    pub(crate) fn all(&self) -> impl Iterator<Item = Arc<Core>> {
        let host = match &*self.host.lock() {
            Host::Started(core) => Some(core.clone()),
            _ => None,
        };
        self.numbered.iter().cloned().chain(host)
    }

    /// Makes every device refuse new tasks.
    pub(crate) fn close(&self) {
        let mut host = self.host.lock();
        if let Host::Unstarted(..) = *host {
            *host = Host::Closed;
        }
        drop(host);
        self.all().for_each(|core| core.device.close());
    }
}
