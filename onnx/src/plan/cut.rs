//! Assigns each node of a body to a stage, and makes the stages instructions.
//!
//! An odd stage is a piece, and an even one has the nodes that the host runs before the next piece. The values that
//! a body is given are of stage zero.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::block::{Action, Block, Instruction, Plan};
use super::origins::{Origin, Origins};
use crate::error::Error;
use crate::file::{Body, ValueId};
use crate::operators::{Control, Network, Piece, PieceInput};

/// The limit on the nodes of all pieces and their inputs together, which repeated constants could multiply.
const MAX_SIZE: usize = 1 << 23;
const MAX_PIECES: usize = 1 << 12;

struct Cutter<'a> {
    network: &'a Network,
    origins: Origins<'a>,
    /// The node of each value that depends on constants alone.
    constant_nodes: HashMap<ValueId, usize>,
    /// The values whose elements an instruction so far needs on the host.
    on_host: HashSet<ValueId>,
    pieces: usize,
    size: usize,
}

/// A node that the host runs, with its bodies and all that it reads.
struct ControlNode {
    index: usize,
    bodies: Vec<Block>,
    reads: BTreeSet<ValueId>,
}

#[derive(Default)]
struct Stage {
    nodes: Vec<usize>,
    controls: Vec<ControlNode>,
}

/// The plan for the model's inputs, followed by the optional ones at these positions.
pub(super) fn plan(network: &Network, optional: &[usize]) -> Result<Plan, Error> {
    let graph = &network.graph;
    let optional =
        optional.iter().map(|&it| (&graph.optional_inputs[it].0, graph.optional_inputs[it].1));
    let inputs =
        Vec::from_iter(graph.inputs.iter().zip(graph.body.inputs.iter().copied()).chain(optional));
    let origins = Origins::new(network, &inputs);
    let outputs = graph
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(at, it)| it.outputs.iter().flatten().map(move |&it| (it, at)));
    let constant_nodes =
        outputs.filter(|&(value, _)| origins.of_values[value] == Origin::Constant).collect();
    let mut cutter =
        Cutter { network, origins, constant_nodes, on_host: HashSet::new(), pieces: 0, size: 0 };
    let stages = cutter.stages(&graph.body, false)?;
    if stages.keys().any(|&stage| stage != 1) || network.operators.iter().any(|it| it.is_random) {
        let given = inputs.iter().map(|&(_, value)| value).collect();
        let (block, constants) = cutter.block(&graph.body, given, stages, false)?;
        return Ok(Plan::Cut(
            block,
            constants.into_iter().filter(|&it| it != network.counter).collect(),
        ));
    }
    let mut needed_by = HashMap::new();
    cutter.find_host_values(&graph.body.nodes, &mut needed_by);
    let inputs = inputs.iter().map(|&(port, value)| PieceInput {
        value,
        needed_on_host_by: needed_by.get(&value).copied(),
        declared: Some(port.element),
    });
    let (nodes, outputs) =
        (graph.body.nodes.clone(), graph.body.outputs.iter().map(|&it| (it, false)).collect());
    Ok(Plan::Whole(Arc::new(Piece {
        is_whole: true,
        nodes,
        inputs: inputs.collect(),
        outputs,
        ..Piece::default()
    })))
}

