//! Interprets a formula on the host, in `f64`, a cache-sized piece at a time.

use std::ops::Range;

use super::Source;
use super::expression::{Binary, Expr, Fold, Node, Unary};
use super::sweep::Sweep;
use crate::cpu::Host;
use crate::view::{DType, Geometry, Operand, View};
use crate::walk::Walk;

const PIECE: usize = 1024;
/// The increment of the SplitMix64 generator. `template.cu` has it too.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The inputs along all axes, the inputs along the kept ones, and the outputs; and how many of those
/// are inputs. What is not in memory is empty.
pub(super) fn views(sweep: &Sweep, operands: &[Operand]) -> (Vec<View>, usize) {
    let nothing = View { address: 0, dtype: DType::F64, geometry: Geometry::contiguous(&[0]) };
    let along = |with_reduced| {
        sweep.places().enumerate().map(move |(index, place)| {
            place.map_or(nothing, |place| View {
                geometry: sweep.geometry(index, with_reduced),
                ..place.locate(operands)
            })
        })
    };
    let inputs = sweep.inputs.len();
    (along(true).take(inputs).chain(along(false)).collect(), 2 * inputs)
}

/// `host` has the operands that [`views`] gave.
pub(super) fn run(sweep: &Sweep, mut host: Host<'_>) {
    for piece in pieces(0..sweep.count(false)) {
        let totals = fold(sweep, &host, piece.clone());
        let wanted = || {
            sweep
                .formula
                .outputs
                .iter()
                .zip(&sweep.outputs)
                .enumerate()
                .filter_map(|(index, (&output, sink))| Some((index, output, (*sink)?)))
        };
        // Every input is read before any output is written, since one may be the other.
        let values = Values::load(
            sweep,
            &host,
            wanted().map(|(_, output, _)| output),
            false,
            piece.clone(),
            totals,
        );
        for (index, output, sink) in wanted() {
            let (operand, mut results) = (2 * sweep.inputs.len() + index, values.evaluate(output));
            if sink.accumulate {
                super::elementwise::add(
                    &mut results,
                    &host.load(operand, piece.start, piece.len()),
                );
            }
            host.write(operand, piece.start, &results);
        }
    }
}

fn pieces(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(PIECE).map(move |start| start..all.end.min(start + PIECE))
}

/// Each term's total for each of the outputs `kept`.
fn fold(sweep: &Sweep, host: &Host<'_>, kept: Range<usize>) -> Vec<Vec<f64>> {
    let (formula, each) = (sweep.formula, sweep.count(true));
    let neutral = match formula.fold {
        Fold::Sum => [0.0; 2],
        Fold::Greatest | Fold::Best => [f64::NEG_INFINITY, f64::INFINITY],
    };
    let mut totals: Vec<_> =
        neutral[..formula.terms.len()].iter().map(|&value| vec![value; kept.len()]).collect();
    for piece in pieces(kept.start * each..kept.end * each).filter(|_| !formula.terms.is_empty()) {
        let values = Values::load(
            sweep,
            host,
            formula.terms.iter().copied(),
            true,
            piece.clone(),
            Vec::new(),
        );
        let terms: Vec<_> = formula.terms.iter().map(|&term| values.evaluate(term)).collect();
        for output in piece.start / each..piece.end.div_ceil(each) {
            let run = (output * each).max(piece.start) - piece.start
                ..((output + 1) * each).min(piece.end) - piece.start;
            let at = output - kept.start;
            match formula.fold {
                Fold::Sum => totals
                    .iter_mut()
                    .zip(&terms)
                    .for_each(|(total, term)| total[at] += term[run.clone()].iter().sum::<f64>()),
                Fold::Greatest => {
                    totals[0][at] = terms[0][run].iter().copied().fold(totals[0][at], greatest)
                }
                Fold::Best => {
                    let rank = |(value, position): (f64, f64)| {
                        (value.is_nan(), if value.is_nan() { 0.0 } else { value }, -position)
                    };
                    let pairs = run.map(|index| (terms[0][index], terms[1][index]));
                    let better = |best, next| if rank(next) > rank(best) { next } else { best };
                    (totals[0][at], totals[1][at]) =
                        pairs.fold((totals[0][at], totals[1][at]), better);
                }
            }
        }
    }
    totals
}

