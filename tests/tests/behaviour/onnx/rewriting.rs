//! Checks a rewrite: which tasks it leaves, and that it changes no value.

use std::collections::BTreeSet;

use gpulanes::{DType, Runtime};
use gpulanes_onnx::{Array, Model};
use gpulanes_tests::Fixture;
use gpulanes_tests::onnx::{FLOAT, Graph};

/// Numbers between `-scale` and `scale` that follow no pattern of a tensor's axes.
pub(super) fn numbers(len: usize, scale: f32) -> impl Iterator<Item = f32> {
    (0..len).map(move |index| scale * ((index * index + len) as f32).sin())
}

/// A model with the input `x` and the output `y`.
pub(super) struct Case<'a> {
    shape: &'a [usize],
    nodes: Vec<&'a str>,
}

impl<'a> Case<'a> {
    /// `nodes` has semicolons between its nodes. Their constants are written in place: `#0.5` is a float,
    /// `[1,2]` is a list of integers, and `w:4x2` is a weight of that shape, whose letter sets it apart
    /// from others.
    pub(super) fn new(shape: &'a [usize], nodes: &'a str) -> Self {
        Self { shape, nodes: nodes.split(';').map(str::trim).collect() }
    }

    fn graph(&self) -> Graph {
        let shape = Vec::from_iter(self.shape.iter().map(usize::to_string)).join(" ");
        let words = BTreeSet::from_iter(self.nodes.iter().flat_map(|node| node.split_whitespace()));
        let integers = |list: &str, separator| {
            Vec::from_iter(list.split(separator).map(|it| it.parse::<i64>().unwrap()))
        };
        let add_constant =
            |graph: Graph, word: &str| match (word.as_bytes()[0], word.split_once(':')) {
                (b'#', _) => graph.floats(word, &[], [word[1..].parse().unwrap()]),
                (b'[', _) => graph.ints(word, &integers(&word[1..word.len() - 1], ',')),
                (letter, Some((_, shape))) => {
                    let shape = integers(shape, 'x');
                    let len = shape.iter().product::<i64>() as usize;
                    let scale = (shape[0] as f32 / len as f32).sqrt();
                    graph.floats(word, &shape, numbers(len + letter as usize, scale).take(len))
                }
                _ => graph,
            };
        let graph =
            words.into_iter().fold(Graph::default().input("x", FLOAT, &shape), add_constant);
        self.nodes.iter().fold(graph, |graph, node| graph.node(node)).output("y")
    }

    fn input(&self) -> [(&str, Array); 1] {
        let elements = Vec::from_iter(numbers(self.shape.iter().product(), 1.0));
        [("x", Array::new(elements, self.shape).unwrap())]
    }

    fn run(&self, model: &Model) -> Vec<f32> {
        model.run(self.input()).wait().unwrap()[0].to_vec().unwrap()
    }

    /// The values in `f32` when every node's result is an output, so that no layer takes over its reader.
    pub(super) fn values_node_by_node(&self, rt: &Runtime) -> Vec<f32> {
        let results =
            self.nodes.iter().flat_map(|node| node.split(" = ").next().unwrap().split(' '));
        let graph = results.filter(|&name| name != "y").fold(self.graph(), Graph::output);
        self.run(&Model::builder().parse(rt, graph.model(18)).unwrap())
    }

    /// Checks the values against [`Self::values_node_by_node`], and the ops of the tasks against `ops`.
    /// Tasks that only convert the input or the output are left out.
    #[track_caller]
    pub(super) fn check(&self, fixture: &Fixture, dtype: DType, ops: &str) {
        self.check_against(self, fixture, dtype, ops);
    }

    /// Like [`Self::check`], but takes the values from another model.
    #[track_caller]
    pub(super) fn check_against(
        &self,
        reference: &Case,
        fixture: &Fixture,
        dtype: DType,
        ops: &str,
    ) {
        let (rt, name) = (fixture.with_lanes(2), self.nodes.join("; "));
        let model = Model::builder().dtype(dtype).parse(&rt, self.graph().model(18)).unwrap();
        let (found, expected) = (self.run(&model), reference.values_node_by_node(&rt));
        let largest = expected.iter().fold(0f32, |largest, it| largest.max(it.abs()));
        let tolerance = largest * if dtype == DType::F32 { 1e-4 } else { 1e-2 };
        assert_eq!(found.len(), expected.len(), "{name}");
        for (found, expected) in found.iter().zip(&expected) {
            assert!(
                (found - expected).abs() <= tolerance,
                "{name} in {dtype}: {found} is not {expected}"
            );
        }
        let profile = model.profile(self.input()).wait().unwrap();
        let tasks = profile.iter().filter(|task| !task.nodes.is_empty());
        assert_eq!(
            Vec::from_iter(tasks.map(|it| &*it.task.op)).join(" "),
            ops,
            "{name} in {dtype}"
        );
    }
}
