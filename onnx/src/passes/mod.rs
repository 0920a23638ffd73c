//! The rewrites that make a program fast, and the choice of where each step writes.

mod concats;
mod constants;
mod distribution;
mod editing;
mod epilogues;
mod folding;
mod fusion;
mod gathers;
mod images;
mod linears;
mod operands;
mod padding;
mod patterns;
mod placement;
mod precision;
mod prologues;
mod siblings;
mod splitting;
mod strides;
mod views;

pub(crate) use self::editing::{MAX_AXES, with_rank};
pub(crate) use self::placement::{Part, Placement, placements};
pub(crate) use self::strides::{inverse, permuted};
use crate::ir::Program;

/// Recognises the layers and chooses the types. These passes decide what the program computes.
pub(crate) fn analyse(program: Program) -> Program {
    let passes = [
        padding::fold,
        patterns::recognise,
        patterns::recognise_attention,
        precision::assign,
        patterns::recognise_sums_of_squares,
        gathers::from_concats,
        gathers::simplify,
    ];
    apply(program.sorted_and_pruned(), &passes)
}

/// Arranges an analysed program into as few and as fast tasks as it can.
pub(crate) fn optimise(program: Program) -> Program {
    let passes = [
        splitting::split_norms,
        linears::convert,
        folding::fold,
        concats::share_prefixes,
        siblings::merge,
        images::pad_channels,
        operands::prepare,
        constants::evaluate,
        fusion::fuse,
        distribution::distribute,
        epilogues::attach,
        splitting::absorb_copies,
        prologues::attach,
    ];
    apply(program, &passes)
}

fn apply(program: Program, passes: &[fn(&mut Program)]) -> Program {
    passes.iter().fold(tidied(program), |mut program, pass| {
        pass(&mut program);
        tidied(program.sorted_and_pruned())
    })
}

/// Each pass may leave views in any form, and finds them in their simplest.
fn tidied(mut program: Program) -> Program {
    views::simplify(&mut program);
    program.sorted_and_pruned()
}
