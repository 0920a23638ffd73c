//! The library handles with which plans are chosen. They never enqueue work.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::device::Gpu;
use super::driver::{Context, Stream};
use super::exit::register_exit_handler;
use super::{cublas, cudnn};
use crate::error::{DeviceError, catch_panic};

pub(crate) struct PlanningHandles {
    cudnn: Mutex<Vec<cudnn::Handle>>,
    cudnn_returned: Condvar,
    /// cuBLAS's heuristics take microseconds, so one handle is enough.
    cublas: Mutex<cublas::Handle>,
    gpu: Arc<Gpu>,
}

impl PlanningHandles {
    /// Makes `cudnn_handles` of cuDNN's, which is how many threads can plan with it at once. They are all
    /// made now, because making one later may wait for the whole GPU.
    pub(crate) fn new(gpu: &Arc<Gpu>, cudnn_handles: usize) -> Result<Self, DeviceError> {
        let stream = Arc::new(Stream::new(gpu.context())?);
        let apis = gpu.libraries.cudnn().into_iter().cycle().take(cudnn_handles);
        let cudnn = apis.map(|api| cudnn::Handle::new(api, stream.clone()));
        Ok(Self {
            cudnn: Mutex::new(cudnn.collect::<Result<_, _>>()?),
            cudnn_returned: Condvar::new(),
            cublas: Mutex::new(cublas::Handle::new(gpu.libraries.cublas()?, stream, false)?),
            gpu: gpu.clone(),
        })
    }

    /// Calls `plan` with a cuDNN handle whose context is current. It fails if cuDNN is not
    /// installed.
    pub(crate) fn with_cudnn<T>(
        &self,
        plan: impl FnOnce(&cudnn::Handle) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        self.gpu.libraries.cudnn()?;
        let mut free = self.cudnn.lock();
        self.cudnn_returned.wait_while(&mut free, |free| free.is_empty());
        let handle = free.pop().expect("the wait has found one");
        let outcome =
            MutexGuard::unlocked(&mut free, || call(self.gpu.context(), || plan(&handle)));
        free.push(handle);
        self.cudnn_returned.notify_one();
        outcome
    }

    /// Calls `plan` with the cuBLAS handle, whose context is current.
    pub(crate) fn with_cublas<T>(
        &self,
        plan: impl FnOnce(&cublas::Handle) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let handle = self.cublas.lock();
        call(self.gpu.context(), || plan(&handle))
    }
}

/// Runs library calls on a background thread. A panic becomes an error, so that no handle is lost.
pub(crate) fn call<T>(
    context: &Context,
    calls: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    let outcome = context.with(|| catch_panic(calls));
    register_exit_handler();
    outcome
}
