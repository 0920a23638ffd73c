//! A timeline of the tasks that ran, in the Trace Event Format that Perfetto opens.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use gpulanes_device::{Lanes, Role, Span, TraceLog, Tracer, WaitReason};
use serde_json::{Value, json};

use crate::{Error, Scope};

/// Traces a device's tasks for as long as it lives. See [`Scope::trace`].
#[must_use = "tracing ends when it is dropped"]
pub struct Tracing {
    tracer: Tracer,
    start: Instant,
    lanes: Lanes,
}

impl Scope {
    /// Starts to trace the tasks that any scope submits to this scope's device from now on, up to a
    /// million of them. It blocks while the device's clock is read, and fails if the device is
    /// already being traced.
    ///
    /// A traced task costs a GPU two more events, which take a few microseconds. Tasks that are not
    /// traced have no extra cost.
    pub fn trace(&self) -> Result<Tracing, Error> {
        self.core.check_process()?;
        let device = self.device();
        device.set_clock().map_err(Error::would_deadlock)?.map_err(Error::of_device)?;
        let start = Instant::now();
        let tracer = Tracer::start(device)
            .ok_or_else(|| Error::setting("trace", "this device is being traced already"))?;
        Ok(Tracing { tracer, start, lanes: device.config().lanes })
    }
}

impl Tracing {
    /// Ends the trace, which holds the tasks that have finished. Flush first to include them all.
    pub fn finish(self) -> Trace {
        let mut log = self.tracer.finish();
        log.spans.sort_by_key(|span| (span.start, span.sequence));
        let start = log.spans.first().map_or(self.start, |first| first.start.min(self.start));
        Trace { log, start, lanes: self.lanes }
    }
}

impl fmt::Debug for Tracing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracing").finish_non_exhaustive()
    }
}

/// When each task ran, by the device's clock, and why it waited.
///
/// A task's span starts when its lane reaches it and ends when it has finished. On an idle lane
/// that includes the time that the host took to launch it.
#[derive(Clone)]
pub struct Trace {
    /// The log's spans are sorted by their start.
    log: TraceLog,
    start: Instant,
    lanes: Lanes,
}

impl Trace {
    /// How many tasks the trace holds.
    pub fn tasks(&self) -> usize {
        self.log.spans.len()
    }

    /// The average number of busy lanes, over the time in which at least one was busy. It is zero
    /// if there are no tasks.
    pub fn overlap(&self) -> f64 {
        let (mut busy, mut covered, mut reached) = (Duration::ZERO, Duration::ZERO, self.start);
        for span in &self.log.spans {
            busy += span.end - span.start;
            covered += span.end - span.start.max(reached);
            reached = reached.max(span.end);
        }
        if covered.is_zero() { self.tasks().min(1) as f64 } else { busy.div_duration_f64(covered) }
    }

    /// Writes JSON that <https://ui.perfetto.dev> opens: a track for each lane, an arrow for each
    /// dependency between lanes, and the pool's memory in use.
    pub fn write_json(&self, out: impl Write) -> io::Result<()> {
        let by_sequence: HashMap<_, _> =
            self.log.spans.iter().map(|span| (span.sequence, span)).collect();
        let sources = |span: &Span| {
            Vec::from_iter(
                span.after.iter().filter_map(|sequence| by_sequence.get(sequence).copied()),
            )
        };
        let tasks = self.log.spans.iter().map(|span| self.task(span, &sources(span)));
        let edges = self
            .log
            .spans
            .iter()
            .flat_map(|to| sources(to).into_iter().map(move |from| (from, to)));
        let arrows = edges
            .filter(|(from, to)| from.lane != to.lane)
            .enumerate()
            .flat_map(|(id, (from, to))| self.arrow(id, from, to));
        let memory = self.log.memory.iter().map(|&(time, [live, retired])| {
            json!({
                "ph": "C", "pid": 1, "name": "memory", "ts": self.time(time),
                "args": {"live bytes": live, "retired bytes": retired},
            })
        });

        let mut out = BufWriter::new(out);
        write!(
            out,
            r#"{{"displayTimeUnit":"ns","otherData":{{"omitted_tasks":{}}},"traceEvents":["#,
            self.log.omitted
        )?;
        for (index, event) in self.tracks().chain(tasks).chain(arrows).chain(memory).enumerate() {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }

    fn tracks(&self) -> impl Iterator<Item = Value> {
        let lanes = (0..self.lanes.total()).map(|lane| {
            let name = match self.lanes.role(lane) {
                Role::Compute => format!("lane {lane}"),
                Role::Reserved => format!("urgent lane {}", lane - self.lanes.compute),
                Role::Copy => format!("copy lane {}", lane - self.lanes.for_kernels()),
            };
            json!({
                "ph": "M", "pid": 1, "tid": track(lane), "name": "thread_name", "args": {"name": name},
            })
        });
        [json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "gpulanes"}})]
            .into_iter()
            .chain(lanes)
    }

    fn task(&self, span: &Span, sources: &[&Span]) -> Value {
        let ready = sources
            .iter()
            .map(|source| source.end.min(span.start))
            .fold(span.submitted, Instant::max);
        let waits = [
            ("queue", span.waited.of(WaitReason::Queue)),
            ("plan", span.waited.of(WaitReason::Plan)),
            ("memory", span.waited.of(WaitReason::Memory)),
            ("dependency", ready - span.submitted),
            ("lane", span.start - ready),
        ];
        json!({
            "ph": "X", "pid": 1, "tid": track(span.lane), "name": span.name, "cat": "task",
            "ts": self.time(span.start), "dur": micros(span.end - span.start),
            "args": {
                "task": span.sequence,
                "after": span.after,
                "submitted_at": span.location.to_string(),
                "failed": span.failed,
                "waited_for": waits.iter().max_by_key(|wait| wait.1).map(|wait| wait.0),
                "waits_us": Value::from_iter(waits.map(|(reason, time)| (reason, micros(time)))),
            },
        })
    }

    /// The two ends of an arrow. Perfetto attaches each end to the task that its time lies within.
    fn arrow(&self, id: usize, from: &Span, to: &Span) -> [Value; 2] {
        let inset = |span: &Span| ((span.end - span.start) / 2).min(Duration::from_nanos(10));
        let ends = [("s", from, from.end - inset(from)), ("f", to, to.start + inset(to))];
        ends.map(|(phase, span, time)| {
            json!({
                "ph": phase, "bp": "e", "id": id, "pid": 1, "tid": track(span.lane),
                "name": "dependency", "cat": "dependency", "ts": self.time(time),
            })
        })
    }

    fn time(&self, time: Instant) -> f64 {
        micros(time - self.start)
    }
}

/// Perfetto takes thread 0 for the idle task, and the process's own number for its main thread.
fn track(lane: usize) -> usize {
    100 + lane
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("tasks", &self.tasks()).finish_non_exhaustive()
    }
}
