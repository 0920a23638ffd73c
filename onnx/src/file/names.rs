//! Turns names into numbers, and inlines functions.

use std::collections::{HashMap, HashSet};

use super::functions::Functions;
use super::graph::{Body, Graph, Node, Unsupported, ValueId};
use super::proto::{self, is_onnx_domain};
use super::tensors::ExternalData;
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Error, Problem, Result, shortened, unsupported};
use crate::port::{Dimension, Port};

/// The limit on bodies and calls of functions inside each other, which also ends a function that calls itself.
const MAX_NESTING: usize = 32;

struct Resolver {
    resolved: Graph,
    external: ExternalData,
    functions: Functions,
    frame: Frame,
    nesting: usize,
}

/// What belongs to the model's own graph, or to one call of a function.
struct Frame {
    /// The names of the graph, and then those of each body that is being read. An input that a call leaves out
    /// has no value.
    scopes: Vec<HashMap<String, Option<ValueId>>>,
    opset: i64,
    /// What the names of nodes start with.
    prefix: String,
}

pub(super) fn resolve(
    mut graph: proto::Graph,
    opset: i64,
    functions: Vec<proto::Function>,
    external: ExternalData,
) -> Result<Graph, Error> {
    let frame = Frame { scopes: vec![HashMap::new()], opset, prefix: String::new() };
    let (resolved, functions) = (Graph { opset, ..Graph::default() }, Functions::new(functions));
    let mut resolver = Resolver { resolved, external, functions, frame, nesting: 0 };
    let optional = take_optional_inputs(&mut graph);
    let inputs = graph.inputs.iter().map(|input| resolver.port("input", input)).collect();
    let outputs =
        Vec::from_iter(graph.outputs.iter().map(|output| resolver.port("output", output)));
    let body = resolver.body(graph)?;
    if outputs.is_empty() {
        return Err(Error::model("the model has no outputs"));
    }
    let with_value = |info| Some((port(info).ok()?, resolver.find(&info.name, "").ok()??));
    let optional_inputs = optional.iter().filter_map(with_value).collect();
    Ok(Graph { inputs, outputs, optional_inputs, body, ..resolver.resolved })
}

/// Removes the inputs that have an initializer. Before IR version 4, that is every weight.
fn take_optional_inputs(graph: &mut proto::Graph) -> Vec<proto::ValueInfo> {
    let weights: HashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    graph.inputs.extract_if(.., |input| weights.contains(&input.name)).collect()
}

impl Resolver {
    /// Adds the constants and nodes of `graph` to the innermost scope.
    fn body(&mut self, graph: proto::Graph) -> Result<Body, Error> {
        let inputs = graph.inputs.iter().map(|input| self.define(&input.name));
        let inputs = inputs.collect::<Result<_, _>>()?;
        for tensor in graph.initializers {
            let (name, array) = (tensor.name.clone(), self.external.array(tensor));
            let value = self.define(&name)?;
            self.constant(format!("initializer {name:?}"), value, array)?;
        }
        for tensor in graph.sparse_initializers.into_iter().filter_map(|sparse| sparse.values) {
            let (label, value) =
                (format!("initializer {:?}", tensor.name), self.define(&tensor.name)?);
            self.constant(label, value, Err(unsupported!("sparse tensors are not supported")))?;
        }
        let mut nodes = Vec::new();
        self.nodes(graph.nodes, &mut nodes)?;
        let outputs = graph.outputs.iter().map(|output| self.require(&output.name, "an output"));
        let declared = graph.outputs.iter().map(|output| port(output).ok()).collect();
        let rank = |input| port(input).ok().and_then(|it| it.shape).map_or(0, |it| it.len());
        let input_ranks = graph.inputs.iter().map(rank).collect();
        Ok(Body {
            inputs,
            input_ranks,
            nodes,
            outputs: outputs.collect::<Result<_, _>>()?,
            declared,
        })
    }

