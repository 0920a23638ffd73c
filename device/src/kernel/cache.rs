//! Compiles and loads each kernel of a GPU once.

use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Instant;

use crossbeam::channel::{self, Receiver, Sender};

use super::disk_cache;
use super::lazy::{Compiled, LoadLock};
use super::loaded::{Kernel, LazyKernel, Loaded};
use super::sharing::table_rows;
use super::source::{KernelSpec, Source};
use crate::background::{Cache, CacheStats, Deferred, Lookup, ThreadPool};
use crate::cuda::{Compiler, Function, Gpu, Options, register_exit_handler};
use crate::error::DeviceError;

/// The cache needs a limit, because users' expressions can make any number of kernels. An evicted
/// kernel stays loaded while an op holds it.
const MAX_KERNELS: usize = 4096;

/// The kernels of one GPU.
pub struct KernelCache {
    kernels: Cache<Kernel>,
    lazy_kernels: Cache<Arc<Compiled<Kernel>>>,
    loader: Arc<Loader>,
}

/// A submitter's hold on a user's kernel that is being compiled.
#[derive(Clone, Default)]
pub struct KernelSlot(Option<Deferred<Kernel>>);

struct Loader {
    /// This is a weak reference, because handles on a device outlive its shutdown and must not keep
    /// its context.
    gpu: Weak<Gpu>,
    compiler: Compiler,
    lock: &'static LoadLock,
    pool: ThreadPool,
    /// This channel is a semaphore, with a message for each compilation in progress. Threads
    /// outside the pool compile too, and it limits all of them together to one compilation for each
    /// core.
    permits: (Sender<()>, Receiver<()>),
}

impl KernelCache {
    pub(crate) fn new(gpu: &Arc<Gpu>, ordinal: usize, compiler: Compiler) -> Self {
        let pool = ThreadPool::for_cores("gpulanes-nvrtc");
        let permits = channel::bounded(pool.max_threads());
        let loader = Arc::new(Loader {
            gpu: Arc::downgrade(gpu),
            compiler,
            lock: LoadLock::of_gpu(ordinal),
            pool,
            permits,
        });
        Self { kernels: Cache::new(MAX_KERNELS), lazy_kernels: Cache::new(MAX_KERNELS), loader }
    }

    pub(crate) fn load_lock(&self) -> &'static LoadLock {
        self.loader.lock
    }

    /// Returns the kernel for `spec`. This blocks while the kernel is compiled, so a submitter must
    /// not call it.
    pub fn get(&self, spec: &impl KernelSpec) -> Result<Kernel, DeviceError> {
        match self.lookup(spec) {
            Lookup::Ready(outcome) => outcome,
            Lookup::Pending(kernel) => {
                kernel.wait().inspect_err(|_| self.kernels.forget_error(spec))
            }
        }
    }

    /// Whether [`KernelCache::get`] would return the kernel for `spec` at once.
    pub(crate) fn is_loaded(&self, spec: &impl KernelSpec) -> bool {
        self.kernels.has(spec)
    }

    pub(crate) fn stats(&self) -> CacheStats {
        self.kernels.stats()
    }

    /// Starts compiling the kernel for `spec` in the background, unless that has been done.
    pub fn prefetch(&self, spec: &impl KernelSpec) {
        drop(self.poll(spec, Waker::noop()));
    }

    /// Returns the kernel for `spec`, if it is ready. If not, it is compiled and `waker` is woken
    /// afterwards.
    pub(crate) fn poll(
        &self,
        spec: &impl KernelSpec,
        waker: &Waker,
    ) -> Poll<Result<Kernel, DeviceError>> {
        match self.lookup(spec) {
            Lookup::Ready(outcome) => Poll::Ready(outcome),
            Lookup::Pending(kernel) => {
                kernel.start_on(&self.loader.pool);
                kernel.poll(waker)
            }
        }
    }

    /// Returns the kernel for `spec` with tables of several rows. Its parameters are those of `like`.
    pub(crate) fn lazy_tables(&self, spec: impl KernelSpec, like: &Kernel) -> Option<LazyKernel> {
        let spec = WithRows(spec, table_rows(like.parameter_sizes()?)?);
        let define = || self.loader.clone().compile_later(spec.clone());
        let compiled = match self.lazy_kernels.get(&spec, define) {
            Lookup::Ready(outcome) => Deferred::ready(outcome.ok()?),
            Lookup::Pending(compiled) => compiled,
        };
        Some(LazyKernel { compiled, pool: self.loader.pool.clone() })
    }

    /// A kernel of its own for a user's `source`, which `slot` holds while it is compiled. If it is not
    /// ready, `waker` is woken afterwards.
    ///
    /// Only the compiled code is cached, on disk. The source may have global variables, which two
    /// callers must not share.
    pub(crate) fn poll_unshared(
        &self,
        source: &Source,
        slot: &mut KernelSlot,
        waker: &Waker,
    ) -> Poll<Result<Kernel, DeviceError>> {
        let kernel = slot.0.get_or_insert_with(|| {
            let (source, loader) = (source.clone(), self.loader.clone());
            Deferred::new(move || loader.load(source).map(Kernel::new))
        });
        kernel.start_on(&self.loader.pool);
        kernel.poll(waker)
    }

    /// Fails the compilations that have not started, and all later ones.
    pub(crate) fn refuse_requests(&self) {
        self.loader.pool.refuse_jobs();
    }

    /// Waits for the compilations in progress, and starts no more.
    pub(crate) fn stop(&self) {
        self.loader.pool.close();
    }

    /// Unloads the kernels that no op holds. This may wait for the GPU.
    pub(crate) fn clear(&self) {
        self.kernels.clear();
        self.lazy_kernels.clear();
    }

    fn lookup(&self, spec: &impl KernelSpec) -> Lookup<Kernel> {
        self.kernels.get(spec, || {
            let (spec, loader) = (spec.clone(), self.loader.clone());
            Deferred::new(move || loader.load_shareable(spec))
        })
    }
}

