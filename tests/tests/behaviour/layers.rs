//! Checks the map-reduce ops against one table of cases, which `fixtures/layers.py` wrote.

use gpulanes::ops::{Compute, Expr, Lrn, Output, Pooling, Term};
use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::values::{FLOATS, Placement, read, tolerance};
use gpulanes_tests::{Fixture, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;

on_every_device!(layers_agree_with_pytorch, gradients_agree_with_finite_differences);

#[derive(Deserialize)]
struct Case {
    op: String,
    settings: Vec<f64>,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
}

#[derive(Deserialize)]
struct Array {
    shape: Vec<usize>,
    is_index: bool,
    values: Vec<f32>,
}

impl Array {
    fn place(
        &self,
        scope: &Scope,
        dtype: DType,
        placement: Placement,
        values: &[f32],
    ) -> gpulanes_tests::values::Placed {
        let placement = if self.shape.is_empty() { Placement::ROW_MAJOR } else { placement };
        placement.place(scope, if self.is_index { DType::I64 } else { dtype }, &self.shape, values)
    }
}

fn cases() -> Vec<Case> {
    include_str!("../../fixtures/layers.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Where a case's first output goes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    New,
    Overwrite,
    Accumulate,
    InPlace,
    Replayed,
}

/// Submits a builder so that its result is written as `output` says.
macro_rules! sent {
    ($builder:expr, $output:expr) => {
        match $output {
            Output::Overwrite(tensor) => $builder.overwrite(&tensor),
            Output::Accumulate(tensor) => $builder.accumulate(&tensor),
            _ => $builder,
        }
        .submit()?
    };
}

fn every_function(a: &Tensor, b: &Tensor) -> Expr {
    let (a, b) = (|| Expr::from(a), || Expr::from(b));
    let damped = a().atan().exp_m1() / (a().abs().ln_1p() + b().pow(2.0).sqrt());
    let smooth = a().erf() + a().sin() * b().cos() - damped;
    let steps =
        a().floor() + a().round_ties_even() + a() % b() + a().equals(a().max(-1.0).min(1.0));
    a().less(b()).select(smooth, steps) + (-b()).exp().tanh().ln()
}

impl Case {
    fn compute(&self, op: &str, s: &Scope, t: &[Tensor]) -> Result<Compute, Error> {
        let (x, numbers) = (&t[0], &self.settings);
        let whole = Vec::from_iter(numbers.iter().map(|&number| number as usize));
        let lrn = || Lrn::new(whole[0]).alpha(numbers[1]).beta(numbers[2]).k(numbers[3]);
        let pooling = || {
            let lists = Vec::from_iter(whole[2..].chunks(x.shape().len() - 2));
            let kind = [Pooling::max, Pooling::average, Pooling::average_inside][whole[0]];
            let pooling = kind(lists[0]).stride(lists[1]);
            let pooling = match lists[2..] {
                [before, after, step] => pooling.uneven_padding(before, after).dilation(step),
                _ => pooling.padding(lists[2]),
            };
            if whole[1] == 1 { pooling.round_up() } else { pooling }
        };
        Ok(match op {
            "neg" => s.neg(x),
            "exp" => s.exp(x),
            "log" => s.log(x),
            "sqrt" => s.sqrt(x),
            "relu" => s.relu(x),
            "sigmoid" => s.sigmoid(x),
            "tanh" => s.tanh(x),
            "relu_backward" => s.relu_backward(x, &t[1]),
            "sigmoid_backward" => s.sigmoid_backward(x, &t[1]),
            "tanh_backward" => s.tanh_backward(x, &t[1]),
            "sub" => s.sub(x, self.second(t)),
            "mul" => s.mul(x, self.second(t)),
            "div" => s.div(x, self.second(t)),
            "pow" => s.pow(x, self.second(t)),
            "minimum" => s.minimum(x, self.second(t)),
            "maximum" => s.maximum(x, self.second(t)),
            "clip" => s.clip(x, numbers[0], numbers[1]),
            "sum" => s.sum(x, &whole),
            "mean" => s.mean(x, &whole),
            "product" => s.product(x, &whole),
            "evaluate" => s.evaluate(every_function(x, &t[1]), x.dtype(), x.shape()),
            "max" => s.max(x, &whole),
            "argmax" => s.argmax(x, &whole),
            "conv_backward_bias" => s.conv_backward_bias(x),
            "softmax" => s.softmax(x, whole[0]),
            "log_softmax" => s.log_softmax(x, whole[0]),
            "softmax_backward" => s.softmax_backward(x, &t[1], whole[0]),
            "log_softmax_backward" => s.log_softmax_backward(x, &t[1], whole[0]),
            "cross_entropy" => s.cross_entropy(x, &t[1]),
            "cross_entropy_backward" => s.cross_entropy_backward(x, &t[1], numbers[0]),
            "cross_entropy_ignoring" => s.cross_entropy_ignoring(x, &t[1], numbers[0] as i64),
            "cross_entropy_ignoring_backward" => {
                s.cross_entropy_ignoring_backward(x, &t[1], numbers[0] as i64, numbers[1])
            }
            "pool" => s.pool(x, &pooling()),
            "pool_backward" => s.pool_backward(x, &t[1], &pooling()),
            "lrn" => s.lrn(x, lrn()),
            "lrn_backward" => s.lrn_backward(x, &t[1], lrn()),
            "batch_norm_inference" => {
                s.batch_norm_inference(x, &t[1], &t[2], &t[3], &t[4], numbers[0])
            }
            "concat" => s.concat(t, whole[0]),
            "pad" => s.pad(x, whole[1..].as_chunks().0, numbers[0]),
            "gather" => s.gather(x, whole[0], &t[1]),
            "slice" => s.cast(
                &x.slice(whole[0], whole[1]..whole[2], whole[3])?.transpose(0, 2)?,
                x.dtype(),
            ),
            "cast" => s.cast(x, DType::I64),
            other => panic!("there is no op {other}"),
        })
    }

    fn second(&self, tensors: &[Tensor]) -> Term {
        tensors.get(1).map_or_else(|| self.settings[0].into(), Term::from)
    }

    fn run(&self, s: &Scope, t: &[Tensor], output: Output) -> Result<Vec<Tensor>, Error> {
        let (x, numbers) = (&t[0], &self.settings);
        let zeros = |dtype, shape: &[usize]| s.full(dtype, shape, 0.0).submit();
        Ok(match &*self.op {
            "add" => vec![sent!(s.add(x, self.second(t)), output)],
            "batch_norm" => {
                let norm = s
                    .batch_norm(x, &t[1], &t[2])
                    .epsilon(numbers[0])
                    .running(&t[3], &t[4], numbers[1]);
                let run = sent!(norm, output);
                vec![
                    run.output,
                    run.mean.unwrap(),
                    run.inverse_deviation.unwrap(),
                    t[3].clone(),
                    t[4].clone(),
                ]
            }
            "batch_norm_backward" => {
                let of = s
                    .batch_norm_backward(x, &t[1], &t[2], &t[3], &t[4])
                    .gradients(output, Output::New, Output::New)
                    .submit()?;
                [of.input, of.scale, of.bias].map(Option::unwrap).into()
            }
            "clip_by_global_norm" => {
                [&[s.clip_by_global_norm(t, numbers[0]).submit()?], t].concat()
            }
            "sgd" | "adam" | "adamw" => {
                let (rate, steps) =
                    (s.full(DType::F32, [1], numbers[0]).submit()?, zeros(DType::I64, &[])?);
                let (first, second) = (zeros(x.dtype(), x.shape())?, zeros(DType::F32, x.shape())?);
                let decays = if self.op == "adamw" { [0.0, numbers[1]] } else { [numbers[1], 0.0] };
                for gradient in &t[1..] {
                    match &*self.op {
                        "sgd" => s
                            .sgd(x, gradient, &rate)
                            .weight_decay(numbers[1])
                            .momentum(&first, numbers[2])
                            .submit()?,
                        _ => s
                            .adam(x, gradient, numbers[0], &first, &second, &steps)
                            .weight_decay(decays[0])
                            .decoupled_weight_decay(decays[1])
                            .betas(numbers[2], numbers[3])
                            .epsilon(numbers[4])
                            .submit()?,
                    };
                }
                vec![x.clone()]
            }
            op => vec![sent!(self.compute(op, s, t)?, output)],
        })
    }

    /// Returns the differences from the expected values, or `None` if the case does not support
    /// this mode.
    fn check(
        &self,
        rt: &Runtime,
        dtype: DType,
        placement: Placement,
        mode: Mode,
    ) -> Option<Vec<String>> {
        let (first, has_target) = (
            &self.outputs[0],
            !matches!(&*self.op, "sgd" | "adam" | "adamw" | "clip_by_global_norm"),
        );
        let inputs = Vec::from_iter(
            self.inputs.iter().map(|input| input.place(rt, dtype, placement, &input.values)),
        );
        let tensors = Vec::from_iter(inputs.iter().map(|input| input.tensor.clone()));
        let earlier = if mode == Mode::Accumulate { 0.5 } else { f32::NAN };
        let given = first.place(rt, dtype, placement, &vec![earlier; first.values.len()]);
        let outputs = match mode {
            Mode::New => self.run(rt, &tensors, Output::New),
            Mode::Overwrite if has_target => {
                self.run(rt, &tensors, Output::Overwrite(given.tensor.clone()))
            }
            Mode::Accumulate if has_target && !first.is_index => {
                self.run(rt, &tensors, Output::Accumulate(given.tensor.clone()))
            }
            Mode::InPlace
                if has_target && !first.is_index && first.shape == self.inputs[0].shape =>
            {
                match self.run(rt, &tensors, Output::Overwrite(tensors[0].clone())) {
                    Err(Error::Overlap { .. }) if self.op.starts_with("pool") => return None,
                    outcome => outcome,
                }
            }
            Mode::Replayed => {
                let recording = rt.record();
                let declare = |tensor: &Tensor| {
                    recording.input(tensor.dtype(), tensor.shape(), Layout::ChannelsLast).unwrap()
                };
                let outputs = self
                    .run(&recording, &Vec::from_iter(tensors.iter().map(declare)), Output::New)
                    .unwrap();
                rt.replay(&recording.finish(&outputs).submit().unwrap(), &tensors).submit()
            }
            _ => return None,
        };
        let outputs =
            outputs.unwrap_or_else(|error| panic!("{error}: {dtype}, {placement:?}, {mode:?}"));
        inputs.iter().chain([&given]).for_each(|placed| drop(placed.read()));

        assert_eq!(outputs.len(), self.outputs.len());
        let compare = |(index, (found, expected)): (usize, (&Tensor, &Array))| {
            let offset = if index == 0 && mode == Mode::Accumulate { earlier } else { 0.0 };
            let allowed = tolerance(dtype)
                * expected.values.iter().fold(1f32, |max, value| max.max(value.abs()));
            let is_close =
                |(found, expected): &(f32, &f32)| (found - offset - *expected).abs() <= allowed;
            assert_eq!(found.shape(), expected.shape, "{}", self.op);
            let wrong =
                read(found).into_iter().zip(&expected.values).find(|pair| !is_close(pair))?;
            Some(format!(
                "{} {:?} output {index}, {dtype}, {placement:?}, {mode:?}: {wrong:?}",
                self.op, self.settings
            ))
        };
        Some(outputs.iter().zip(&self.outputs).enumerate().filter_map(compare).collect())
    }
}

fn layers_agree_with_pytorch(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(2).poison_memory(true));
    let (mut placements, mut wrong, mut checked) =
        (Placement::ALL.into_iter().cycle(), Vec::new(), 0);
    for case in cases() {
        for dtype in FLOATS {
            for mode in
                [Mode::New, Mode::Overwrite, Mode::Accumulate, Mode::InPlace, Mode::Replayed]
            {
                if let Some(found) = case.check(rt, dtype, placements.next().unwrap(), mode) {
                    wrong.extend(found);
                    checked += 1;
                }
            }
        }
    }
    assert!(
        checked > 1500 && wrong.is_empty(),
        "{} of {checked} are wrong:\n{}",
        wrong.len(),
        wrong[..wrong.len().min(25)].join("\n")
    );
}

fn gradients_agree_with_finite_differences(fixture: &Fixture) {
    const STEP: f64 = 1e-6;
    let (rt, rng, cases) = (&fixture.with_lanes(2), &mut StdRng::seed_from_u64(0), cases());
    let mut random = |shape: &[usize]| {
        let values =
            Vec::from_iter((0..shape.iter().product()).map(|_| rng.random_range(-1f64..1.0)));
        rt.upload(values, shape).unwrap()
    };
    let values = |tensor: &Tensor| tensor.read::<f64>().wait().unwrap();
    let dot =
        |a: &Tensor, b: &Tensor| values(a).iter().zip(values(b)).map(|(a, b)| a * b).sum::<f64>();
    let pairs = Vec::from_iter(
        cases.iter().zip(&cases[1..]).filter(|(a, b)| b.op == format!("{}_backward", a.op)),
    );
    assert!(pairs.len() > 25);
    for (forward, backward) in pairs {
        let input = |array: &Array| {
            if array.is_index {
                array.place(rt, DType::I64, Placement::ROW_MAJOR, &array.values).tensor
            } else {
                random(&array.shape)
            }
        };
        let inputs = Vec::from_iter(forward.inputs.iter().map(input));
        let (y, dy) =
            (forward.run(rt, &inputs, Output::New).unwrap(), random(&forward.outputs[0].shape));
        let [x, second] = [&inputs[0], inputs.get(1).unwrap_or(&dy)].map(Tensor::clone);
        let gradients = match &*forward.op {
            "cross_entropy" => {
                rt.cross_entropy_backward(&x, &second, &dy).submit().map(|dx| vec![dx])
            }
            "cross_entropy_ignoring" => {
                let ignored = forward.settings[0] as i64;
                rt.cross_entropy_ignoring_backward(&x, &second, ignored, &dy)
                    .submit()
                    .map(|dx| vec![dx])
            }
            "batch_norm" => {
                backward.run(rt, &[x, dy.clone(), second, y[1].clone(), y[2].clone()], Output::New)
            }
            "pool" | "lrn" => backward.run(rt, &[x, second], Output::New),
            _ => backward.run(rt, &[y[0].clone(), second], Output::New),
        };
        for (index, gradient) in gradients.unwrap().iter().enumerate() {
            let direction = random(gradient.shape());
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut moved = inputs.clone();
                moved[index] = rt
                    .add(&inputs[index], &rt.mul(&direction, step).submit().unwrap())
                    .submit()
                    .unwrap();
                dot(&forward.run(rt, &moved, Output::New).unwrap()[0], &dy)
            });
            let (estimate, found) = ((above - below) / (2.0 * STEP), dot(gradient, &direction));
            assert!(
                (estimate - found).abs() < 1e-6,
                "{} {:?}, input {index}: {found}, not {estimate}",
                forward.op,
                forward.settings
            );
        }
    }
}
