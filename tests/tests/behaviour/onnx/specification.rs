//! Rare forms of common operators, and the refusal of unknown ones.

use gpulanes_onnx::{Array, Error, Model};
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::values::assert_close;
use gpulanes_tests::{Fixture, on_every_device};

use super::ones;

on_every_device!(
    an_old_batch_norm_with_more_outputs_is_training,
    a_transposed_convolution_may_be_padded_with_zeros,
    a_pool_may_exceed_its_input,
    one_side_of_a_pad_may_crop_the_other,
    an_empty_batch_is_resized_by_sizes,
    each_missing_operator_is_listed_once,
);

/// Runs `graph` on the numbers from one up, in this `shape`.
#[track_caller]
fn assert_gives(
    fixture: &Fixture,
    (graph, opset): (Graph, i64),
    shape: &[usize],
    expected: &[f32],
) {
    let graph = graph.input("x", FLOAT, &"? ".repeat(shape.len())).output("y");
    let model = Model::builder().parse(&fixture.with_lanes(1), graph.model(opset)).unwrap();
    let x =
        Array::new(Vec::from_iter((1..=shape.iter().product()).map(|it: usize| it as f32)), shape)
            .unwrap();
    let found = model.run([("x", x)]).wait().unwrap()[0].to_vec::<f32>().unwrap();
    assert_eq!(found.len(), expected.len(), "{found:?}");
    assert_close(&found, expected, 1e-5, shape);
}

fn an_old_batch_norm_with_more_outputs_is_training(fixture: &Fixture) {
    let norm = |outputs: &str| {
        let graph = Graph::default().floats("one", &[1], [1.0]).floats("zero", &[1], [0.0]);
        (graph.node(&format!("{outputs} = BatchNormalization x one zero zero one epsilon=0.0")), 9)
    };
    for shape in [&[2, 1][..], &[2]] {
        assert_gives(fixture, norm("y"), shape, &[1.0, 2.0]);
        assert_gives(fixture, norm("y a b c d"), shape, &[-1.0, 1.0]);
    }
    assert_gives(fixture, norm("a y b c d"), &[2, 1], &[0.15]);
    assert_gives(fixture, norm("a b c y d"), &[2, 1], &[1.5]);
}

fn a_transposed_convolution_may_be_padded_with_zeros(fixture: &Fixture) {
    for (settings, expected) in [
        ("strides=3 auto_pad=SAME_UPPER", &[0., 1., 0., 0., 2., 0., 0., 3., 0.][..]),
        ("strides=2 auto_pad=SAME_UPPER", &[0., 1., 0., 2., 0., 3.]),
        ("strides=2 auto_pad=SAME_LOWER", &[1., 0., 2., 0., 3., 0.]),
        ("output_shape=6", &[0., 1., 2., 3., 0., 0.]),
    ] {
        let graph = Graph::default()
            .floats("w", &[1, 1, 1], [1.0])
            .node(&format!("y = ConvTranspose x w {settings}"));
        assert_gives(fixture, (graph, 17), &[1, 1, 3], expected);
    }
}

fn a_pool_may_exceed_its_input(fixture: &Fixture) {
    for (node, expected) in [
        ("MaxPool x kernel_shape=3,2 strides=3,2", &[6.0, 8.0][..]),
        ("AveragePool x kernel_shape=3,2 strides=3,2", &[3.5, 5.5]),
        (
            "AveragePool x kernel_shape=3,2 strides=3,2 count_include_pad=1",
            &[7.0 / 3.0, 11.0 / 3.0],
        ),
        ("MaxPool x kernel_shape=3,2 strides=1,2", &[]),
    ] {
        assert_gives(
            fixture,
            (Graph::default().node(&format!("y = {node}")), 17),
            &[1, 1, 2, 4],
            expected,
        );
    }
    let node = "y = AveragePool x kernel_shape=3,2 strides=3,2 count_include_pad=1";
    assert_gives(fixture, (Graph::default().node(node), 19), &[1, 1, 2, 4], &[3.5, 5.5]);
}

fn one_side_of_a_pad_may_crop_the_other(fixture: &Fixture) {
    for (pads, expected) in [([-4, 3], &[9.0, 9.0][..]), ([3, -5], &[9.0]), ([-2, 1], &[3.0, 9.0])]
    {
        let graph = Graph::default()
            .ints("pads", &pads)
            .floats("nine", &[], [9.0])
            .node("y = Pad x pads nine");
        assert_gives(fixture, (graph, 17), &[3], expected);
    }
}

fn an_empty_batch_is_resized_by_sizes(fixture: &Fixture) {
    for mode in ["nearest", "linear"] {
        let graph =
            Graph::default().input("x", FLOAT, "n 1 2 2").ints("sizes", &[0, 1, 4, 3]).output("y");
        let graph = graph.node(&format!("y = Resize x _ _ sizes mode={mode}"));
        let model = Model::builder().parse(&fixture.with_lanes(1), graph.model(17)).unwrap();
        assert_eq!(
            model.run([("x", ones(&[0, 1, 2, 2]))]).wait().unwrap()[0].shape(),
            [0, 1, 4, 3]
        );
    }
}

fn each_missing_operator_is_listed_once(fixture: &Fixture) {
    let graph = Graph::default().input("v0", FLOAT, "1").node("y = Rare v300").output("y");
    let graph =
        (0..300).fold(graph, |graph, at| graph.node(&format!("v{} = Common v{at}", at + 1)));
    let Err(Error::Unsupported { items, .. }) =
        Model::builder().parse(&fixture.with_lanes(1), graph.model(17))
    else {
        panic!("the model is not refused");
    };
    let expected = [
        "the Common node that makes \"v1\": the operator is not supported (300 nodes)",
        "the Rare node that makes \"y\": the operator is not supported",
    ];
    assert_eq!(items, expected);
}