impl<'a> Cutter<'a> {
    fn outputs(&self, node: usize) -> impl Iterator<Item = ValueId> + use<'a> {
        self.network.graph.nodes[node].outputs.iter().flatten().copied()
    }

    fn stages(&mut self, body: &Body, is_in_a_loop: bool) -> Result<BTreeMap<usize, Stage>, Error> {
        let (mut stages, mut of_values) =
            (BTreeMap::<usize, Stage>::new(), HashMap::<ValueId, usize>::new());
        let mut own_constants = HashMap::new();
        // What the host passes on must be a tensor, so the first piece computes such constants.
        let compute = |stages: &mut BTreeMap<usize, Stage>, node: Option<&usize>| {
            node.map(|&node| stages.entry(1).or_default().nodes.push(node)).map_or(0, |()| 1)
        };
        for &index in &body.nodes {
            let stage;
            if self.origins.controls[index].is_some() {
                let node = self.control(index, is_in_a_loop)?;
                let of_read = |it| {
                    of_values
                        .get(it)
                        .copied()
                        .unwrap_or_else(|| compute(&mut stages, own_constants.get(it)))
                };
                stage = node.reads.iter().map(of_read).fold(0, usize::max).next_multiple_of(2);
                stages.entry(stage).or_default().controls.push(node);
            } else if self.outputs(index).all(|it| self.constant_nodes.contains_key(&it)) {
                own_constants.extend(self.outputs(index).map(|it| (it, index)));
                continue;
            } else {
                let of_read = |(value, on_host): (ValueId, bool)| {
                    let own = of_values.get(&value).copied().unwrap_or(0);
                    own + own % 2
                        * usize::from(on_host && self.origins.of_values[value] == Origin::Data)
                };
                stage = self.origins.reads(index).map(of_read).fold(0, usize::max) | 1;
                stages.entry(stage).or_default().nodes.push(index);
            }
            of_values.extend(self.outputs(index).map(|it| (it, stage)));
        }
        body.outputs.iter().for_each(|it| _ = compute(&mut stages, own_constants.get(it)));
        Ok(stages)
    }

    fn control(&mut self, index: usize, is_in_a_loop: bool) -> Result<ControlNode, Error> {
        let node = &self.network.graph.nodes[index];
        let is_in_a_loop =
            is_in_a_loop || !matches!(self.origins.controls[index], Some(Control::If));
        self.on_host.extend(self.origins.reads(index).filter(|read| read.1).map(|read| read.0));
        if let Some(Control::Loop) = self.origins.controls[index] {
            self.on_host.insert(node.bodies[0].outputs[0]);
        }
        let (mut bodies, mut reads) =
            (Vec::new(), BTreeSet::from_iter(node.inputs.iter().flatten().copied()));
        for body in &node.bodies {
            let stages = self.stages(body, is_in_a_loop)?;
            let (block, mut outer) = self.block(body, body.inputs.clone(), stages, is_in_a_loop)?;
            bodies.push(block);
            reads.append(&mut outer);
        }
        Ok(ControlNode { index, bodies, reads })
    }

    /// Makes the instructions from the last to the first. Returns the block, and the outer values that it reads.
    fn block(
        &mut self,
        body: &Body,
        inputs: Vec<ValueId>,
        stages: BTreeMap<usize, Stage>,
        is_in_a_loop: bool,
    ) -> Result<(Block, BTreeSet<ValueId>), Error> {
        let computed = body.nodes.iter().flat_map(|&node| self.outputs(node));
        let own = HashSet::<ValueId>::from_iter(computed.chain(inputs.iter().copied()));
        let (mut live, mut instructions) =
            (BTreeSet::from_iter(body.outputs.iter().copied()), Vec::new());
        let mut add =
            |action, reads: Vec<ValueId>, writes: Vec<ValueId>, live: &mut BTreeSet<ValueId>| {
                writes.iter().for_each(|value| _ = live.remove(value));
                let last_reads =
                    reads.into_iter().filter(|&it| live.insert(it) && own.contains(&it)).collect();
                instructions.push(Instruction { action, last_reads });
            };
        for (number, Stage { nodes, controls }) in stages.into_iter().rev() {
            for ControlNode { index, bodies, reads } in controls.into_iter().rev() {
                let control =
                    self.origins.controls[index].clone().expect("only such nodes are listed");
                let action = Action::Control(index, control, bodies);
                add(action, reads.into_iter().collect(), self.outputs(index).collect(), &mut live);
            }
            if number % 2 == 1 {
                let piece = Piece { is_in_a_loop, ..self.piece(nodes, &live)? };
                let reads = piece.inputs.iter().map(|input| input.value).collect();
                let writes = piece.outputs.iter().map(|output| output.0).collect();
                add(Action::Piece(Arc::new(piece)), reads, writes, &mut live);
            }
        }
        instructions.reverse();
        live.retain(|value| !own.contains(value));
        let left_over =
            inputs.iter().chain(&body.outputs).copied().filter(|it| own.contains(it)).collect();
        Ok((Block { inputs, instructions, outputs: body.outputs.clone(), left_over }, live))
    }

    /// The piece of these `nodes`, whose outputs are their results that are `live`.
    fn piece(&mut self, mut nodes: Vec<usize>, live: &BTreeSet<ValueId>) -> Result<Piece, Error> {
        nodes.sort_unstable();
        nodes.dedup();
        let results = BTreeSet::from_iter(nodes.iter().flat_map(|&node| self.outputs(node)));
        let (mut members, mut inputs) =
            (BTreeSet::from_iter(nodes.iter().copied()), BTreeSet::new());
        while let Some(node) = nodes.pop() {
            for (value, _) in self.origins.reads(node) {
                self.size += 1;
                match self.constant_nodes.get(&value) {
                    Some(&constant) => nodes.extend(members.insert(constant).then_some(constant)),
                    None if self.origins.of_values[value] == Origin::Constant => {}
                    None => inputs.extend((!results.contains(&value)).then_some(value)),
                }
            }
        }
        self.pieces += 1;
        if self.pieces > MAX_PIECES || self.size > MAX_SIZE {
            return Err(Error::model(format_args!(
                "the model's control flow cuts it into over {MAX_PIECES} graphs, or over {MAX_SIZE} operands"
            )));
        }
        let (nodes, mut needed_by) = (Vec::from_iter(members), HashMap::new());
        self.find_host_values(&nodes, &mut needed_by);
        let input = |value| {
            let needed_on_host_by =
                needed_by.get(&value).copied().or(self.origins.conditions[value]);
            PieceInput { value, needed_on_host_by, declared: None }
        };
        let inputs = Vec::from_iter(inputs.into_iter().map(input));
        let outputs = results
            .into_iter()
            .filter(|it| live.contains(it))
            .map(|it| (it, self.on_host.contains(&it)));
        let outputs = outputs.collect();
        self.on_host
            .extend(inputs.iter().filter(|it| it.needed_on_host_by.is_some()).map(|it| it.value));
        Ok(Piece { index: self.pieces - 1, nodes, inputs, outputs, ..Piece::default() })
    }

    /// Notes each value on whose elements the shapes of one of `nodes` depend, with that node.
    fn find_host_values(&self, nodes: &[usize], needed_by: &mut HashMap<ValueId, usize>) {
        for &index in nodes.iter().rev() {
            let (node, operator) =
                (&self.network.graph.nodes[index], self.network.operators[index]);
            for branch in &node.bodies {
                for (output, &value) in node.outputs.iter().zip(&branch.outputs) {
                    let reader = output.and_then(|it| needed_by.get(&it).copied());
                    needed_by.extend(reader.map(|reader| (value, reader)));
                }
                self.find_host_values(&branch.nodes, needed_by);
            }
            let of_outputs = self.outputs(index).find_map(|output| needed_by.get(&output).copied());
            for (position, &input) in node.inputs.iter().enumerate() {
                let direct = operator.on_host.contains(&position).then_some(index);
                let passed = of_outputs.filter(|_| operator.reads_elements_of(position));
                needed_by.extend(input.zip(direct.or(passed)));
            }
        }
    }
}
