//! Makes the parts of a scheduler, gives each thread the parts that it uses, and starts the threads.

use gpulanes_pool::Pool;

use super::background::{Hooks, SchedulerHandle};
use super::config::{Config, Priority};
use super::context::WorkerContext;
use super::drop_thread::DropThread;
use super::finished::FinishedQueues;
use super::handle::{Inner, Scheduler};
use super::lanes::LaneSet;
use super::lock::AdmissionLock;
use super::request::ServiceLink;
use super::retry::RetrySignal;
use super::service::{PoolMemory, Service};
use super::status::Status;
use super::task::ReadyTasks;
use crate::backend::Backend;
use crate::error::DeviceError;
use crate::sync::handshake::Parker;
use crate::sync::{Arc, CachePadded, Mutex};
use crate::{cpu, cuda, threads};

/// How often a submitter with a core of its own tries a lock before it sleeps.
const LOCK_TRIES: usize = 2400;

impl Scheduler {
    /// Starts the scheduler of the device that has this `index` in its runtime. `make_hooks` starts
    /// whatever lies above the scheduler. On failure, everything that was made is freed.
    pub(crate) fn start<H: Hooks>(
        backend: Arc<dyn Backend>,
        mut config: Config,
        index: usize,
        retry: RetrySignal,
        make_hooks: impl FnOnce(SchedulerHandle) -> Result<H, DeviceError>,
    ) -> Result<(Self, Arc<H>), DeviceError> {
        let (name, is_gpu, page) =
            (backend.name(), backend.as_gpu().is_some(), backend.page_size());
        config.shares_launches &= backend.can_share_launches();
        let memory_limit = (config.memory_limit).unwrap_or_else(|| backend.default_memory_limit());
        if memory_limit < page {
            return Err(DeviceError::Unsupported(format!(
                "a memory limit of {memory_limit} bytes is less than one page of {page} bytes"
            )));
        }
        // Under `ulimit -v`, half of the free addresses are left for threads, libraries and the heap.
        let max_addresses = cpu::free_address_space().map_or(usize::MAX, |free| free / 2);
        let pool = Pool::within(memory_limit, page, max_addresses);
        if pool.stats().limit + page <= memory_limit && config.memory_limit.is_some() {
            let (requested, limit) = (memory_limit, pool.stats().limit);
            tracing::warn!(requested, limit, "`ulimit -v` lowers the memory limit");
        }
        let memory_limit = pool.stats().limit;
        let memory = backend.reserve(pool.address_range())?;
        let (base, memory) = (memory.base(), Arc::new(Mutex::new(memory)));
        let streams = backend.open_streams(config.lanes)?;

        let parkers = Vec::from_iter(streams.iter().map(|_| Parker::new()));
        let unparkers = Vec::from_iter(parkers.iter().map(|parker| parker.unparker().clone()));
        let max_normal = config.capacity(Priority::Normal, true) + Config::MAX_TRANSFERS;
        let context = WorkerContext {
            config: config.clone(),
            device: index,
            synchronous: backend.is_synchronous(),
            load_lock: backend.as_gpu().map(|gpu| gpu.kernels().load_lock()),
            ready: Arc::new(ReadyTasks::new(config.lanes, max_normal, &unparkers)),
            finished: Arc::new(FinishedQueues::new()),
            status: Arc::new(Status::new(retry, unparkers)),
            counters: streams.iter().map(|_| CachePadded::default()).collect(),
        };
        let (link, requests) = ServiceLink::new(context.status.clone());
        let tries = if threads::has_cores_for(streams.len()) { LOCK_TRIES } else { 0 };
        let core = SchedulerHandle {
            admission: Arc::new(AdmissionLock::new(pool, context.finished.clone(), tries)),
            status: context.status.clone(),
            service: Arc::new(link),
            base,
            memory_limit,
        };

        let weak_memory = Arc::downgrade(&memory);
        let lanes = Arc::new(LaneSet::new(&context, &backend, streams));
        let mut service = Service {
            hooks: None,
            workers: Vec::new(),
            lanes: lanes.clone(),
            memory: PoolMemory(memory),
            backend,
            admission: core.admission.clone(),
            status: core.status.clone(),
            link: core.service.clone(),
        };
        for (lane, parker) in parkers.into_iter().enumerate() {
            let lanes = lanes.clone();
            let work = move || lanes.work(lane, &parker);
            service.workers.push(threads::spawn(format!("gpulanes-{lane}"), work)?);
        }
        let hooks = Arc::new(make_hooks(core.clone())?);
        service.hooks = Some(hooks.clone());
        service.spawn(requests)?;
        if is_gpu {
            cuda::stop_at_exit(Arc::<ServiceLink>::downgrade(&core.service));
        }

        let inner = Inner {
            config,
            index,
            name,
            is_gpu,
            core,
            ready: context.ready,
            counters: context.counters,
            lanes,
            memory: weak_memory,
            hooks: hooks.clone(),
            drop_thread: DropThread::default(),
        };
        Ok((Self(Arc::new(inner)), hooks))
    }
}
