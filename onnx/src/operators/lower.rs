//! Lowers a piece of a network to a program, for one set of input shapes.

use std::collections::HashMap;

use bytes::Bytes;

use super::attributes::Attributes;
use super::call::{Call, RunConstant};
use super::network::Network;
use super::operator::Lowering;
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Error, Result, unsupported};
use crate::file::ValueId;
use crate::ir::{Builder, Program, Settings, Value};

/// Nodes that become one graph for each set of shapes. Most models are a single piece.
#[derive(Default)]
pub(crate) struct Piece {
    /// The piece's number among those of its model.
    pub(crate) index: usize,
    /// Whether it is all of the model, with the model's inputs and outputs in their order.
    pub(crate) is_whole: bool,
    pub(crate) is_in_a_loop: bool,
    pub(crate) nodes: Vec<usize>,
    pub(crate) inputs: Vec<PieceInput>,
    /// Each output, and whether the host will need its elements.
    pub(crate) outputs: Vec<(ValueId, bool)>,
}

pub(crate) struct PieceInput {
    pub(crate) value: ValueId,
    /// A node whose shapes depend on the input's elements, if any do.
    pub(crate) needed_on_host_by: Option<usize>,
    /// The type to which it is converted first.
    pub(crate) declared: Option<ElementType>,
}

/// Everything that a graph assumes about one input. Graphs are cached by these.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct InputSpec {
    pub(crate) element: ElementType,
    pub(crate) shape: Vec<usize>,
    /// The input's elements, if shapes depend on them.
    pub(crate) elements: Option<Bytes>,
}

struct Lowerer<'a> {
    builder: &'a Builder,
    network: &'a Network,
    run_constant: RunConstant<'a>,
    values: HashMap<ValueId, Value<'a>>,
}

pub(crate) fn lower(
    network: &Network,
    piece: &Piece,
    inputs: &[InputSpec],
    settings: Settings,
    run_constant: RunConstant<'_>,
) -> Result<Program, Error> {
    let builder = &Builder::new(settings);
    let mut lowerer = Lowerer { builder, network, run_constant, values: HashMap::new() };
    for (position, (input, InputSpec { element, shape, elements })) in
        piece.inputs.iter().zip(inputs).enumerate()
    {
        let value = builder.for_node(None, || {
            let given = match elements {
                Some(bytes) => builder.known(Array::checked(*element, bytes.clone(), shape)?),
                None => builder.input(position, *element, shape)?,
            };
            // A `float32` input may be given in 16 bits. The precision pass drops a needless widening.
            Ok(input.declared.map_or(given, |declared| converted(given, declared)))
        });
        lowerer.values.insert(input.value, value.map_err(|it| it.in_node("an input"))?);
    }
    lowerer.nodes(&piece.nodes)?;
    let mut outputs = Vec::from_iter(piece.outputs.iter().map(|&(value, _)| lowerer.value(value)));
    for (output, port) in outputs.iter_mut().zip(&network.graph.outputs).filter(|_| piece.is_whole)
    {
        let typed = builder.for_node(None, || Ok(converted(*output, port.element)));
        *output = typed.map_err(|problem| problem.in_node(&format!("output {:?}", port.name)))?;
    }
    Ok(builder.finish(&outputs))
}

fn converted(value: Value<'_>, element: ElementType) -> Value<'_> {
    if element.is_float() { value.typed(element) } else { value.cast(element) }
}

impl<'a> Lowerer<'a> {
    fn value(&mut self, value: ValueId) -> Value<'a> {
        let weight = || self.builder.weight(&self.network.graph.constants[&value], value);
        *self.values.entry(value).or_insert_with(weight)
    }

    fn nodes(&mut self, indices: &[usize]) -> Result<(), Error> {
        for &index in indices {
            let (node, results) = (&self.network.graph.nodes[index], self.outputs_of(index)?);
            for (position, output) in node.outputs.iter().enumerate() {
                let Some(output) = *output else { continue };
                let missing =
                    || unsupported!("its output {position} is not supported").in_node(&node.label);
                self.values.insert(output, *results.get(position).ok_or_else(missing)?);
            }
        }
        Ok(())
    }

    fn outputs_of(&mut self, index: usize) -> Result<Vec<Value<'a>>, Error> {
        let Self { builder, network, run_constant, .. } = *self;
        let (node, operator) = (&network.graph.nodes[index], network.operators[index]);
        let inputs = node.inputs.iter().map(|input| input.map(|it| self.value(it))).collect();
        let attributes = Attributes::of(node);
        let call = Call { builder, attributes, run_constant, on_host: operator.on_host, inputs };
        let outcome = match operator.lowering {
            Lowering::One(lowering) => builder.for_node(Some(index), || Ok(vec![lowering(&call)?])),
            Lowering::Many(lowering) => builder.for_node(Some(index), || lowering(&call)),
            // The only such node in a piece is an `If`.
            Lowering::Control(_) => {
                let condition = call.scalar(0).map_err(|problem| problem.in_node(&node.label))?;
                let branch = &node.bodies[usize::from(condition == 0.0)];
                self.nodes(&branch.nodes)?;
                Ok(branch.outputs.iter().map(|&output| self.value(output)).collect())
            }
        };
        outcome.map_err(|problem| problem.in_node(&node.label))
    }
}
