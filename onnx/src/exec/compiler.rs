//! Takes a network through all stages, from its nodes to a graph. Several threads may do so at once.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulanes::Scope;

use super::record::{Compiled, record};
use super::weights::Weights;
use crate::batching::{self, Batch};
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

pub(super) struct Compiler {
    pub(super) network: Network,
    pub(super) settings: Settings,
    pub(super) weights: Weights,
}

impl Compiler {
    /// Makes the graph for one request, or for a `batch` of them. If recording fails, it is tried again
    /// for as long as `make_room` returns true.
    pub(super) fn compile(
        &self,
        spec: &GraphSpec,
        batch: Option<&Batch>,
        scope: &Scope,
        make_room: impl Fn(&Error) -> bool,
    ) -> Result<Compiled, Error> {
        let compile = || {
            let settings = Settings { probes_from: spec.probes_from, ..self.settings.clone() };
            let mut program =
                passes::analyse(operators::lower(&self.network, &spec.inputs, settings)?);
            if let Some(batch) = batch {
                program =
                    batching::rewrite(program, batch).map_err(|it| it.in_node("the batch"))?;
            }
            let program = passes::optimise(program);
            loop {
                match record(&program, batch, scope, &self.network, &self.weights) {
                    Err(error) if make_room(&error) => {}
                    outcome => return outcome,
                }
            }
        };
        catch_unwind(AssertUnwindSafe(compile)).unwrap_or_else(|_| Err(Error::defect()))
    }
}
