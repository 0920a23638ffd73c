//! Interprets a formula on the host, a cache-sized piece at a time.

use std::ops::Range;

use super::Source;
use super::loop_nest::{Arithmetic, LoopNest};
use super::stored::Stored;
use crate::cpu::Host;
use crate::expr::{Binary, Tuple, rounded};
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
pub(super) fn run(nest: &LoopNest, host: Host<'_>) {
    match nest.arithmetic() {
        Arithmetic::F32 | Arithmetic::F64 => run_in::<f64>(nest, host),
        Arithmetic::I64 => run_in::<i64>(nest, host),
        Arithmetic::U64 => run_in::<u64>(nest, host),
    }
}

fn run_in<N: Stored>(nest: &LoopNest, mut host: Host<'_>) {
    for piece in pieces(0..nest.count(false)) {
        let totals = fold::<N>(nest, &host, piece.clone());
        // Every input is read before any output is written, since one may be the other.
        let outputs = evaluate(nest, &host, &nest.formula.outputs, Some(&totals), piece.clone());
        for (index, (mut results, sink)) in outputs.into_iter().zip(&nest.outputs).enumerate() {
            let (operand, Some(sink)) = (2 * nest.inputs.len() + index, sink) else { continue };
            if sink.accumulate {
                let earlier = N::load(&host, operand, piece.start, piece.len());
                results = N::binary_each(Binary::Add, &results, &earlier);
            }
            // A GPU truncates the result that it has in `f32`.
            if nest.arithmetic() == Arithmetic::F32
                && nest.formula.fold != Fold::ArgMax
                && !sink.place.dtype().is_float()
            {
                results.iter_mut().for_each(|result| *result = result.narrowed());
            }
            N::store(&mut host, operand, piece.start, &results);
        }
    }
}

fn pieces(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(PIECE).map(move |start| start..all.end.min(start + PIECE))
}

/// Returns each term's total for each output in the range `kept`.
fn fold<N: Stored>(nest: &LoopNest, host: &Host<'_>, kept: Range<usize>) -> Vec<Vec<N>> {
    let (formula, each) = (&nest.formula, nest.count(true));
    let (function, neutral) = match formula.fold {
        Fold::Sum => (Binary::Add, [N::of(0.0); 2]),
        Fold::Product => (Binary::Multiply, [N::of(1.0); 2]),
        Fold::Max | Fold::ArgMax => (Binary::Max, N::RANGE),
    };
    let mut totals: Vec<_> =
        neutral[..formula.terms.len()].iter().map(|&value| vec![value; kept.len()]).collect();
    for piece in pieces(kept.start * each..kept.end * each).filter(|_| formula.reduces()) {
        let terms = evaluate(nest, host, &formula.terms, None, piece.clone());
        for output in piece.start / each..piece.end.div_ceil(each) {
            let run = (output * each).max(piece.start) - piece.start
                ..((output + 1) * each).min(piece.end) - piece.start;
            let at = output - kept.start;
            if formula.fold == Fold::ArgMax {
                let pairs = run.map(|index| (terms[0][index], terms[1][index]));
                (totals[0][at], totals[1][at]) = pairs.fold((totals[0][at], totals[1][at]), better);
                continue;
            }
            for (total, term) in totals.iter_mut().zip(&terms) {
                let combine = |total, &term| N::binary(function, total, term);
                total[at] = term[run.clone()].iter().fold(total[at], combine);
            }
        }
    }
    totals
}

/// The pair with the greater value, or with NaN. The earlier position breaks a tie.
fn better<N: Stored>(best: (N, N), next: (N, N)) -> (N, N) {
    let rank = |value: N| match value.partial_cmp(&value) {
        Some(_) => (false, value),
        None => (true, N::default()),
    };
    if (rank(next.0), best.1) > (rank(best.0), next.1) { next } else { best }
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Returns the values of the `expressions` over one piece. With `totals`, the piece counts along
/// the kept axes alone.
fn evaluate<N: Stored>(
    nest: &LoopNest,
    host: &Host<'_>,
    expressions: &Tuple<Variable>,
    totals: Option<&[Vec<N>]>,
    piece: Range<usize>,
) -> Vec<Vec<N>> {
    let operand = |input| if totals.is_some() { nest.inputs.len() + input } else { input };
    let is_wide = nest.arithmetic() != Arithmetic::F32;
    let constant = |value: f64| vec![N::of(rounded(value, is_wide)); piece.len()];
    let positions = |input: usize| {
        let walk = Walk::logical([&nest.geometry(input, totals.is_none())]);
        let offsets = walk
            .runs(piece.start, piece.len())
            .flat_map(|([at], run)| (0..run.extent).map(move |step| at + step * run.strides[0]));
        Vec::from_iter(offsets)
    };
    let load = |input: usize| match nest.inputs[input] {
        Source::Memory(_) => N::load(host, operand(input), piece.start, piece.len()),
        Source::Constant(value) => constant(value),
        Source::Position(_) => positions(input).into_iter().map(|at| N::of(at as f64)).collect(),
    };
    expressions.evaluate(piece.len(), is_wide, |variable| match *variable {
        Variable::Input(input) => load(input),
        Variable::Number(index) => constant(nest.numbers[index]),
        Variable::Total(term) => totals.expect("no term uses a total")[term].clone(),
        Variable::Uniform(which) => (draw(host, positions(2)).iter())
            .map(|bits| {
                N::of(((bits >> (40 - 24 * which)) & 0xff_ffff) as f64 / f64::from(1 << 24))
            })
            .collect(),
    })
}

/// Returns random bits for each of `positions`.
fn draw(host: &Host<'_>, positions: Vec<usize>) -> Vec<u64> {
    let [seed, counter] = [0, 1].map(|input| {
        let mut bytes = [0; 8];
        host.gather(input, 0, &mut bytes);
        u64::from_ne_bytes(bytes)
    });
    let key = mix(mix(seed).wrapping_add(counter.wrapping_mul(GOLDEN_GAMMA)));
    let bits =
        |position: usize| mix(key.wrapping_add((position as u64 + 1).wrapping_mul(GOLDEN_GAMMA)));
    positions.into_iter().map(bits).collect()
}
