//! A model's profile names the nodes of each task.

use gpulanes_onnx::Model;
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::{Fixture, on_every_device};

use super::{ones, refused};

on_every_device!(each_task_names_all_its_nodes);

fn each_task_names_all_its_nodes(fixture: &Fixture) {
    let graph = Graph::default().input("x", FLOAT, "1 8 4 4").output("y");
    let graph = graph.floats("w", &[8, 8, 1, 1], [0.25; 64]).floats("c", &[8], [0.5; 8]);
    let nodes = [
        "conv = Conv x w",
        "norm = BatchNormalization conv c c c c",
        "gate = Sigmoid norm",
        "\"*/\n} = Mul norm gate",
        "pool = GlobalMaxPool \"*/\n}",
        "flat = Flatten pool",
        "y = Softmax flat",
    ];
    let rt = fixture.with_lanes(2);
    let bytes = nodes.into_iter().fold(graph, Graph::node).model(17);
    let model = Model::builder().parse(&rt, bytes).unwrap();
    let profile = model.profile([("x", ones(&[1, 8, 4, 4]))]).wait().unwrap();
    let names = profile.iter().map(|it| Vec::from_iter(it.nodes.iter().map(|node| &*node.name)));
    let expected = [&["conv", "norm", "gate", "\"*/\n}"][..], &["pool"], &["y"]];
    assert_eq!(Vec::from_iter(names), expected);
    assert_eq!((&*profile[0].task.op, &*profile[0].nodes[2].operator), ("conv", "Sigmoid"));
    refused(model.profile([("x", ones(&[1]))]).wait(), "has the shape [1]");
}
