//! Random models get random arrivals of requests, and each answer must be that of its request alone.

use std::time::{Duration, Instant};

use gpulanes::{Priority, Runtime};
use gpulanes_onnx::{Array, Error, Input, Model};
use gpulanes_tests::onnx::{FLOAT, Graph, INT64};
use gpulanes_tests::{Fixture, batches, on_every_device, wait_until};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

on_every_device!(every_answer_is_that_of_its_request_alone);

const INDICES: usize = 2;
const REQUESTS: usize = 64;

/// A value of three axes, none of which is a batch axis.
#[derive(Clone)]
struct Value {
    name: String,
    shape: [usize; 3],
}

struct Generator {
    rng: StdRng,
    graph: Graph,
    names: usize,
}

fn list(numbers: &[usize], separator: &str) -> String {
    Vec::from_iter(numbers.iter().map(usize::to_string)).join(separator)
}

impl Generator {
    /// Calls `add` with a new name, and returns that.
    fn named(&mut self, add: impl FnOnce(Graph, &str) -> Graph) -> String {
        self.names += 1;
        let name = format!("v{}", self.names);
        self.graph = add(std::mem::take(&mut self.graph), &name);
        name
    }

    fn node(&mut self, call: &str) -> String {
        self.named(|graph, name| graph.node(&format!("{name} = {call}")))
    }

    fn weight(&mut self, shape: &[usize]) -> String {
        let (values, shape) =
            (self.floats(shape), Vec::from_iter(shape.iter().map(|&it| it as i64)));
        self.named(|graph, name| graph.floats(name, &shape, values))
    }

    fn ints(&mut self, values: &[usize]) -> String {
        let values = Vec::from_iter(values.iter().map(|&it| it as i64));
        self.named(|graph, name| graph.ints(name, &values))
    }

    fn floats(&mut self, shape: &[usize]) -> Vec<f32> {
        (0..shape.iter().product()).map(|_| self.rng.random_range(-1.0..1.0)).collect()
    }

    /// Adds a node or a few that read `value`.
    fn step(&mut self, Value { name: x, mut shape }: Value) -> Value {
        let (axis, size) = (self.rng.random_range(0..3), self.rng.random_range(1..4));
        let call = match self.rng.random_range(0..15) {
            0 => format!("Tanh {x}"),
            1 => format!("Add {x} {}", self.weight(&shape[axis..])),
            2 => format!("Softmax {x} axis={axis}"),
            3 => format!("Sub {x} {}", self.node(&format!("ReduceMean {x} axes={axis}"))),
            4 => {
                shape[axis] = 1;
                format!("ReduceMean {x} axes={axis}")
            }
            5 => {
                let mut order = [0, 1, 2];
                order.shuffle(&mut self.rng);
                shape = order.map(|axis| shape[axis]);
                format!("Transpose {x} perm={}", list(&order, ","))
            }
            6 => {
                shape.rotate_left(1);
                format!("Reshape {x} {}", self.ints(&shape))
            }
            7 => {
                let constant = self.weight(&shape);
                shape[axis] *= 2;
                format!("Concat {constant} {x} axis={axis}")
            }
            8 => {
                shape[axis] = INDICES;
                format!("Gather {x} at axis={axis}")
            }
            9 => {
                let matrix = [shape[0], std::mem::replace(&mut shape[2], size), size];
                format!("MatMul {x} {}", self.weight(&matrix[axis % 2..]))
            }
            10 => {
                let matrix = [shape[0], size, std::mem::replace(&mut shape[1], size)];
                format!("MatMul {} {x}", self.weight(&matrix[axis % 2..]))
            }
            11 => {
                shape[2] = shape[1];
                format!("MatMul {x} {}", self.node(&format!("Transpose {x} perm=0,2,1")))
            }
            12 => {
                let filter = self.weight(&[size, std::mem::replace(&mut shape[1], size), 3]);
                format!("Conv {x} {filter} pads=1,1")
            }
            13 => {
                shape = [shape[0], shape[0], 1];
                format!("Conv {x} {x}")
            }
            _ => {
                let [w, r] = [shape[2], size].map(|inner| self.weight(&[1, 3 * size, inner]));
                let y = self.node(&format!("GRU {x} {w} {r} hidden_size={size}"));
                shape[2] = size;
                format!("Reshape {y} {}", self.ints(&shape))
            }
        };
        Value { name: self.node(&call), shape }
    }

