//! Counts requests, and writes all counts for Prometheus. Those that Triton has too go by its names.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use prometheus::{
    Counter, Gauge, Histogram, HistogramOpts, Opts, Registry, TextEncoder, exponential_buckets,
};

use crate::access::Shared;
use crate::served::Served;

type Labels<'a> = &'a [(&'a str, &'a str)];

fn opts(name: &str, help: &str, labels: Labels<'_>) -> Opts {
    labels
        .iter()
        .fold(Opts::new(name, help), |opts, &(label, value)| opts.const_label(label, value))
}

/// The requests of one model.
pub(crate) struct Counters {
    pending: AtomicU64,
    failures: AtomicU64,
    failure_ns: AtomicU64,
    /// The seconds that each successful request took.
    latency: Histogram,
}

impl Counters {
    pub(crate) fn new(name: &str, version: &str) -> Self {
        let help = "The time from a request's arrival to its answer.";
        let opts = opts(
            "gpulanes_request_duration_seconds",
            help,
            &[("model", name), ("version", version)],
        );
        let latency = exponential_buckets(50e-6, 2.0, 20)
            .and_then(|buckets| Histogram::with_opts(HistogramOpts::from(opts).buckets(buckets)))
            .expect("the name, the labels' names and the buckets are valid");
        Self { pending: 0.into(), failures: 0.into(), failure_ns: 0.into(), latency }
    }
}

/// Counts one request, as a failure unless it is told otherwise before it is dropped.
pub(crate) struct Counting {
    pub(crate) served: Arc<Served>,
    start: Instant,
    has_succeeded: bool,
}

impl Counting {
    pub(crate) fn new(served: Arc<Served>) -> Self {
        served.counters.pending.fetch_add(1, Relaxed);
        Self { served, start: Instant::now(), has_succeeded: false }
    }

    pub(crate) fn succeed(mut self) {
        self.has_succeeded = true;
    }
}

impl Drop for Counting {
    fn drop(&mut self) {
        let (counters, time) = (&self.served.counters, self.start.elapsed());
        if self.has_succeeded {
            counters.latency.observe(time.as_secs_f64());
        } else {
            counters.failures.fetch_add(1, Relaxed);
            counters.failure_ns.fetch_add(time.as_nanos() as u64, Relaxed);
        }
        counters.pending.fetch_sub(1, Relaxed);
    }
}

/// A model's totals at one moment.
pub(crate) struct Counts {
    pub(crate) successes: u64,
    pub(crate) success_ns: u64,
    pub(crate) failures: u64,
    pub(crate) failure_ns: u64,
    pub(crate) executions: u64,
    pub(crate) queue_ns: u64,
    /// What the successful requests took outside the queue.
    pub(crate) compute_ns: u64,
}

impl Served {
    pub(crate) fn counts(&self) -> Counts {
        let (Counters { latency, failures, failure_ns, .. }, stats) =
            (&self.counters, self.model.stats());
        let (success_ns, queue_ns) =
            ((latency.get_sample_sum() * 1e9) as u64, stats.queue_time.as_nanos() as u64);
        Counts {
            successes: latency.get_sample_count(),
            failures: failures.load(Relaxed),
            failure_ns: failure_ns.load(Relaxed),
            executions: stats.batches.values().sum(),
            compute_ns: success_ns.saturating_sub(queue_ns),
            success_ns,
            queue_ns,
        }
    }
}

/// The values of one scrape. The engine keeps most of them, so they are collected anew each time.
struct Scrape(Registry);

impl Scrape {
    fn counter(
        &self,
        name: &str,
        help: &str,
        labels: Labels<'_>,
        value: f64,
    ) -> prometheus::Result<()> {
        let counter = Counter::with_opts(opts(name, help, labels))?;
        counter.inc_by(value);
        self.0.register(Box::new(counter))
    }

    fn gauge(
        &self,
        name: &str,
        help: &str,
        labels: Labels<'_>,
        value: usize,
    ) -> prometheus::Result<()> {
        let gauge = Gauge::with_opts(opts(name, help, labels))?;
        gauge.set(value as f64);
        self.0.register(Box::new(gauge))
    }

    fn add_model(&self, served: &Served) -> prometheus::Result<()> {
        let (counts, labels) =
            (served.counts(), [("model", &*served.name), ("version", &*served.version)]);
        for (name, help, value) in [
            ("request_success", "Requests that were answered.", counts.successes),
            (
                "request_failure",
                "Requests that were refused, failed or were left by their clients.",
                counts.failures,
            ),
            ("count", "Inferences, of which each request is one.", counts.successes),
            ("exec_count", "Batches that were run.", counts.executions),
            (
                "request_duration_us",
                "The time of the requests that were answered.",
                counts.success_ns / 1000,
            ),
            (
                "queue_duration_us",
                "The time that requests waited for their batches.",
                counts.queue_ns / 1000,
            ),
            (
                "compute_infer_duration_us",
                "The rest of the requests' time.",
                counts.compute_ns / 1000,
            ),
        ] {
            self.counter(&format!("nv_inference_{name}"), help, &labels, value as f64)?;
        }
        let pending = served.counters.pending.load(Relaxed) as usize;
        self.gauge(
            "nv_inference_pending_request_count",
            "Requests that wait for their results.",
            &labels,
            pending,
        )?;
        if let Some(sequences) = &served.sequences {
            self.gauge("gpulanes_sequences", "Sequences that are open.", &labels, sequences.len())?;
        }
        for (size, count) in served.model.stats().batches {
            let size = size.to_string();
            let labels = [labels[0], labels[1], ("size", &size)];
            self.counter(
                "gpulanes_batches_total",
                "Batches of this many requests.",
                &labels,
                count as f64,
            )?;
        }
        self.0.register(Box::new(served.counters.latency.clone()))
    }

    fn add_server(&self, shared: &Shared) -> prometheus::Result<()> {
        let stats = shared.repository.scope().stats();
        for (name, help, value) in [
            ("requests", "Requests that are being read or run.", shared.requests()),
            ("held_bytes", "Bytes on the host for requests and answers.", shared.budget.held()),
            ("memory_limit_bytes", "The most that the device's pool may take.", stats.memory_limit),
            ("memory_reserved_bytes", "What the device's pool has taken.", stats.reserved_bytes),
            ("memory_live_bytes", "What tensors and graphs take of the pool.", stats.live_bytes),
            ("pending_tasks", "Tasks that are submitted and not finished.", stats.pending_tasks),
        ] {
            self.gauge(&format!("gpulanes_{name}"), help, &[], value)?;
        }
        for (kind, lanes) in
            [("normal", stats.lanes), ("urgent", stats.urgent_lanes), ("copy", stats.copy_lanes)]
        {
            for (index, lane) in lanes.iter().enumerate() {
                let index = index.to_string();
                let (labels, busy) = ([("kind", kind), ("lane", &index)], lane.busy.as_secs_f64());
                self.counter(
                    "gpulanes_lane_tasks_total",
                    "Tasks that the lane has taken.",
                    &labels,
                    lane.tasks as f64,
                )?;
                self.counter(
                    "gpulanes_lane_busy_seconds_total",
                    "The time that the lane had a task.",
                    &labels,
                    busy,
                )?;
            }
        }
        Ok(())
    }
}

/// All metrics, in Prometheus' text format.
pub(crate) fn scrape(shared: &Shared) -> prometheus::Result<String> {
    let scrape = Scrape(Registry::new());
    scrape.add_server(shared)?;
    shared.repository.ready_models().iter().try_for_each(|it| scrape.add_model(it))?;
    TextEncoder::new().encode_to_string(&scrape.0.gather())
}
