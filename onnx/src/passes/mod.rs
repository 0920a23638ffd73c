//! The rewrites that make a program fast, and the choice of where each step writes.

mod constants;
mod epilogues;
mod folding;
mod fusion;
mod operands;
mod placement;
mod precision;
mod siblings;

pub(crate) use self::placement::{Placement, placements};
use crate::ir::Program;

pub(crate) fn optimise(program: Program) -> Program {
    let passes = [
        precision::assign,
        folding::fold,
        siblings::merge,
        operands::prepare,
        constants::evaluate,
        fusion::fuse,
        epilogues::attach,
    ];
    passes.into_iter().fold(program, |mut program, pass| {
        pass(&mut program);
        program.sorted_and_pruned()
    })
}