    /// Adds `nodes` to the graph, and their indices to `body`.
    fn nodes(&mut self, nodes: Vec<proto::Node>, body: &mut Vec<usize>) -> Result<(), Error> {
        // Some tools write nodes out of order.
        for name in nodes.iter().flat_map(|node| &node.outputs).filter(|it| !it.is_empty()) {
            self.define(name)?;
        }
        nodes.into_iter().try_for_each(|node| self.node(node, body))
    }

    fn node(&mut self, stored: proto::Node, body: &mut Vec<usize>) -> Result<(), Error> {
        let mut node = self.without_attributes(&stored)?;
        let function = self.functions.instance(&stored).map_err(|it| refusal(&node.label, it))?;
        if let Some(function) = function {
            return self.nested(&node.label, |this| this.inline(&node, function, body));
        }
        if let ("Constant", &[Some(value)]) = (&*node.operator, &node.outputs[..]) {
            let array = self.external.constant_of(stored.attributes);
            return self.constant(node.label, value, array);
        }
        let (mut graphs, others): (Vec<_>, Vec<_>) =
            stored.attributes.into_iter().partition(|attribute| attribute.graph.is_some());
        let names: &[&str] = match &*node.operator {
            "If" => &["then_branch", "else_branch"],
            "Loop" | "Scan" => &["body"],
            _ => &[],
        };
        for &name in names {
            let graph = graphs.iter_mut().find(|it| it.name == name).and_then(|it| it.graph.take());
            let mut graph =
                graph.ok_or_else(|| Error::model(format_args!("{} has no {name}", node.label)))?;
            take_optional_inputs(&mut graph);
            self.frame.scopes.push(HashMap::new());
            node.bodies.push(self.nested(&node.label, |this| this.body(*graph))?);
            self.frame.scopes.pop();
        }
        match self.external.attributes(others) {
            Ok(attributes) => node.attributes = attributes,
            Err(problem) => node.problem = Some(problem),
        }
        self.push(node, body);
        Ok(())
    }

    fn without_attributes(&self, stored: &proto::Node) -> Result<Node, Error> {
        let operator = match is_onnx_domain(&stored.domain) {
            true => stored.operator.clone(),
            false => format!("{}.{}", stored.domain, stored.operator),
        };
        let mut names = [&stored.name].into_iter().chain(&stored.outputs);
        let name = names.find(|name| !name.is_empty()).map_or("", |name| name);
        let name = format!("{}{name}", self.frame.prefix);
        let relation = if stored.name.is_empty() && !name.is_empty() { " that makes" } else { "" };
        let label = shortened(&format!("the {operator} node{relation} {name:?}"));
        let values = |names: &[String]| -> Result<Vec<_>, Error> {
            let find =
                |name: &String| if name.is_empty() { Ok(None) } else { self.find(name, &label) };
            names.iter().map(find).collect()
        };
        let (inputs, outputs) = (values(&stored.inputs)?, values(&stored.outputs)?);
        let (opset, named_outputs) = (self.frame.opset, outputs.iter().flatten().count());
        Ok(Node { name, label, operator, opset, inputs, outputs, named_outputs, ..Node::default() })
    }

    /// Adds the nodes of `function` in place of `call`. Their names start with the call's.
    fn inline(
        &mut self,
        call: &Node,
        function: proto::Function,
        body: &mut Vec<usize>,
    ) -> Result<(), Error> {
        if call.inputs.len() > function.inputs.len() || call.outputs.len() > function.outputs.len()
        {
            let label = &call.label;
            return Err(Error::model(format_args!(
                "{label} has more inputs or outputs than its function"
            )));
        }
        let given = call.inputs.iter().copied().chain(std::iter::repeat(None));
        let frame = Frame {
            scopes: vec![function.inputs.into_iter().zip(given).collect()],
            opset: proto::onnx_version(&function.opsets).unwrap_or(call.opset),
            prefix: format!("{}/", shortened(&call.name)),
        };
        let caller = std::mem::replace(&mut self.frame, frame);
        self.nodes(function.nodes, body)?;
        for (name, &output) in
            function.outputs.iter().zip(&call.outputs).filter(|it| it.1.is_some())
        {
            let (inputs, outputs) = (vec![Some(self.require(name, &call.label)?)], vec![output]);
            let (name, label, operator) =
                (shortened(&call.name), call.label.clone(), "Identity".into());
            let node = Node { name, label, operator, inputs, outputs, ..Node::default() };
            self.push(Node { opset: call.opset, ..node }, body);
        }
        self.frame = caller;
        Ok(())
    }

