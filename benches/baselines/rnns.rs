//! Times eager LSTM calls with the persistent algorithms and the graph cache against plain calls of
//! the standard algorithm.
#![allow(unsafe_code, reason = "the baseline launches a plan itself")]

use std::cell::Cell as Counter;
use std::fmt;

use anyhow::{Context, Result};
use gpulanes::ops::{self, Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Scope};
use gpulanes_device::ops::Numerics;
use gpulanes_device::ops::rnn::{Network, Presence, Purpose, Rnn};

use crate::bare::Bare;
use crate::{ROUNDS, compare, on_gpu, random_halves, time_per_task};

const CALLS: usize = 128;

/// An LSTM's hidden size, batch and steps.
#[derive(Clone, Copy)]
pub struct Lstm([usize; 3]);

impl Lstm {
    pub const SMALL: [Self; 3] = [Self([128, 1, 50]), Self([256, 4, 50]), Self([512, 4, 25])];
    /// These shapes lie on both sides of the thresholds at which each algorithm is chosen.
    const NEAR_THRESHOLDS: [Self; 5] = [
        Self([256, 4, 2]),
        Self([256, 4, 4]),
        Self([256, 16, 50]),
        Self([256, 32, 50]),
        Self([128, 128, 50]),
    ];

    /// Uploads random data, and returns a function that builds a call on it.
    pub fn upload(self, scope: &Scope) -> Result<impl Fn(&Scope) -> ops::Rnn + use<>> {
        let [hidden, batch, steps] = self.0;
        let spec = RnnSpec::new(Cell::Lstm, hidden, hidden);
        let count = spec.weight_count()?;
        let weights = RnnWeights::new(spec, &scope.upload(random_halves(count, 0.03), [count])?)?;
        let x = scope.upload(random_halves(steps * batch * hidden, 1.0), [steps, batch, hidden])?;
        Ok(move |scope: &Scope| scope.rnn(&x, &weights))
    }

    pub fn describe(self, lengths: Option<&[usize]>) -> Rnn {
        let ([hidden, batch, steps], [plain, absent]) =
            (self.0, [Presence::Plain, Presence::Absent]);
        Rnn {
            network: Network {
                cell: Cell::Lstm,
                input: hidden,
                hidden,
                layers: 1,
                bidirectional: false,
                projection: None,
                clip: None,
            },
            dtype: DType::F16,
            steps,
            batch,
            lengths: lengths.map(Into::into),
            operands: [plain, plain, absent, absent, plain, absent, absent],
            packed: false,
            accumulate: [false; 3],
            purpose: Purpose::Inference,
            persistent: true,
            numerics: Numerics::default(),
        }
    }
}

impl fmt::Display for Lstm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}", self.0))
    }
}

pub fn run() -> Result<()> {
    println!("{:<20}lanes  default µs  no graphs  standard, no graphs", "f16 LSTM");
    for lanes in [1, 8] {
        let plain = || on_gpu(lanes).rnn_graph_limit(0);
        let runtimes =
            [on_gpu(lanes).build()?, plain().build()?, plain().persistent_rnns(false).build()?];
        for lstm in Lstm::SMALL.into_iter().chain(Lstm::NEAR_THRESHOLDS) {
            let [default, eager, standard] = runtimes.each_ref().map(|runtime| -> Result<f64> {
                let call = lstm.upload(runtime)?;
                Ok(compare(
                    ROUNDS,
                    [&mut || {
                        time_per_task(runtime, CALLS / 2, |_| {
                            Ok(call(runtime).submit().map(drop)?)
                        })
                    }],
                )?[0])
            });
            println!("{lstm:<20}{lanes:>5}{:>12.1}{:>11.1}{:>21.1}", default?, eager?, standard?);
        }
        runtimes.iter().try_for_each(|runtime| runtime.shutdown(None))?;
    }
    Ok(())
}

/// Times sequences of unequal lengths, which only the standard algorithm takes.
pub fn ragged() -> Result<()> {
    let (runtime, plain, mut bare) =
        (on_gpu(1).build()?, on_gpu(1).rnn_graph_limit(0).build()?, Bare::new(1)?);
    println!(
        "{:<20}repeating µs  bare µs  times as fast  never repeating µs  without the cache",
        "f16 LSTM, 1 lane"
    );
    for lstm in &Lstm::SMALL[1..] {
        let steps = lstm.0[2];
        let lengths = [steps * 3 / 5, steps, steps / 5, steps * 4 / 5];
        let (call, plain_call, rnn) =
            (lstm.upload(&runtime)?, lstm.upload(&plain)?, lstm.describe(Some(&lengths)));
        let standard = bare.plans(&rnn)?.into_iter().find(|(name, _)| name == "standard");
        let (_, planned) = standard.context("cuDNN refuses it")?;
        let mut operands = bare.operands(&rnn, planned.scratch, 1)?;
        let drawn = Counter::new(0);
        let new_lengths = || {
            let number = drawn.replace(drawn.get() + 1);
            [1 + number % steps, steps, 1 + number / steps % steps, 1 + number / steps / steps]
        };
        let [ours, bare, never, uncached] = compare(
            ROUNDS,
            [
                &mut || {
                    time_per_task(&runtime, CALLS, |_| {
                        Ok(call(&runtime).lengths(lengths).submit().map(drop)?)
                    })
                },
                &mut || {
                    bare.time(&mut operands, CALLS, |lane, operands, _| {
                        // SAFETY: the operands are the problem's, and `time` waits for the work.
                        Ok(unsafe { planned.op.issue_on_gpu(lane, operands, 0) }.map(drop)?)
                    })
                },
                &mut || {
                    time_per_task(&runtime, CALLS, |_| {
                        Ok(call(&runtime).lengths(new_lengths()).submit().map(drop)?)
                    })
                },
                &mut || {
                    time_per_task(&plain, CALLS, |_| {
                        Ok(plain_call(&plain).lengths(new_lengths()).submit().map(drop)?)
                    })
                },
            ],
        )?;
        println!(
            "{lstm:<20}{ours:>12.1}{bare:>9.1}{:>15.2}{never:>20.1}{uncached:>19.1}",
            bare / ours
        );
    }
    plain.shutdown(None)?;
    Ok(runtime.shutdown(None)?)
}
