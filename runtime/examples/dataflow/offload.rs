//! A timely operator that runs an async function on each record, without blocking its worker.
//!
//! The operator is the executor: the futures' waker schedules it, and it polls them when it runs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::scheduling::SyncActivator;

/// At most this many records are processed at once. The others wait in a queue, and take no device
/// memory.
const MAX_IN_FLIGHT: usize = 32;

struct Reschedule(SyncActivator);

impl Wake for Reschedule {
    fn wake(self: Arc<Self>) {
        // This fails only once the worker has ended, and then nothing is left to schedule.
        _ = self.0.activate();
    }
}

/// Runs `start` on each record. Each result has the timestamp of its record, and the operator holds
/// the frontier back until the result is out.
pub fn offload<'scope, In, Out, F>(
    records: Stream<'scope, u64, Vec<In>>,
    mut start: impl FnMut(In) -> F + 'static,
) -> Stream<'scope, u64, Vec<Out>>
where
    In: 'static,
    Out: 'static,
    F: Future<Output = Out> + 'static,
{
    let worker = records.scope().worker();
    records.unary(Pipeline, "offload", |_, operator| {
        let activator = worker.sync_activator_for(operator.address.to_vec());
        let waker = Waker::from(Arc::new(Reschedule(activator)));
        let (mut waiting, mut in_flight) = (VecDeque::new(), Vec::new());
        move |input, output| {
            input.for_each(|time, records| {
                let time = time.retain_least(output.output_index()).expect("a record has a time");
                waiting.extend(records.drain(..).map(|record| (time.clone(), record)));
            });
            loop {
                let admitted = waiting.drain(..waiting.len().min(MAX_IN_FLIGHT - in_flight.len()));
                in_flight.extend(admitted.map(|(time, record)| (time, Box::pin(start(record)))));
                in_flight.retain_mut(|(time, future)| {
                    let outcome = future.as_mut().poll(&mut Context::from_waker(&waker));
                    outcome.map(|result| output.session(time).give(result)) == Poll::Pending
                });
                if waiting.is_empty() || in_flight.len() == MAX_IN_FLIGHT {
                    break;
                }
            }
        }
    })
}
