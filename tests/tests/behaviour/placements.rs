//! For every placement of its operands and every way of writing its output, an op computes what the
//! CPU device computes from row-major `f32` tensors, and writes nothing else.

use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, DeviceKind, Error, Runtime, Tensor};
use gpulanes_tests::values::{DTYPES, Placed, Placement, assert_close, random, read, tolerance};
use gpulanes_tests::{Fixture, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

on_every_device!(convolutions, products, recurrent_networks, elementwise_ops);

/// One side of a comparison. Both sides draw the same random numbers.
struct Side<'a> {
    rt: &'a Runtime,
    rng: StdRng,
    dtype: DType,
    /// The placement of most operands. It is `None` on the reference side.
    usual: Option<Placement>,
    operands: Vec<Placed>,
}

impl Side<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())]
    }

    fn maybe(&mut self) -> bool {
        self.rng.random()
    }

    fn place(&mut self, shape: &[usize], values: &[f32]) -> Tensor {
        let (odd, other) = (self.rng.random_ratio(1, 4), self.pick(&Placement::ALL));
        let placement =
            self.usual.map_or(Placement::ROW_MAJOR, |usual| if odd { other } else { usual });
        self.operands.push(placement.place(self.rt, self.dtype, shape, values));
        self.operands[self.operands.len() - 1].tensor.clone()
    }

    fn operand(&mut self, shape: &[usize], scale: f32) -> Tensor {
        let values = random(&mut self.rng, shape, scale);
        self.place(shape, &values)
    }

    fn full_of_nan(&mut self, shape: &[usize]) -> Tensor {
        self.place(shape, &vec![f32::NAN; shape.iter().product()])
    }
}

/// Ends a builder with a new output, one that is full of NaN, or one to accumulate into.
macro_rules! any_write_mode {
    ($side:expr, $builder:expr, $shape:expr) => {
        match $side.pick(&[0, 1, 2]) {
            0 => $builder,
            1 => $builder.overwrite(&$side.full_of_nan($shape)),
            _ => $builder.accumulate(&$side.operand($shape, 1.0)),
        }
        .submit()
    };
}