fn greatest(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// What a piece's expressions refer to.
struct Values {
    len: usize,
    inputs: Vec<Vec<f64>>,
    totals: Vec<Vec<f64>>,
    /// For a formula that draws: random bits for each element.
    draws: Vec<u64>,
}

impl Values {
    fn load(
        sweep: &Sweep,
        host: &Host<'_>,
        users: impl Iterator<Item = Expr>,
        with_reduced: bool,
        piece: Range<usize>,
        totals: Vec<Vec<f64>>,
    ) -> Self {
        let users: Vec<_> = users.collect();
        let operand = |input| if with_reduced { input } else { sweep.inputs.len() + input };
        let load = |input: usize| match sweep.inputs[input] {
            Source::Memory(_) => host.load(operand(input), piece.start, piece.len()).into_owned(),
            // Rounded as on a GPU, so that a comparison with it comes out the same.
            Source::Constant(value) => {
                vec![if sweep.is_wide() { value } else { (value as f32).into() }; piece.len()]
            }
            Source::Position(_) => {
                let walk = Walk::logical([&sweep.geometry(input, with_reduced)]);
                let runs = walk.runs(piece.start, piece.len());
                runs.flat_map(|([at], run)| {
                    (0..run.extent).map(move |step| (at + step * run.strides[0]) as f64)
                })
                .collect()
            }
        };
        let mut draws = Vec::new();
        if sweep.formula.draws() {
            let [seed, counter] = [0, 1].map(|input| {
                let mut bytes = [0; 8];
                host.gather(input, 0, &mut bytes);
                u64::from_ne_bytes(bytes)
            });
            let key = mix(mix(seed).wrapping_add(counter.wrapping_mul(GOLDEN)));
            draws.extend(
                load(2).into_iter().map(|position| {
                    mix(key.wrapping_add((position as u64 + 1).wrapping_mul(GOLDEN)))
                }),
            );
        }
        let if_used = |input| {
            if users.iter().any(|user| user.reads(input)) { load(input) } else { Vec::new() }
        };
        Self {
            len: piece.len(),
            inputs: (0..sweep.inputs.len()).map(if_used).collect(),
            totals,
            draws,
        }
    }

    fn evaluate(&self, expr: Expr) -> Vec<f64> {
        match *expr.0 {
            Node::Input(index) => self.inputs[index].clone(),
            Node::Total(index) => self.totals[index].clone(),
            Node::Constant(value) => vec![value; self.len],
            Node::Uniform(which) => self
                .draws
                .iter()
                .map(|bits| ((bits >> (40 - 24 * which)) & 0xff_ffff) as f64 / f64::from(1 << 24))
                .collect(),
            Node::Unary(function, a) => unary(function, self.evaluate(a)),
            Node::Binary(function, a, b) => binary(function, self.evaluate(a), &self.evaluate(b)),
            Node::Select(parts) => {
                let [test, yes, no] = parts.map(|part| self.evaluate(part));
                test.into_iter()
                    .zip(yes)
                    .zip(no)
                    .map(|((test, yes), no)| if test != 0.0 { yes } else { no })
                    .collect()
            }
        }
    }
}

fn unary(function: Unary, values: Vec<f64>) -> Vec<f64> {
    let function = match function {
        Unary::Negate => |a: f64| -a,
        Unary::Exp => f64::exp,
        Unary::ExpMinusOne => f64::exp_m1,
        Unary::Log => f64::ln,
        Unary::Sqrt => f64::sqrt,
        Unary::Tanh => f64::tanh,
        Unary::Cos => f64::cos,
    };
    values.into_iter().map(function).collect()
}

fn binary(function: Binary, mut a: Vec<f64>, b: &[f64]) -> Vec<f64> {
    /// A loop for each function, so that the simple ones are vectorised.
    fn each(a: &mut [f64], b: &[f64], function: impl Fn(f64, f64) -> f64) {
        a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
    }
    match function {
        Binary::Add => each(&mut a, b, |a, b| a + b),
        Binary::Subtract => each(&mut a, b, |a, b| a - b),
        Binary::Multiply => each(&mut a, b, |a, b| a * b),
        Binary::Divide => each(&mut a, b, |a, b| a / b),
        Binary::Power => each(&mut a, b, f64::powf),
        Binary::Least => each(&mut a, b, |a, b| -greatest(-a, -b)),
        Binary::Greatest => each(&mut a, b, greatest),
        Binary::Less => each(&mut a, b, |a, b| (a < b).into()),
        Binary::Equal => each(&mut a, b, |a, b| (a == b).into()),
    }
    a
}
