//! Seeded random programs give the same bits as their serial run and as their replays.

use std::sync::Arc;
use std::thread;

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::sim::Simulator;
use gpulanes_tests::values::{DTYPES, Placement, constant, is_pending, random, start_read, write};
use gpulanes_tests::{Fixture, on_every_device};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

on_every_device!(random_programs_equal_their_serial_run, replayed_programs_equal_their_eager_run);

const SHAPE: [usize; 4] = [2, 16, 4, 8];
const LAYOUTS: [Layout; 2] = [Layout::RowMajor, Layout::ChannelsLast];
const STEPS: usize = 240;
const THREADS: usize = 3;

struct Program {
    scope: Scope,
    rng: StdRng,
    dtype: DType,
    tensors: Vec<Tensor>,
    filter: Tensor,
    weights: RnnWeights,
    reads: Vec<Box<dyn FnOnce() -> Vec<f32> + Send>>,
    /// A read cannot be recorded, so a program that may be recorded collects copies here instead.
    copies: Option<Vec<Tensor>>,
}

impl Program {
    fn new(scope: &Scope, seed: u64) -> Self {
        let (mut rng, dtype) = (StdRng::seed_from_u64(seed), DTYPES[seed as usize % 3]);
        let mut new = |shape: &[usize], layout, scale| {
            Placement::Whole(layout)
                .place(scope, dtype, shape, &random(&mut rng, shape, scale))
                .tensor
        };

        let tensors = (0..8).map(|index| new(&SHAPE, LAYOUTS[index % 2], 1.0)).collect();
        let filter = new(&[16, 16, 3, 3], Layout::ChannelsLast, 0.125);
        let spec = RnnSpec::new(Cell::Lstm, 8, 8);
        let flat = new(&[spec.weight_count().unwrap()], Layout::RowMajor, 0.5);
        let weights = RnnWeights::new(spec, &flat).unwrap();
        Self {
            scope: scope.scope(),
            rng,
            dtype,
            tensors,
            filter,
            weights,
            reads: Vec::new(),
            copies: None,
        }
    }

    fn whole(&mut self) -> Tensor {
        self.tensors[self.rng.random_range(0..self.tensors.len())].clone()
    }

    /// A random slice of this shape from one of the tensors.
    fn view(&mut self, shape: &[usize]) -> Tensor {
        (0..SHAPE.len()).fold(self.whole(), |view, axis| {
            let start = self.rng.random_range(0..=SHAPE[axis] - shape[axis]);
            view.narrow(axis, start, shape[axis]).unwrap()
        })
    }

    /// A strided view of one tensor's memory that is not a rectangular slice of the tensor.
    fn stripes(&mut self) -> Result<Tensor, Error> {
        let whole = self.whole();
        let in_memory = if whole.strides()[1] == 1 { whole.permute([0, 2, 3, 1])? } else { whole };
        let rows = in_memory.reshape([1024])?.narrow(0, self.rng.random_range(0..500), 500)?;
        rows.reshape([20, 25])?.narrow(1, 3, self.rng.random_range(1..=22))
    }

    fn step(&mut self) {
        match self.try_step() {
            Ok(()) | Err(Error::Overlap { .. }) => {}
            Err(error) => panic!("{error}"),
        }
    }