fn compare(fixture: &Fixture, cases: usize, op: fn(&mut Side<'_>) -> Result<Vec<Tensor>, Error>) {
    let plain = &Runtime::builder().device(DeviceKind::Cpu).lanes(1).build().unwrap();
    let tested = &fixture.runtime(Runtime::builder().poison_memory(true));
    for seed in 0..cases {
        let (dtype, usual) = (DTYPES[seed % 3], Placement::ALL[seed / 3 % 6]);
        let run = |rt, dtype, usual| {
            let mut side = Side {
                rt,
                rng: StdRng::seed_from_u64(seed as u64),
                dtype,
                usual,
                operands: Vec::new(),
            };
            let outputs = op(&mut side)?;
            let operands =
                side.operands.iter().map(|placed| (placed.tensor.clone(), placed.read()));
            Ok::<Vec<_>, Error>(
                outputs
                    .into_iter()
                    .map(|output| (output.clone(), read(&output)))
                    .chain(operands)
                    .collect(),
            )
        };
        let found = match run(tested, dtype, Some(usual)) {
            Err(Error::Shape { op, problem, .. })
                if op == "gemm" && problem.contains("strides") =>
            {
                continue;
            }
            found => found.unwrap_or_else(|error| panic!("seed {seed}: {error}")),
        };
        let tensors: Vec<_> = found.iter().map(|(tensor, _)| tensor).collect();
        for ((_, found), (_, expected)) in found.iter().zip(run(plain, DType::F32, None).unwrap()) {
            assert_close(
                found,
                &expected,
                tolerance(dtype),
                format_args!("seed {seed}: {tensors:?}"),
            );
        }
    }
}

fn convolutions(fixture: &Fixture) {
    compare(fixture, fixture.scale(150, 900), |side| {
        let (rank, groups) = (side.pick(&[1, 2, 2, 2, 3]), side.pick(&[1, 1, 1, 2, 8]));
        let [inputs, outputs] = [(); 2].map(|()| side.pick(&[1, 3, 8, 8, 16, 32]));
        let mut x = vec![side.pick(&[1, 2]), inputs * groups];
        let (mut w, mut y) = (vec![outputs * groups, inputs], vec![x[0], outputs * groups]);
        let [mut padding, mut stride, mut dilation] = [(); 3].map(|()| Vec::new());
        for _ in 0..rank {
            let (taps, pad) = (side.pick(&[1, 2, 3]), side.pick(&[0, 0, 1, 2]));
            let (step, gap) = (side.pick(&[1, 1, 2]), side.pick(&[1, 1, 1, 2]));
            let spare = side.pick(&[0, 1, 4]);
            x.push((taps - 1) * gap + 1 + spare);
            w.push(taps);
            y.push((spare + 2 * pad) / step + 1);
            padding.push(pad);
            stride.push(step);
            dilation.push(gap);
        }
        let (x, w) = (side.operand(&x, 1.0), side.operand(&w, 0.25));
        let mut conv =
            side.rt.conv(&x, &w).groups(groups).padding(padding).stride(stride).dilation(dilation);
        conv = if side.maybe() { conv.bias(&side.operand(&y[1..2], 1.0)) } else { conv };
        conv = if side.maybe() { conv.relu() } else { conv };
        if side.maybe() {
            let residual = side.operand(&y, 1.0);
            conv = conv.residual(&residual);
            if side.maybe() {
                return Ok(vec![conv.overwrite(&residual).submit()?]);
            }
        }
        Ok(vec![any_write_mode!(side, conv, &y)?])
    });
}

fn products(fixture: &Fixture) {
    compare(fixture, 360, |side| {
        let [m, n, k] = [(); 3].map(|()| side.pick(&[0, 1, 1, 5, 8, 8, 40, 40]));
        let [a_batch, b_batch] = [(); 2].map(|()| side.pick(&[&[][..], &[], &[1], &[3]]));
        let a = side.operand(&[a_batch, &[m, k]].concat(), 1.0);
        let gemm = match side.maybe() {
            true => {
                side.rt.gemm(&a, &side.operand(&[b_batch, &[n, k]].concat(), 0.5)).transpose_b()
            }
            false => side.rt.gemm(&a, &side.operand(&[b_batch, &[k, n]].concat(), 0.5)),
        };
        let (gemm, shape) =
            (gemm.alpha(side.pick(&[1.0, -0.5])), [a_batch.max(b_batch), &[m, n]].concat());
        Ok(vec![match side.maybe() {
            true => gemm.beta(0.5).accumulate(&side.operand(&shape, 1.0)).submit()?,
            false => any_write_mode!(side, gemm, &shape)?,
        }])
    });
}

fn recurrent_networks(fixture: &Fixture) {
    compare(fixture, fixture.scale(100, 400), |side| {
        let cell = side.pick(&[Cell::Lstm, Cell::Gru, Cell::Tanh, Cell::Relu]);
        let (input, hidden) = (side.pick(&[1, 7, 32]), side.pick(&[1, 5, 32, 64]));
        let (layers, directions) = (side.pick(&[1, 1, 2]), side.pick(&[1, 2]));
        let (steps, batch) = (side.pick(&[0, 1, 6, 6, 9]), side.pick(&[0, 1, 1, 4, 4, 40]));
        let spec = RnnSpec::new(cell, input, hidden).layers(layers).bidirectional(directions == 2);
        let weights = RnnWeights::new(spec, &side.operand(&[spec.weight_count()?], 0.125))?;
        let mut rnn = side.rt.rnn(&side.operand(&[steps, batch, input], 1.0), &weights);
        let state = [layers * directions, batch, hidden];
        rnn = if side.maybe() { rnn.initial_hidden(&side.operand(&state, 1.0)) } else { rnn };
        rnn = if side.maybe() { rnn.final_hidden() } else { rnn };
        if cell == Cell::Lstm {
            rnn = if side.maybe() { rnn.initial_cell(&side.operand(&state, 1.0)) } else { rnn };
            rnn = if side.maybe() { rnn.final_cell() } else { rnn };
        }
        if side.rng.random_ratio(1, 3) {
            rnn = rnn.lengths(Vec::from_iter((0..batch).map(|_| side.rng.random_range(0..=steps))));
        }
        let result = any_write_mode!(side, rnn, &[steps, batch, directions * hidden])?;
        Ok([Some(result.output), result.hidden, result.cell].into_iter().flatten().collect())
    });
}

fn elementwise_ops(fixture: &Fixture) {
    compare(fixture, 360, |side| {
        let rank = side.pick(&[1, 2, 4, 5]);
        let shape: Vec<_> = (0..rank).map(|_| side.pick(&[1, 2, 3, 8])).collect();
        let trailing = &shape[side.rng.random_range(0..rank)..];
        let stretched: Vec<_> = trailing.iter().map(|&dim| side.pick(&[1, dim, dim])).collect();
        let (a, b) = (side.operand(&shape, 1.0), side.operand(&stretched, 1.0));
        let (rt, dtype) = (side.rt, side.dtype);
        Ok(vec![
            any_write_mode!(side, rt.full(dtype, &shape, 1.5), &shape)?,
            any_write_mode!(side, rt.copy(&a), &shape)?,
            any_write_mode!(side, rt.add(&b, &a).relu(), &shape)?,
            rt.add(&a, &b).overwrite(&a).submit()?,
        ])
    });
}
