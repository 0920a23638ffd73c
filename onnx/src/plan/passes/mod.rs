//! The rewrites that make a plan fast.

mod epilogues;
mod fusion;
mod operands;
mod siblings;

use super::Plan;

impl Plan {
    pub(crate) fn optimised(self) -> Self {
        let passes = [epilogues::fold, siblings::merge, operands::prepare, fusion::fuse];
        passes.into_iter().fold(self, |mut plan, pass| {
            pass(&mut plan);
            plan.tidied()
        })
    }
}