    fn try_step(&mut self) -> Result<(), Error> {
        let rt = self.scope.clone();
        let shape = SHAPE.map(|dim| if self.rng.random() { dim } else { dim / 2 });
        let [a, b, output] = [(); 3].map(|()| self.view(&shape));
        let (replaced, value) =
            (self.rng.random_range(0..self.tensors.len()), self.rng.random::<f32>());
        match self.rng.random_range(0..13) {
            0 => drop(rt.fill(&output, value).submit()?),
            1 => drop(rt.fill(&self.stripes()?, value).submit()?),
            2 => write(&rt, &output, &random(&mut self.rng, &shape, 1.0)),
            3 => drop(rt.copy(&a).overwrite(&output).submit()?),
            4 => drop(rt.add(&a, &b).relu().overwrite(&output).submit()?),
            5 => drop(rt.copy(&a).accumulate(&output).submit()?),
            6 => {
                self.tensors[replaced] =
                    rt.add(&self.whole(), &self.view(&[1, 16, 1, 1])).submit()?
            }
            7 => {
                self.tensors[replaced] =
                    rt.conv(&self.whole(), &self.filter).padding([1, 1]).submit()?
            }
            8 => {
                let conv =
                    rt.conv(&self.whole(), &self.filter.narrow(0, 8, 8)?).padding([1, 1]).relu();
                conv.overwrite(&self.whole().narrow(1, 8 * (replaced % 2), 8)?).submit()?;
            }
            9 => {
                let [a, b, c] = [(); 3].map(|()| self.view(&[1, 8, 1, 8]).reshape([8, 8]));
                rt.gemm(&a?, &b?).transpose_b().alpha(0.05).beta(0.5).accumulate(&c?).submit()?;
            }
            10 => {
                let [x, y] = [(); 2].map(|()| self.view(&[1, 16, 4, 8]).reshape([16, 4, 8]));
                rt.rnn(&x?, &self.weights).overwrite(&y?).submit()?;
            }
            11 => {
                let fresh = rt.empty(self.dtype, SHAPE).submit()?;
                for half in 0..2 {
                    rt.copy(&self.view(&[2, 8, 4, 8]))
                        .overwrite(&fresh.narrow(1, 8 * half, 8)?)
                        .submit()?;
                }
                self.tensors[replaced] = fresh;
            }
            _ => match &mut self.copies {
                Some(copies) => copies.push(rt.copy(&a).submit()?),
                None => self.reads.push(start_read(&a)),
            },
        }
        Ok(())
    }

    /// Runs the steps that `seed` gives on `tensors`, and returns the resulting tensors and copies.
    fn run_steps(&self, scope: &Scope, tensors: &[Tensor], seed: u64) -> Vec<Tensor> {
        let mut program = Self {
            scope: scope.scope(),
            rng: StdRng::seed_from_u64(seed),
            dtype: self.dtype,
            tensors: tensors.to_vec(),
            filter: self.filter.clone(),
            weights: self.weights.clone(),
            reads: Vec::new(),
            copies: Some(Vec::new()),
        };
        (0..STEPS / 3).for_each(|_| program.step());
        program.tensors.into_iter().chain(program.copies.unwrap()).collect()
    }

    /// The bits of everything that the program has read, and of its tensors.
    fn finish(mut self) -> Vec<u32> {
        self.reads.extend(self.tensors.iter().map(start_read));
        self.scope.flush().wait().unwrap();
        let values: Vec<_> = self.reads.into_iter().flat_map(|read| read()).collect();
        assert!(values.iter().all(|value| value.is_finite()), "an overflow would hide differences");
        values.into_iter().map(f32::to_bits).collect()
    }
}

