//! What each ONNX operator means, in the steps of a plan.

mod activations;
mod arithmetic;
mod call;
mod convolution;
mod normalization;
mod pooling;
mod products;
mod recurrent;
mod reductions;
mod resize;
mod shapes;
mod slicing;
mod window;

use std::collections::HashMap;
use std::rc::Rc;

use self::call::Call;
use crate::error::{Problem, Result, unsupported};
use crate::network::{Attribute, Network, Node};
use crate::plan::{Builder, Plan, Settings, Value};
use crate::signature::Assumption;
use crate::{Array, ElementType, Error};

const FAMILIES: [&[Operator]; 11] = [
    activations::OPERATORS,
    arithmetic::OPERATORS,
    convolution::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    products::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resize::OPERATORS,
    shapes::OPERATORS,
    slicing::OPERATORS,
];

type One = for<'a> fn(&Call<'a>) -> Result<Value<'a>>;
type Many = for<'a> fn(&Call<'a>) -> Result<Vec<Value<'a>>>;

enum Meaning {
    One(One),
    Many(Many),
    /// `If`, which passes on the outputs of one of its branches.
    Choice,
}

pub(crate) struct Operator {
    name: &'static str,
    meaning: Meaning,
    /// The inputs whose elements the host must know.
    pub(crate) on_host: &'static [usize],
}

static IF: Operator = Operator { name: "If", meaning: Meaning::Choice, on_host: &[0] };

const fn one(name: &'static str, meaning: One) -> Operator {
    Operator { name, meaning: Meaning::One(meaning), on_host: &[] }
}

const fn many(name: &'static str, meaning: Many) -> Operator {
    Operator { name, meaning: Meaning::Many(meaning), on_host: &[] }
}

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    FAMILIES.into_iter().flatten().chain([&IF]).find(|operator| operator.name == name)
}

impl Operator {
    const fn host(self, on_host: &'static [usize]) -> Self {
        Self { on_host, ..self }
    }

    /// Whether its outputs depend on more than the shape and type of this input.
    pub(crate) fn reads_elements_of(&self, input: usize) -> bool {
        !matches!((self.name, input), ("Shape" | "Size", 0) | ("CastLike", 1))
    }

    /// Refuses at load what its attributes alone rule out.
    pub(crate) fn check(&self, attributes: &HashMap<String, Attribute>) -> Result<()> {
        match (self.name, attributes.get("to")) {
            ("Cast", Some(Attribute::Ints(codes))) => {
                codes.iter().try_for_each(|&code| ElementType::from_code(code).map(drop))
            }
            _ => Ok(()),
        }
    }
}

/// A node that fails passes its error on, since it may be in a branch that is not taken.
type Outcome<'a> = Result<Value<'a>, Rc<Error>>;

pub(crate) fn lower(
    network: &Network,
    inputs: &[Assumption],
    settings: Settings,
) -> Result<Plan, Error> {
    let builder = &Builder::new(settings);
    let mut values: Vec<Option<Outcome<'_>>> = vec![None; network.value_count];
    for (position, Assumption { element, shape, elements }) in inputs.iter().enumerate() {
        let input = builder.for_node(None, || match elements {
            Some(bytes) => Ok(builder.known(Array::checked(*element, bytes.clone(), shape)?)),
            None => builder.input(position, *element, shape),
        });
        let blame = |problem: Problem| {
            Rc::new(Error::input(&network.inputs[position].name, problem.into_text()))
        };
        values[position] = Some(input.map_err(blame));
    }
    for (value, array) in &network.constants {
        values[*value] = Some(Ok(builder.weight(array, *value)));
    }
    for (index, node) in network.nodes.iter().enumerate() {
        let inputs = node.inputs.iter().map(|input| values[(*input)?].clone()).collect();
        let outputs = outputs_of(builder, network, index, inputs);
        for (position, output) in node.outputs.iter().enumerate() {
            if let Some(output) = *output {
                values[output] = Some(outputs.as_ref().map_err(Rc::clone).and_then(|all| {
                    let missing =
                        || unsupported!("its output {position}").in_node(&node.label).into();
                    all.get(position).copied().ok_or_else(missing)
                }));
            }
        }
    }
    let mut outputs = Vec::new();
    for (port, value) in &network.outputs {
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
    let node @ Node { operator, label, .. } = &network.nodes[index];
    let call = |inputs: &[Option<Outcome<'a>>]| -> Result<_, Rc<Error>> {
        let inputs = inputs.iter().cloned().map(Option::transpose).collect::<Result<_, _>>()?;
        Ok(Call { builder, opset: network.opset, node, inputs })
    };
    let blame = |problem: Problem| Rc::new(problem.in_node(label));
    match operator.meaning {
        Meaning::One(meaning) => {
            let call = call(&inputs)?;
            builder.for_node(Some(index), || Ok(vec![meaning(&call)?])).map_err(blame)
        }
        Meaning::Many(meaning) => {
            let call = call(&inputs)?;
            builder.for_node(Some(index), || meaning(&call)).map_err(blame)
        }
        Meaning::Choice => {
            let (condition, branches) = inputs.split_at(1);
            let holds = call(condition)?.scalar(0).map_err(blame)? != 0.0;
            let (yes, no) = branches.split_at(branches.len() / 2);
            (if holds { yes } else { no }).iter().flatten().cloned().collect()
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_operator_and_no_other() {
        let Ok(page) = std::fs::read_to_string("../docs/onnx.md") else {
            return eprintln!("SKIPPED: a packaged crate has no manual");
        };
        let table = page.split("## Operators").nth(1).unwrap().split("\n#").next().unwrap();
        let rows = table.lines().filter_map(|line| line.split('|').nth(2));
        let mut listed = Vec::from_iter(rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
        let mut known = Vec::from_iter(super::FAMILIES.into_iter().flatten().map(|it| it.name));
        known.extend(["Constant", "If"]);
        listed.sort_unstable();
        known.sort_unstable();
        assert_eq!(listed, known);
    }
}