/// A kernel with this many rows in each of its tables.
#[derive(Clone, PartialEq, Eq, Hash)]
struct WithRows<S>(S, usize);

impl<S: KernelSpec> KernelSpec for WithRows<S> {
    fn source(&self) -> Source {
        self.0.source().with_rows(self.1)
    }
}

impl Loader {
    /// Loads a kernel. If it has tables of one row, it gets a twin with several, which most programs
    /// never need and which is therefore not compiled yet.
    fn load_shareable(self: Arc<Self>, spec: impl KernelSpec) -> Result<Kernel, DeviceError> {
        let source = spec.source();
        let has_one_row = source.table_rows == Some(1);
        let mut loaded = self.load(source)?;
        let rows = loaded.parameter_sizes.as_deref().filter(|_| has_one_row).and_then(table_rows);
        loaded.shared = rows.map(|rows| LazyKernel {
            pool: self.pool.clone(),
            compiled: self.compile_later(WithRows(spec, rows)),
        });
        Ok(Kernel::new(loaded))
    }

    fn compile_later(self: Arc<Self>, spec: impl KernelSpec) -> Deferred<Arc<Compiled<Kernel>>> {
        Deferred::new(move || {
            let source = spec.source();
            let image = self.image(&source)?;
            Ok(Compiled::new(self.lock, move || {
                let loaded = self.load_image(&source, &image);
                let warn = |error: &_| tracing::warn!(%error, "tasks will not share a kernel");
                loaded.inspect_err(warn).ok().map(Kernel::new)
            }))
        })
    }

    fn load(&self, source: Source) -> Result<Loaded, DeviceError> {
        self.load_image(&source, &self.image(&source)?)
    }

    fn load_image(&self, source: &Source, image: &[u8]) -> Result<Loaded, DeviceError> {
        let gpu = self.gpu.upgrade().ok_or(DeviceError::Closed)?;
        let max_shared_memory = gpu.info().max_shared_memory;
        if source.shared_memory > max_shared_memory {
            return Err(DeviceError::Unsupported(format!(
                "kernel {} needs {} bytes of shared memory, and this GPU has {max_shared_memory}",
                source.name, source.shared_memory
            )));
        }
        let function = Function::load(gpu.context(), image, &source.name)?;
        if source.shared_memory > 0 {
            function.allow_shared_memory(source.shared_memory)?;
        }
        if source.large_clusters {
            function.allow_large_clusters()?;
        }
        let (rows, mut parameter_sizes) =
            (source.table_rows.unwrap_or(1), function.parameter_sizes(source.parameters)?);
        parameter_sizes.iter_mut().flatten().for_each(|size| *size /= rows);
        Ok(Loaded {
            name: source.name.clone(),
            function: Some(function),
            parameter_sizes,
            rows,
            shared: None,
            unloader: self.pool.clone(),
        })
    }

    fn image(&self, source: &Source) -> Result<Vec<u8>, DeviceError> {
        let key = (&source.text, source.arch_specific, source.is_builtin, self.compiler.identity());
        disk_cache::get_or_compile(key, || {
            let (acquire, release) = &self.permits;
            acquire.send(()).expect("the loader holds the receiver");
            let start = Instant::now();
            // Many threads may be waiting for a permit, and shutdown has to wait for them all.
            let image = match self.pool.is_closed() {
                true => Err(DeviceError::Closed),
                false => self.compiler.compile(&source.text, options(source)),
            };
            release.recv().expect("this thread's message is in the channel");
            tracing::debug!(kernel = source.name, time = ?start.elapsed(), "compiled");
            register_exit_handler();
            image
        })
    }
}

pub(super) fn options(source: &Source) -> Options {
    Options { arch_specific: source.arch_specific, minimal: source.is_builtin }
}