/// Each thread runs a program of its own, and also some steps of one program that all share.
fn run_programs(rt: &Runtime, seed: u64) -> Vec<Vec<u32>> {
    let shared = Mutex::new(Program::new(rt, seed));
    let run = |number| {
        let mut own = Program::new(rt, seed + number);
        for step in 0..STEPS {
            own.step();
            if step % THREADS == 0 {
                shared.lock().step();
            }
        }
        own.finish()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            (1..=THREADS as u64).map(|number| scope.spawn(move || run(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    results.push(shared.into_inner().finish());
    results
}

fn random_programs_equal_their_serial_run(fixture: &Fixture) {
    let builder = || Runtime::builder().deterministic(true);
    let seeds = || (0..fixture.scale(6, 20) as u64).map(|round| 10 * round);
    let serial = fixture.runtime(builder().serial(true));
    let expected: Vec<_> = seeds().map(|seed| run_programs(&serial, seed)).collect();
    for (lanes, is_constrained) in [(1, false), (2, true), (8, false), (8, true)] {
        let rt = fixture.runtime(match is_constrained {
            true => builder()
                .lanes(lanes)
                .poison_memory(true)
                .queue_capacity(24)
                .memory_limit(fixture.mebibytes(48)),
            false => builder().lanes(lanes),
        });
        for (seed, expected) in seeds().zip(&expected) {
            assert!(run_programs(&rt, seed) == *expected, "seed {seed} differs on {lanes} lanes");
        }
    }
}

/// Runs the same steps three times. They write the tensors that they start from. If `inputs` is
/// given, the steps are replayed from a graph that takes that many of the tensors as inputs and
/// binds the rest.
fn run_three_times(rt: &Runtime, seed: u64, inputs: Option<usize>) -> Vec<u32> {
    let mut program = Program::new(rt, seed);
    let graph = inputs.map(|count| {
        let (recording, mut tensors) = (rt.record(), program.tensors.clone());
        for (tensor, layout) in tensors[..count].iter_mut().zip(LAYOUTS.iter().cycle()) {
            *tensor = recording.input(program.dtype, SHAPE, *layout).unwrap();
        }
        let outputs = program.run_steps(&recording, &tensors, seed);
        (recording.finish(&outputs).submit().unwrap(), count)
    });
    for _ in 0..3 {
        let outputs = match &graph {
            Some((graph, count)) => rt.replay(graph, &program.tensors[..*count]).submit().unwrap(),
            None => program.run_steps(rt, &program.tensors, seed),
        };
        program.reads.extend(outputs.iter().map(start_read));
    }
    program.finish()
}

fn replayed_programs_equal_their_eager_run(fixture: &Fixture) {
    let builder = || Runtime::builder().deterministic(true).poison_memory(true);
    let eager = fixture.runtime(builder().serial(true).rnn_graph_limit(0));
    let runtimes = [1, 8].map(|lanes| fixture.runtime(builder().lanes(lanes)));
    for seed in 0..24 {
        let expected = run_three_times(&eager, seed, None);
        for (rt, inputs) in runtimes.iter().cycle().zip([0, 3, 8, 8]) {
            assert!(
                run_three_times(rt, seed, Some(inputs)) == expected,
                "seed {seed} differs with {inputs} inputs"
            );
        }
    }
}

/// The races that the simulator finds between a blocked upload and its reader, which a compute lane
/// issues behind an event wait.
fn races_of_a_consumer(skips_the_wait: bool) -> Vec<String> {
    let simulator = Simulator::new(0);
    let rt = Runtime::builder().lanes(1).backend(Arc::new(simulator.clone())).build().unwrap();
    constant(&rt, 1, 0.0).ready().wait().unwrap();
    if skips_the_wait {
        simulator.ignore_wait(0);
    }
    simulator.hold("upload");
    let sum = rt.copy(&rt.upload([1f32], [1]).unwrap()).submit().unwrap();
    while simulator.counts().waits == 0 {
        thread::yield_now();
    }
    // The one lane issues in order, so once this body has run, the copy has been issued too.
    let (issued, was_issued) = std::sync::mpsc::channel();
    let signal = gpulanes::ops::CustomOp::new("signal").on_cpu(move |_| Ok(issued.send(())?));
    rt.custom(&signal).reads(&sum).submit().unwrap();
    was_issued.recv().unwrap();
    assert!(skips_the_wait || is_pending(&mut sum.ready()));
    simulator.release("upload");
    rt.shutdown(None).unwrap();
    simulator.races()
}

#[test]
fn the_race_check_finds_one_missing_event_wait() {
    assert_eq!(races_of_a_consumer(false), [""; 0]);
    let races = races_of_a_consumer(true);
    assert!(
        races.first().is_some_and(|race| race.starts_with("copy races with upload")),
        "{races:?}"
    );
}
