//! Takes a network through all stages, from its nodes to a graph. Several threads may do so at once.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulanes::{Scope, SharedArenas};
use parking_lot::Mutex;

use super::record::{Compiled, Variant, record};
use super::weights::Weights;
use crate::batching;
use crate::error::Error;
use crate::ir::Settings;
use crate::operators::{self, InputSpec, Network};
use crate::passes;

/// What a graph is made for.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct GraphSpec {
    pub(crate) inputs: Vec<InputSpec>,
    /// See [`Settings::probes_from`].
    pub(crate) probes_from: Option<usize>,
}

impl GraphSpec {
    /// The number of elements in all inputs together.
    pub(super) fn elements(&self) -> usize {
        let lens = self.inputs.iter().map(|input| input.shape.iter().product());
        lens.fold(0, usize::saturating_add)
    }
}

pub(super) struct Compiler {
    pub(super) network: Network,
    pub(super) settings: Settings,
    pub(super) weights: Weights,
    /// The arenas for each size of batch. Sizes share none, so that no lone run waits for a batch's arena.
    pub(super) arenas: Mutex<HashMap<usize, SharedArenas>>,
}

impl Compiler {
    /// Makes a graph. If recording fails, it is tried again for as long as `make_room` returns true.
    pub(super) fn compile(
        &self,
        spec: &GraphSpec,
        variant: Variant<'_>,
        scope: &Scope,
        make_room: impl Fn(&Error) -> bool,
    ) -> Result<Compiled, Error> {
        let compile = || {
            let settings = Settings { probes_from: spec.probes_from, ..self.settings.clone() };
            let mut program =
                passes::analyse(operators::lower(&self.network, &spec.inputs, settings)?);
            if let Some(batch) = variant.batch() {
                program =
                    batching::rewrite(program, batch).map_err(|it| it.in_node("the batch"))?;
            }
            let program = passes::optimise(program);
            let size = variant.size();
            let arenas =
                self.arenas.lock().entry(size).or_insert_with(|| scope.shared_arenas()).clone();
            loop {
                match record(&program, variant, scope, &self.network, &self.weights, &arenas) {
                    Err(error) if make_room(&error) => {}
                    outcome => return outcome,
                }
            }
        };
        catch_unwind(AssertUnwindSafe(compile)).unwrap_or_else(|_| Err(Error::defect()))
    }
}
