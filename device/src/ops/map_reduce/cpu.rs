//! Interprets a formula on the host, in `f64`, a cache-sized piece at a time.

use std::borrow::Cow;
use std::ops::Range;

use super::Source;
use super::formula::{Binary, Fold, Node, Unary};
use super::sweep::Sweep;
use crate::cpu::Host;
use crate::tensor::Walk;
use crate::tensor::{DType, Geometry, Operand, View};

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
    let formula = &sweep.formula;
    let wanted = (formula.outputs.iter().zip(&sweep.outputs).enumerate())
        .filter_map(|(index, (&node, sink))| Some((index, node, (*sink)?)));
    let for_outputs = formula.needed_for(wanted.clone().map(|(_, node, _)| node));
    let for_terms = formula.needed_for(formula.terms.iter().copied());
    for piece in pieces(0..sweep.count(false)) {
        let totals = fold(sweep, &host, &for_terms, piece.clone());
        // Every input is read before any output is written, since one may be the other.
        let values = evaluate(sweep, &host, &for_outputs, Some(&totals), piece.clone());
        for (index, node, sink) in wanted.clone() {
            let operand = 2 * sweep.inputs.len() + index;
            let mut results = Cow::from(&values[node]);
            if sink.accumulate {
                let earlier = host.load(operand, piece.start, piece.len());
                super::elementwise::add(results.to_mut(), &earlier);
            }
            host.write(operand, piece.start, &results);
        }
    }
}

fn pieces(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(PIECE).map(move |start| start..all.end.min(start + PIECE))
}

/// Each term's total for each of the outputs `kept`.
fn fold(
    sweep: &Sweep,
    host: &Host<'_>,
    nodes: &[(usize, Node)],
    kept: Range<usize>,
) -> Vec<Vec<f64>> {
    let (formula, each) = (&sweep.formula, sweep.count(true));
    let neutral = match formula.fold {
        Fold::Sum => [0.0; 2],
        Fold::Product => [1.0; 2],
        Fold::Greatest | Fold::Best => [f64::NEG_INFINITY, f64::INFINITY],
    };
    let mut totals: Vec<_> =
        neutral[..formula.terms.len()].iter().map(|&value| vec![value; kept.len()]).collect();
    for piece in pieces(kept.start * each..kept.end * each).filter(|_| !formula.terms.is_empty()) {
        let values = evaluate(sweep, host, nodes, None, piece.clone());
        let terms: Vec<_> = formula.terms.iter().map(|&term| &values[term]).collect();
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

/// The values of `nodes` over one piece, by their indices. With `totals`, the piece counts along the
/// kept axes alone.
fn evaluate(
    sweep: &Sweep,
    host: &Host<'_>,
    nodes: &[(usize, Node)],
    totals: Option<&[Vec<f64>]>,
    piece: Range<usize>,
) -> Vec<Vec<f64>> {
    let operand = |input| if totals.is_some() { sweep.inputs.len() + input } else { input };
    // Rounded as on a GPU, so that a comparison with it comes out the same.
    let constant =
        |value: f64| vec![if sweep.is_wide() { value } else { (value as f32).into() }; piece.len()];
    let load = |input: usize| match sweep.inputs[input] {
        Source::Memory(_) => host.load(operand(input), piece.start, piece.len()).into_owned(),
        Source::Constant(value) => constant(value),
        Source::Position(_) => {
            let walk = Walk::logical([&sweep.geometry(input, totals.is_none())]);
            let runs = walk.runs(piece.start, piece.len());
            runs.flat_map(|([at], run)| {
                (0..run.extent).map(move |step| (at + step * run.strides[0]) as f64)
            })
            .collect()
        }
    };
    let draws = if sweep.formula.draws() { draw(host, load(2)) } else { Vec::new() };
    let mut values = vec![Vec::new(); sweep.formula.nodes.len()];
    for &(index, node) in nodes {
        values[index] = match node.map(|argument| &values[argument]) {
            Node::Input(input) => load(input),
            Node::Total(term) => totals.expect("no term uses a total")[term].clone(),
            Node::Constant(bits) => constant(f64::from_bits(bits)),
            Node::Uniform(which) => (draws.iter())
                .map(|bits| ((bits >> (40 - 24 * which)) & 0xff_ffff) as f64 / f64::from(1 << 24))
                .collect(),
            Node::Unary(function, a) => a.iter().copied().map(unary(function)).collect(),
            Node::Binary(function, a, b) => binary(function, a, b),
            Node::Select([test, yes, no]) => (test.iter().zip(yes).zip(no))
                .map(|((&test, &yes), &no)| if test != 0.0 { yes } else { no })
                .collect(),
        };
    }
    values
}

/// Random bits for each of `positions`.
fn draw(host: &Host<'_>, positions: Vec<f64>) -> Vec<u64> {
    let [seed, counter] = [0, 1].map(|input| {
        let mut bytes = [0; 8];
        host.gather(input, 0, &mut bytes);
        u64::from_ne_bytes(bytes)
    });
    let key = mix(mix(seed).wrapping_add(counter.wrapping_mul(GOLDEN)));
    let bits = |position: f64| mix(key.wrapping_add((position as u64 + 1).wrapping_mul(GOLDEN)));
    positions.into_iter().map(bits).collect()
}

fn unary(function: Unary) -> fn(f64) -> f64 {
    match function {
        Unary::Negate => |a| -a,
        Unary::Abs => f64::abs,
        Unary::Exp => f64::exp,
        Unary::ExpMinusOne => f64::exp_m1,
        Unary::Log => f64::ln,
        Unary::LogOnePlus => f64::ln_1p,
        Unary::Sqrt => f64::sqrt,
        Unary::Tanh => f64::tanh,
        Unary::Sin => f64::sin,
        Unary::Cos => f64::cos,
        Unary::Atan => f64::atan,
        Unary::Erf => libm::erf,
        Unary::Floor => f64::floor,
        Unary::RoundToEven => f64::round_ties_even,
    }
}

fn binary(function: Binary, a: &[f64], b: &[f64]) -> Vec<f64> {
    /// A loop for each function, so that the simple ones are vectorised.
    fn each(a: &[f64], b: &[f64], function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
    }
    match function {
        Binary::Add => each(a, b, |a, b| a + b),
        Binary::Subtract => each(a, b, |a, b| a - b),
        Binary::Multiply => each(a, b, |a, b| a * b),
        Binary::Divide => each(a, b, |a, b| a / b),
        Binary::Remainder => each(a, b, |a, b| a % b),
        Binary::Power => each(a, b, f64::powf),
        Binary::Least => each(a, b, |a, b| -greatest(-a, -b)),
        Binary::Greatest => each(a, b, greatest),
        Binary::Less => each(a, b, |a, b| (a < b).into()),
        Binary::Equal => each(a, b, |a, b| (a == b).into()),
    }
}