    /// Returns a model with two outputs, and the shape of its floats.
    fn model(&mut self) -> (Vec<u8>, [usize; 3]) {
        let shape = [(); 3].map(|()| *[1, 1, 2, 3, 4].choose(&mut self.rng).unwrap());
        self.graph = Graph::default().input("x", FLOAT, &list(&shape, " "));
        let mut values = vec![Value { name: "x".into(), shape }];
        for _ in 0..self.rng.random_range(2..7) {
            let next = self.step(values[values.len() - 1].clone());
            values.push(next);
        }
        let graph = std::mem::take(&mut self.graph).input("at", INT64, &INDICES.to_string());
        (graph.output(&values[1].name).output(&values[values.len() - 1].name).model(17), shape)
    }

    /// A third of the requests have a NaN, or an index that is out of range.
    fn request(&mut self, shape: [usize; 3]) -> batches::Request<'static> {
        let mut x = self.floats(&shape);
        let mut at = [(); INDICES].map(|()| self.rng.random_range(-1i64..1));
        match self.rng.random_range(0..6) {
            0 => x[0] = f32::NAN,
            1 => at[0] = self.rng.random_range(-12..12),
            _ => {}
        }
        vec![("x", Array::new(x, shape).unwrap()), ("at", Array::new(at, [INDICES]).unwrap())]
    }
}

#[track_caller]
fn assert_same(found: &[Array], expected: &[Array], seed: u64) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found.shape(), expected.shape(), "seed {seed}");
        let [a, b] = [found, expected].map(|array| array.to_vec::<f32>().unwrap());
        let scale = b.iter().fold(1f32, |max, it| max.max(it.abs()));
        let agree =
            |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * scale || (a.is_nan() && b.is_nan());
        assert!(a.iter().zip(&b).all(agree), "seed {seed}: {a:?} is not {b:?}");
    }
}

fn every_answer_is_that_of_its_request_alone(fixture: &Fixture) {
    let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let rt = fixture.runtime(Runtime::builder().lanes(2).urgent_lanes(1).poison_memory(true));
    for seed in 0..fixture.scale(60, 8) as u64 {
        let mut random =
            Generator { rng: StdRng::seed_from_u64(seed), graph: Graph::default(), names: 0 };
        let (bytes, shape) = random.model();
        let [alone, model, exact] = [
            Model::builder().max_batch(1),
            Model::builder().max_batch(6),
            batches::of(5, Model::builder()),
        ]
        .map(|builder| builder.parse(&rt, bytes.clone()).unwrap());
        let requests = Vec::from_iter((0..REQUESTS).map(|_| random.request(shape)));
        let expected =
            Vec::from_iter(requests.iter().map(|it| alone.run(it.clone()).wait().unwrap()));

        // Arrivals may or may not meet, so one batch is certain.
        let found = batches::all(batches::on_device(&rt, &exact, &requests[..5]));
        found
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_same(found, expected, seed));

        for _ in 0..3 {
            let (rng, mut runs) = (&mut random.rng, Vec::new());
            for request in &requests {
                let (fate, soon) = (rng.random_range(0..12), Duration::from_micros(300));
                let scope = match fate {
                    0 => rt.with_priority(Priority::Urgent),
                    1 => rt.with_deadline(Instant::now() + soon),
                    _ => rt.scope(),
                };
                let input = |(name, array): &(&'static str, Array)| match fate {
                    2..=4 => (*name, batches::upload(&rt, array).unwrap()),
                    _ => (*name, Input::from(array)),
                };
                let run = executor.spawn(model.within(&scope).run(request.iter().map(input)));
                runs.push((fate, scope, run));
                match runs.choose(rng).unwrap() {
                    (5, scope, _) => scope.cancel(),
                    (6, _, run) => run.abort(),
                    _ => {}
                }
            }
            for ((fate, _, run), expected) in runs.into_iter().zip(&expected) {
                use gpulanes::Error::{Cancelled, DeadlineExceeded};
                match (fate, executor.block_on(run)) {
                    (_, Ok(Ok(found))) => assert_same(&found, expected, seed),
                    (1, Ok(Err(Error::Runtime(DeadlineExceeded { .. })))) => {}
                    (5, Ok(Err(Error::Runtime(Cancelled { .. })))) => {}
                    (6, Err(error)) if error.is_cancelled() => {}
                    other => panic!("seed {seed}: {other:?}"),
                }
            }
            wait_until(|| model.stats().pending_graphs == 0);
        }
    }
    wait_until(|| rt.stats().live_bytes == 0);
}
