//! Works out what each value depends on, and so which values the host must read from the device.

use std::collections::BTreeSet;

use crate::file::{Body, Node, ValueId};
use crate::operators::{Control, Network, SequenceOp};
use crate::port::{Dimension, Port};

/// An input of at most this many integers is taken to be a shape, an axis or a switch.
const MAX_SMALL_LEN: usize = 16;
/// These keep all of their input, so a graph for each result is one for each input anyway.
const ARRANGING: &[&str] =
    &["Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"];
/// These are what shapes are computed with.
const SHAPE_ARITHMETIC: &[&str] = &[
    "Abs",
    "Add",
    "And",
    "Ceil",
    "Div",
    "Equal",
    "Expand",
    "Floor",
    "Gather",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Neg",
    "Not",
    "Or",
    "ReduceProd",
    "Slice",
    "Split",
    "Sub",
    "Where",
];

/// What the elements of a value depend on. All but `Data` can be known when a graph is made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Constant,
    /// Shapes, and whatever else a graph is made for.
    Shapes,
    /// Inputs that are a few integers, and shape arithmetic on those.
    SmallIntegers,
    /// Any other input, perhaps rearranged.
    Input,
    Data,
}

pub(super) struct Origins<'a> {
    network: &'a Network,
    pub(super) of_values: Vec<Origin>,
    is_sequence: Vec<bool>,
    /// What the host does for each node that is not in a piece.
    pub(super) controls: Vec<Option<Control>>,
    /// For each node, the outer values that its bodies read.
    captures: Vec<BTreeSet<ValueId>>,
    /// For the condition that each loop's body is given, the loop. It is always true.
    pub(super) conditions: Vec<Option<usize>>,
}

fn of_input(port: &Port) -> Origin {
    let is_small = matches!(port.shape(), Some([] | [Dimension::Fixed(..=MAX_SMALL_LEN)]));
    if is_small && !port.element.is_float() { Origin::SmallIntegers } else { Origin::Input }
}

impl<'a> Origins<'a> {
    pub(super) fn new(network: &'a Network, inputs: &[(&Port, ValueId)]) -> Self {
        let (values, nodes) = (network.graph.value_count, network.graph.nodes.len());
        let mut origins = Self {
            network,
            of_values: vec![Origin::Constant; values],
            is_sequence: vec![false; values],
            controls: network.controls.clone(),
            captures: vec![BTreeSet::new(); nodes],
            conditions: vec![None; values],
        };
        inputs.iter().for_each(|&(port, value)| origins.of_values[value] = of_input(port));
        origins.of_values[network.counter] = Origin::Data;
        origins.body(&network.graph.body);
        origins
    }

    /// All values that a node reads, and whether it needs each on the host.
    pub(super) fn reads(&self, node: usize) -> impl Iterator<Item = (ValueId, bool)> {
        let on_host = self.network.operators[node].on_host;
        let inputs = self.network.graph.nodes[node].inputs.iter().enumerate();
        let inputs =
            inputs.filter_map(move |(index, &input)| Some((input?, on_host.contains(&index))));
        inputs.chain(self.captures[node].iter().map(|&value| (value, false)))
    }

    /// Returns whether the whole body fits into one piece, and the outer values that it reads.
    fn body(&mut self, body: &Body) -> (bool, BTreeSet<ValueId>) {
        let (mut is_one_piece, mut outer) =
            (true, BTreeSet::from_iter(body.outputs.iter().copied()));
        for &index in &body.nodes {
            self.node(index);
            let needs_a_read = self
                .reads(index)
                .any(|(it, on_host)| on_host && self.of_values[it] == Origin::Data);
            is_one_piece &= !needs_a_read && self.controls[index].is_none();
            outer.extend(self.reads(index).map(|(value, _)| value));
        }
        let computed =
            body.nodes.iter().flat_map(|&it| self.network.graph.nodes[it].outputs.iter().flatten());
        computed.chain(&body.inputs).for_each(|own| _ = outer.remove(own));
        (is_one_piece, outer)
    }

    fn node(&mut self, index: usize) {
        let node = &self.network.graph.nodes[index];
        let first = node.inputs.first().copied().flatten();
        if node.operator == "Identity" && first.is_some_and(|it| self.is_sequence[it]) {
            self.controls[index] = Some(Control::Sequence(SequenceOp::Identity));
        }
        let mut are_one_piece = true;
        for body in &node.bodies {
            for (&input, given) in body.inputs.iter().zip(&node.inputs) {
                self.of_values[input] = Origin::Data;
                self.is_sequence[input] = given.is_some_and(|it| self.is_sequence[it]);
            }
            if let Some(Control::Loop) = self.controls[index] {
                (self.of_values[body.inputs[1]], self.conditions[body.inputs[1]]) =
                    (Origin::Shapes, Some(index));
            }
            let (is_one_piece, mut outer) = self.body(body);
            are_one_piece &= is_one_piece && !body.outputs.iter().any(|&it| self.is_sequence[it]);
            self.captures[index].append(&mut outer);
        }
        if let Some(Control::If) = self.controls[index]
            && are_one_piece
            && first.is_some_and(|condition| self.of_values[condition] < Origin::Data)
        {
            self.controls[index] = None;
        }
        let origin = self.of_results(index);
        for (position, &output) in node.outputs.iter().enumerate() {
            let Some(output) = output else { continue };
            let of_branches = node.bodies.iter().map(|body| self.of_values[body.outputs[position]]);
            self.of_values[output] = of_branches.fold(origin, Origin::max);
            self.is_sequence[output] = self.gives_a_sequence(index, node, position);
        }
    }

    /// The origin of a node's results, apart from what the branches of an `If` give.
    fn of_results(&self, index: usize) -> Origin {
        let (node, operator) = (&self.network.graph.nodes[index], self.network.operators[index]);
        let is_data = |&(at, _): &(usize, _)| {
            operator.reads_elements_of(at) && !operator.on_host.contains(&at)
        };
        let data = node.inputs.iter().enumerate().filter(is_data).filter_map(|(_, &input)| input);
        let shapes = self.reads(index).map(|(value, _)| self.of_values[value].min(Origin::Shapes));
        let origin = data
            .map(|value| self.of_values[value])
            .chain(shapes)
            .fold(Origin::Constant, Origin::max);
        let is_among = |names: &[&str]| names.contains(&&*node.operator);
        match origin {
            _ if self.controls[index].is_some() => Origin::Data,
            Origin::SmallIntegers if is_among(SHAPE_ARITHMETIC) => origin,
            Origin::SmallIntegers | Origin::Input if !is_among(ARRANGING) => Origin::Data,
            _ => origin,
        }
    }

    fn gives_a_sequence(&self, index: usize, node: &Node, output: usize) -> bool {
        let is_sequence = |value: Option<&Option<ValueId>>| matches!(value, Some(&Some(it)) if self.is_sequence[it]);
        match self.controls[index] {
            Some(Control::If) => {
                node.bodies.iter().any(|body| self.is_sequence[body.outputs[output]])
            }
            Some(Control::Loop) => is_sequence(node.inputs.get(2 + output)),
            Some(Control::Sequence(op)) => {
                !matches!(op, SequenceOp::At | SequenceOp::Concat { .. } | SequenceOp::Length)
            }
            Some(Control::Scan(_)) | None => false,
        }
    }
}
