//! Takes a piece of a network through all stages, from its nodes to a graph. Several threads may do so at once.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpulanes::{Scope, SharedArenas};
use parking_lot::Mutex;

use super::record::{Compiled, Variant, record};
use super::weights::Weights;
use crate::array::Array;
use crate::batching::{self, Delivery};
use crate::error::{Error, invalid};
use crate::ir::{Program, Settings};
use crate::operators::{self, InputSpec, MAX_LIST_LEN, Network, Piece};
use crate::passes;

/// A known output of up to this many elements stays on the host even if only the device needs it.
const MAX_KNOWN_LEN: usize = 64;

/// What a graph is made for.
pub(crate) struct GraphSpec {
    pub(crate) piece: Arc<Piece>,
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

    fn identity(&self) -> impl Eq + Hash {
        (Arc::as_ptr(&self.piece), &self.inputs, self.probes_from)
    }
}

impl PartialEq for GraphSpec {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for GraphSpec {}

impl Hash for GraphSpec {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}

pub(super) struct Compiler {
    pub(super) network: Arc<Network>,
    pub(super) settings: Settings,
    pub(super) weights: Weights,
    /// The arenas for each piece and size of batch. Sizes share none, so that no lone run waits for a batch's arena.
    pub(super) arenas: Mutex<HashMap<[usize; 2], SharedArenas>>,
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
            let (piece, settings) =
                (&*spec.piece, Settings { probes_from: spec.probes_from, ..self.settings.clone() });
            let run_constant =
                |program| self.run_constant(program, scope).map_err(|error| invalid!("{error}"));
            let mut program =
                operators::lower(&self.network, piece, &spec.inputs, settings, &run_constant)?;
            if !piece.is_whole || spec.inputs.iter().any(|input| input.elements.is_some()) {
                self.check_sizes(&program, scope)?;
            }
            let (known_outputs, deliveries) = take_known_outputs(&mut program, spec);
            let mut program = passes::analyse(program);
            if let Some(batch) = variant.batch() {
                program =
                    batching::rewrite(program, batch).map_err(|it| it.in_node("the batch"))?;
            }
            let (program, key) = (passes::optimise(program), [piece.index, variant.size()]);
            let arenas =
                self.arenas.lock().entry(key).or_insert_with(|| scope.shared_arenas()).clone();
            let mut compiled = loop {
                match record(&program, variant, scope, &self.network, &self.weights, &arenas) {
                    Err(error) if make_room(&error) => {}
                    outcome => break outcome?,
                }
            };
            (compiled.known_outputs, compiled.deliveries) = (known_outputs, deliveries.into());
            Ok(compiled)
        };
        catch_unwind(AssertUnwindSafe(compile)).unwrap_or_else(|_| Err(Error::defect()))
    }

    /// A size that comes from data can be anything, so the node is named whose result could never fit.
    fn check_sizes(&self, program: &Program, scope: &Scope) -> Result<(), Error> {
        let limit = scope.stats().memory_limit;
        for step in &program.steps {
            // A `float32` may yet be narrowed to half its size.
            let bytes = step.len() * step.element.size().min(self.settings.float.size());
            if let Some(&node) = step.nodes.first().filter(|_| bytes > limit) {
                let problem = invalid!(
                    "its result is {} {:?}, but the device has {limit} bytes",
                    step.element,
                    step.shape
                );
                return Err(problem.in_node(self.network.label(node)));
            }
        }
        Ok(())
    }

    /// Computes the one output of a `program` that has no inputs, and waits for it.
    fn run_constant(&self, program: Program, scope: &Scope) -> Result<Array, Error> {
        self.check_sizes(&program, scope)?;
        let (program, arenas) = (passes::optimise(passes::analyse(program)), scope.shared_arenas());
        let compiled =
            record(&program, Variant::Best, scope, &self.network, &self.weights, &arenas)?;
        let result = scope.replay(&compiled.graph, []).submit()?.remove(0);
        Array::from_bytes(result.dtype().into(), scope.read_bytes(&result).wait()?, result.shape())
    }
}

/// Returns [`Compiled::known_outputs`] and [`Compiled::deliveries`], and leaves `program` with the outputs of its graph.
fn take_known_outputs(
    program: &mut Program,
    spec: &GraphSpec,
) -> (Vec<Option<Array>>, Vec<Delivery>) {
    let (mut known_outputs, mut deliveries) = (Vec::new(), Vec::new());
    if spec.piece.is_whole || spec.probes_from.is_some() {
        return (known_outputs, deliveries);
    }
    for (id, &(_, is_needed)) in
        std::mem::take(&mut program.outputs).into_iter().zip(&spec.piece.outputs)
    {
        let step = &program.steps[id];
        let is_needed = is_needed && step.len() <= MAX_LIST_LEN;
        let known = step.known().filter(|_| is_needed || step.len() <= MAX_KNOWN_LEN);
        if known.is_none() {
            program.outputs.push(id);
            deliveries.push(if is_needed { Delivery::Host } else { Delivery::Device });
        }
        known_outputs.push(known);
    }
    (known_outputs, deliveries)
}