    fn nested<T>(
        &mut self,
        label: &str,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.nesting == MAX_NESTING {
            return Err(Error::model(format_args!(
                "{label}: functions and their graphs are nested more than {MAX_NESTING} deep"
            )));
        }
        self.nesting += 1;
        read(self).inspect(|_| self.nesting -= 1)
    }

    fn push(&mut self, node: Node, body: &mut Vec<usize>) {
        body.push(self.resolved.nodes.len());
        self.resolved.nodes.push(node);
    }

    /// An invalid constant ends the load at once, while unsupported ones are listed together later.
    fn constant(
        &mut self,
        label: String,
        value: ValueId,
        array: Result<Array>,
    ) -> Result<(), Error> {
        match array {
            Ok(array) => drop(self.resolved.constants.insert(value, array)),
            Err(Problem::Unsupported(reason)) => {
                self.resolved.unsupported.push(Unsupported { value: Some(value), label, reason });
            }
            Err(problem) => return Err(refusal(&label, problem)),
        }
        Ok(())
    }

    fn port(&mut self, role: &str, info: &proto::ValueInfo) -> Port {
        port(info).unwrap_or_else(|problem| {
            let (label, reason) = (format!("{role} {:?}", info.name), problem.into_text());
            self.resolved.unsupported.push(Unsupported { value: None, label, reason });
            Port {
                name: info.name.clone(),
                element: ElementType::F32,
                shape: None,
                needed_on_host_by: None,
            }
        })
    }

    fn define(&mut self, name: &str) -> Result<ValueId, Error> {
        let (value, innermost) = (self.resolved.value_count, self.frame.scopes.len() - 1);
        self.resolved.value_count += 1;
        match self.frame.scopes[innermost].insert(name.into(), Some(value)) {
            None => Ok(value),
            Some(_) => Err(Error::model(format_args!("the model defines {name:?} twice"))),
        }
    }

    fn find(&self, name: &str, reader: &str) -> Result<Option<ValueId>, Error> {
        let found = self.frame.scopes.iter().rev().find_map(|scope| scope.get(name).copied());
        found.ok_or_else(|| undefined(name, reader))
    }

    fn require(&self, name: &str, reader: &str) -> Result<ValueId, Error> {
        self.find(name, reader)?.ok_or_else(|| undefined(name, reader))
    }
}

fn undefined(name: &str, reader: &str) -> Error {
    Error::model(format_args!("{reader} reads {name:?}, which nothing defines"))
}

fn refusal(label: &str, problem: Problem) -> Error {
    Error::model(format_args!("{label}: {}", problem.into_text()))
}

fn port(info: &proto::ValueInfo) -> Result<Port> {
    let tensor = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
    let tensor =
        tensor.ok_or_else(|| unsupported!("only tensors with a declared type are supported"))?;
    let dimension = |stored: &proto::Dimension| match (stored.value, &*stored.name) {
        (Some(extent @ 0..), _) => Dimension::Fixed(extent as usize),
        (_, "" | "?" | "-1" | "None") => Dimension::Any,
        (_, name) => Dimension::Named(name.into()),
    };
    Ok(Port {
        name: info.name.clone(),
        element: ElementType::from_code(tensor.element.into())?,
        shape: tensor.shape.as_ref().map(|shape| shape.dims.iter().map(dimension).collect()),
        needed_on_host_by: None,
    })
}
