//! Models on integers.

use gpulanes::DType;
use gpulanes_onnx::Model;
use gpulanes_tests::onnx::{BOOL, FLOAT, Graph, INT32, INT64, UINT8, UINT64};
use gpulanes_tests::{Fixture, on_every_device};

use super::{first, list};

on_every_device!(
    arithmetic_is_exact_on_the_device_and_on_the_host,
    a_comparison_of_large_integers_stays_exact_among_floats,
    floats_are_rounded_before_they_become_integers,
    tensors_may_have_either_dtype,
);

fn arithmetic_is_exact_on_the_device_and_on_the_host(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let cases: [(&[&str], [i64; 2], i64); 8] = [
        (&["p = Mul a b", "y = Mod p thousand"], [123_456_789, 2_654_435_761], 429),
        (&["y = Pow a b"], [2, 51], 1 << 51),
        (&["y = Pow a b"], [3, 39], 4_052_555_153_018_976_267),
        (&["q = Div a b", "y = Mul q b"], [i64::MAX, 10], i64::MAX - 7),
        (&["y = Mod a b"], [i64::MIN + 1, 10], 3),
        (&["c = Concat a b axis=0", "y = ReduceMin c"], [i64::MAX, i64::MAX - 1], i64::MAX - 1),
        (&["n = Cast a to=6", "w = Cast n to=7", "y = Add w b"], [(1 << 60) + 5, 1], 6),
        (
            &["u = Cast a to=13", "v = Cast b to=13", "q = Div u v", "y = Cast q to=7"],
            [-1, 2],
            i64::MAX,
        ),
    ];
    for (nodes, [a, b], expected) in cases {
        let graph = Graph::default().int("thousand", 1000).typed_output("y", INT64);
        let graph = nodes.iter().fold(graph, |graph, node| graph.node(node));
        let graph =
            graph.input("a", INT64, "1").input("b", INT64, "1").ints("a", &[a]).ints("b", &[b]);
        let model = Model::builder().parse(&rt, graph.model(17)).unwrap();
        for inputs in [vec![], vec![("a", list(&[a])), ("b", list(&[b]))]] {
            assert_eq!(first::<i64>(model.run(inputs)), [expected], "{nodes:?}");
        }
    }
}

fn a_comparison_of_large_integers_stays_exact_among_floats(fixture: &Fixture) {
    let graph = Graph::default()
        .input("a", UINT64, "2")
        .input("b", UINT64, "2")
        .input("x", FLOAT, "2")
        .output("y");
    let graph = graph.node("less = Less a b").node("n = Neg x").node("y = Where less x n");
    let model =
        Model::builder().dtype(DType::F16).parse(&fixture.with_lanes(1), graph.model(17)).unwrap();
    let inputs = [
        ("a", list(&[u64::MAX - 1, u64::MAX])),
        ("b", list(&[u64::MAX; 2])),
        ("x", list(&[1f32; 2])),
    ];
    assert_eq!(first::<f32>(model.run(inputs)), [1.0, -1.0]);
}

fn floats_are_rounded_before_they_become_integers(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let cases: [(&[&str], _); 5] = [
        (&["p = Mul x seven_tenths", "w = Floor p", "y = Cast w to=7"], [7, 14]),
        (&["p = Mul x tenth", "w = Ceil p", "y = Cast w to=7"], [1, 2]),
        (&["q = Div x tenth", "y = Cast q to=7"], [100, 200]),
        (
            &["p = Mul x seven_tenths", "w = Round p", "same = Equal p w", "y = Cast same to=7"],
            [1, 1],
        ),
        (
            &[
                "p = Mul x seven_tenths",
                "f = Floor p",
                "no = Less i i",
                "w = Where no x f",
                "y = Cast w to=7",
            ],
            [7, 14],
        ),
    ];
    for (nodes, expected) in cases {
        let graph =
            Graph::default().input("x", FLOAT, "2").input("i", INT32, "2").typed_output("y", INT64);
        let graph = graph.floats("tenth", &[], [0.1]).floats("seven_tenths", &[], [0.7]);
        let model = nodes.iter().fold(graph, |graph, node| graph.node(node)).model(17);
        let model = Model::builder().parse(&rt, model).unwrap();
        assert_eq!(
            first::<i64>(model.run([("x", list(&[10f32, 20.0])), ("i", list(&[0i32; 2]))])),
            expected,
            "{nodes:?}"
        );
    }
}

fn tensors_may_have_either_dtype(fixture: &Fixture) {
    let (rt, graph) = (fixture.with_lanes(1), Graph::default().input("x", UINT8, "2"));
    let graph = graph.node("sum = Add x x").node("y = Cast sum to=6").node("z = Less sum x");
    let model = graph.typed_output("y", INT32).typed_output("z", BOOL).model(17);
    let model = Model::builder().parse(&rt, model).unwrap();
    for x in [rt.upload([3u8, 200], [2]), rt.upload([3i64, 200], [2])] {
        let outputs = model.run_on_device([("x", x.unwrap())]).wait().unwrap();
        assert_eq!(
            Vec::from_iter(outputs.iter().map(|it| it.read::<i64>().wait().unwrap())),
            [[6, 144], [0, 1]]
        );
    }
}
