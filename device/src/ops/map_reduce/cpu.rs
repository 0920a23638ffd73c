//! Interprets a formula on the host, in `f64`, a cache-sized piece at a time.

use std::ops::Range;

use super::Source;
use super::loop_nest::LoopNest;
use crate::cpu::Host;
use crate::expr::{Tuple, maximum, rounded};
use crate::ops::elementwise::add;
use crate::ops::formula::{Fold, Variable};
use crate::tensor::{DType, Geometry, Operand, View, Walk};

const PIECE: usize = 1024;
/// The increment of the SplitMix64 generator. `template.cu` has it too.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Returns the views that [`run`] needs, and how many of them are inputs. They are the inputs along
/// all axes, the inputs along the kept axes, and then the outputs. An operand that is not in memory
/// gets an empty view.
pub(super) fn views(nest: &LoopNest, operands: &[Operand]) -> (Vec<View>, usize) {
    let nothing = View { address: 0, dtype: DType::F64, geometry: Geometry::contiguous(&[0]) };
    let along = |with_reduced| {
        nest.places().enumerate().map(move |(index, place)| {
            place.map_or(nothing, |place| View {
                geometry: nest.geometry(index, with_reduced),
                ..place.locate(operands)
            })
        })
    };
    let inputs = nest.inputs.len();
    (along(true).take(inputs).chain(along(false)).collect(), 2 * inputs)
}

/// Runs the pass. `host` must have the operands that [`views`] returned.
pub(super) fn run(nest: &LoopNest, mut host: Host<'_>) {
    for piece in pieces(0..nest.count(false)) {
        let totals = fold(nest, &host, piece.clone());
        // Every input is read before any output is written, since one may be the other.
        let outputs = evaluate(nest, &host, &nest.formula.outputs, Some(&totals), piece.clone());
        for (index, (mut results, sink)) in outputs.into_iter().zip(&nest.outputs).enumerate() {
            let (operand, Some(sink)) = (2 * nest.inputs.len() + index, sink) else { continue };
            if sink.accumulate {
                add(&mut results, &host.load(operand, piece.start, piece.len()));
            }
            host.write(operand, piece.start, &results);
        }
    }
}

fn pieces(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(PIECE).map(move |start| start..all.end.min(start + PIECE))
}

/// Returns each term's total for each output in the range `kept`.
fn fold(nest: &LoopNest, host: &Host<'_>, kept: Range<usize>) -> Vec<Vec<f64>> {
    let (formula, each) = (&nest.formula, nest.count(true));
    let neutral = match formula.fold {
        Fold::Sum => [0.0; 2],
        Fold::Product => [1.0; 2],
        Fold::Max | Fold::ArgMax => [f64::NEG_INFINITY, f64::INFINITY],
    };
    let mut totals: Vec<_> =
        neutral[..formula.terms.len()].iter().map(|&value| vec![value; kept.len()]).collect();
    for piece in pieces(kept.start * each..kept.end * each).filter(|_| formula.reduces()) {
        let terms = evaluate(nest, host, &formula.terms, None, piece.clone());
        for output in piece.start / each..piece.end.div_ceil(each) {
            let run = (output * each).max(piece.start) - piece.start
                ..((output + 1) * each).min(piece.end) - piece.start;
            let at = output - kept.start;
            match formula.fold {
                Fold::Sum => totals
                    .iter_mut()
                    .zip(&terms)
                    .for_each(|(total, term)| total[at] += term[run.clone()].iter().sum::<f64>()),
                Fold::Product => totals[0][at] *= terms[0][run].iter().product::<f64>(),
                Fold::Max => {
                    totals[0][at] = terms[0][run].iter().copied().fold(totals[0][at], maximum)
                }
                Fold::ArgMax => {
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

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Returns the values of the `expressions` over one piece. With `totals`, the piece counts along
/// the kept axes alone.
fn evaluate(
    nest: &LoopNest,
    host: &Host<'_>,
    expressions: &Tuple<Variable>,
    totals: Option<&[Vec<f64>]>,
    piece: Range<usize>,
) -> Vec<Vec<f64>> {
    let operand = |input| if totals.is_some() { nest.inputs.len() + input } else { input };
    let is_wide = nest.is_wide();
    let constant = |value: f64| vec![rounded(value, is_wide); piece.len()];
    let load = |input: usize| match nest.inputs[input] {
        Source::Memory(_) => host.load(operand(input), piece.start, piece.len()).into_owned(),
        Source::Constant(value) => constant(value),
        Source::Position(_) => {
            let walk = Walk::logical([&nest.geometry(input, totals.is_none())]);
            let runs = walk.runs(piece.start, piece.len());
            runs.flat_map(|([at], run)| {
                (0..run.extent).map(move |step| (at + step * run.strides[0]) as f64)
            })
            .collect()
        }
    };
    expressions.evaluate(piece.len(), is_wide, |variable| match *variable {
        Variable::Input(input) => load(input),
        Variable::Number(index) => constant(nest.numbers[index]),
        Variable::Total(term) => totals.expect("no term uses a total")[term].clone(),
        Variable::Uniform(which) => (draw(host, load(2)).iter())
            .map(|bits| ((bits >> (40 - 24 * which)) & 0xff_ffff) as f64 / f64::from(1 << 24))
            .collect(),
    })
}

/// Returns random bits for each of `positions`.
fn draw(host: &Host<'_>, positions: Vec<f64>) -> Vec<u64> {
    let [seed, counter] = [0, 1].map(|input| {
        let mut bytes = [0; 8];
        host.gather(input, 0, &mut bytes);
        u64::from_ne_bytes(bytes)
    });
    let key = mix(mix(seed).wrapping_add(counter.wrapping_mul(GOLDEN_GAMMA)));
    let bits =
        |position: f64| mix(key.wrapping_add((position as u64 + 1).wrapping_mul(GOLDEN_GAMMA)));
    positions.into_iter().map(bits).collect()
}
