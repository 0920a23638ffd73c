//! The dataflow: worker 0 distributes the batches, every worker classifies its share, and worker 0
//! tallies the results.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use timely::dataflow::operators::{Exchange, Input, Inspect, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;
use timely::{CommunicationConfig, Config};

use super::model::{CLASSES, Model, images};
use super::offload::offload;

const BATCHES_PER_EPOCH: u64 = 50;

/// The results of one epoch's images. They do not depend on the order in which the images arrive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub images_per_class: [usize; CLASSES],
    /// The sum of the bits of all scores.
    pub checksum: u64,
    pub failures: Vec<String>,
}

impl Tally {
    fn add(&mut self, outcome: &Result<Vec<f32>, String>) {
        match outcome {
            Err(failure) => self.failures.push(failure.clone()),
            Ok(scores) => {
                for image in scores.chunks(CLASSES) {
                    let best = (0..CLASSES).max_by(|&a, &b| image[a].total_cmp(&image[b]));
                    self.images_per_class[best.expect("there are classes")] += 1;
                }
                self.checksum += scores.iter().map(|score| u64::from(score.to_bits())).sum::<u64>();
            }
        }
    }
}

/// Runs this process's part, and returns a tally for each epoch if it is process 0. A single process
/// has no `addresses`.
pub fn run(
    model: Model,
    epochs: u64,
    process: usize,
    addresses: Vec<String>,
) -> Result<Vec<Tally>, String> {
    let communication = match addresses.is_empty() {
        true => CommunicationConfig::Thread,
        false => CommunicationConfig::Cluster {
            threads: 1,
            process,
            addresses,
            report: false,
            zerocopy: false,
        },
    };
    let config = Config { communication, worker: Default::default() };
    let workers = timely::execute(config, move |worker| work(worker, model.clone(), epochs))?;
    workers.join().remove(0)
}

fn work(worker: &mut Worker, model: Model, epochs: u64) -> Vec<Tally> {
    let (mut input, probe) = (InputHandle::new(), ProbeHandle::new());
    let tallies = Rc::new(RefCell::new(BTreeMap::<u64, Tally>::new()));
    let counted = tallies.clone();
    worker.dataflow(|scope| {
        let batches = scope.input_from(&mut input).container::<Vec<(u64, Vec<f32>)>>();
        let classify = move |(batch, images)| {
            let scores = model.clone().scores(images);
            async move { (batch, scores.await.map_err(|error| error.to_string())) }
        };
        offload(batches.exchange(|(batch, _)| *batch), classify)
            .exchange(|_| 0)
            .inspect(move |(batch, outcome)| {
                counted.borrow_mut().entry(batch / BATCHES_PER_EPOCH).or_default().add(outcome)
            })
            .probe_with(&probe);
    });

    for epoch in 0..epochs {
        if worker.index() == 0 {
            for batch in epoch * BATCHES_PER_EPOCH..(epoch + 1) * BATCHES_PER_EPOCH {
                input.send((batch, images(batch)));
            }
        }
        input.advance_to(epoch + 1);
        // One epoch may still be on the device while the next is distributed.
        worker.step_or_park_while(None, || probe.less_than(&epoch));
    }
    drop(input);
    worker.step_or_park_while(None, || !probe.done());
    tallies.take().into_values().collect()
}
