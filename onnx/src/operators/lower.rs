//! Lowers a network to a program, for one set of input shapes.

use std::rc::Rc;

use bytes::Bytes;

use super::call::Call;
use super::network::Network;
use super::operator::Lowering;
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Error, Problem, Result, unsupported};
use crate::ir::{Builder, Program, Settings, Value};

/// Everything that a graph assumes about one input. Graphs are cached by these.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct InputSpec {
    pub(crate) element: ElementType,
    pub(crate) shape: Vec<usize>,
    /// The input's elements, if shapes depend on them.
    pub(crate) elements: Option<Bytes>,
}

/// A value, or the error of the node that should have made it. An error is reported only if an output
/// depends on it, because the node may be in a branch that is not taken.
type Outcome<'a> = Result<Value<'a>, Rc<Error>>;

pub(crate) fn lower(
    network: &Network,
    inputs: &[InputSpec],
    settings: Settings,
) -> Result<Program, Error> {
    let builder = &Builder::new(settings);
    let mut values: Vec<Option<Outcome<'_>>> = vec![None; network.graph.value_count];
    for (position, InputSpec { element, shape, elements }) in inputs.iter().enumerate() {
        let port = &network.graph.inputs[position];
        let input = builder.for_node(None, || {
            let given = match elements {
                Some(bytes) => builder.known(Array::checked(*element, bytes.clone(), shape)?),
                None => builder.input(position, *element, shape)?,
            };
            // A `float32` input may be given in 16 bits. The precision pass drops a needless widening.
            Ok(given.typed(port.element))
        });
        let locate = |problem: Problem| Rc::new(Error::input(&port.name, problem.into_text()));
        values[position] = Some(input.map_err(locate));
    }
    for (value, array) in &network.graph.constants {
        values[*value] = Some(Ok(builder.weight(array, *value)));
    }
    for (index, node) in network.graph.nodes.iter().enumerate() {
        let inputs = node.inputs.iter().map(|input| values[(*input)?].clone()).collect();
        let outputs = outputs_of(builder, network, index, inputs);
        for (position, output) in node.outputs.iter().enumerate() {
            if let Some(output) = *output {
                values[output] = Some(outputs.as_ref().map_err(Rc::clone).and_then(|all| {
                    let missing = || {
                        unsupported!("its output {position} is not supported")
                            .in_node(&node.label)
                            .into()
                    };
                    all.get(position).copied().ok_or_else(missing)
                }));
            }
        }
    }
    let mut outputs = Vec::new();
    for (port, value) in &network.graph.outputs {
        let value = values[*value].clone().expect("each value that is read is defined");
        let value = value.map_err(Rc::unwrap_or_clone)?;
        let typed = builder.for_node(None, || Ok(value.typed(port.element)));
        outputs.push(typed.map_err(|problem| problem.in_node(&format!("output {:?}", port.name)))?);
    }
    Ok(builder.finish(&outputs))
}

fn outputs_of<'a>(
    builder: &'a Builder,
    network: &'a Network,
    index: usize,
    inputs: Vec<Option<Outcome<'a>>>,
) -> Result<Vec<Value<'a>>, Rc<Error>> {
    let (node, operator) = (&network.graph.nodes[index], network.operators[index]);
    let call = |inputs: &[Option<Outcome<'a>>]| -> Result<_, Rc<Error>> {
        let inputs = inputs.iter().cloned().map(Option::transpose).collect::<Result<_, _>>()?;
        Ok(Call { builder, opset: network.graph.opset, node, on_host: operator.on_host, inputs })
    };
    let locate = |problem: Problem| Rc::new(problem.in_node(&node.label));
    match operator.lowering {
        Lowering::One(lowering) => {
            let call = call(&inputs)?;
            builder.for_node(Some(index), || Ok(vec![lowering(&call)?])).map_err(locate)
        }
        Lowering::Many(lowering) => {
            let call = call(&inputs)?;
            builder.for_node(Some(index), || lowering(&call)).map_err(locate)
        }
        Lowering::Branch => {
            let (condition, branches) = inputs.split_at(1);
            let holds = call(condition)?.scalar(0).map_err(locate)? != 0.0;
            let (yes, no) = branches.split_at(branches.len() / 2);
            (if holds { yes } else { no }).iter().flatten().cloned().collect()
        }
    }
}
