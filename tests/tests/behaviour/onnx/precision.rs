//! 16-bit runs of models that go wrong if every value is rounded. The program's tests check that
//! ordinary models keep nothing in `f32`.

use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::{Array, ElementType, Model};
use gpulanes_tests::onnx::{FLOAT, Graph, INT64};
use gpulanes_tests::{Fixture, on_every_device};

use super::refused;

on_every_device!(
    what_overflows_stays_in_f32,
    what_underflows_stays_in_f32,
    masked_rows_are_as_in_f32,
    lengths_and_counts_are_exact,
    what_magnifies_rounding_stays_in_f32,
    a_spectrogram_is_right_for_loud_and_quiet_signals,
    a_pinned_node_stays_in_f32_and_a_mismatch_names_it,
    declared_16_bit_layers_leave_all_types_alone,
);

type Inputs = Vec<(&'static str, Array)>;

fn cpu() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).build().unwrap()
}

fn row(values: &[f32]) -> Array {
    Array::new(values, [1, values.len()]).unwrap()
}

/// A model with the output `y`. A word such as `1e-9` is a constant, `eye` is a 4×4 identity matrix,
/// and `eye*1e6` is a multiple of it.
fn graph(nodes: &str, inputs: &Inputs) -> Graph {
    let mut graph = Graph::default().output("y").ints("first", &[0]).ints("last", &[-1]);
    for (name, array) in inputs {
        let element = if array.element_type() == ElementType::I64 { INT64 } else { FLOAT };
        let shape = Vec::from_iter(array.shape().iter().map(usize::to_string)).join(" ");
        graph = graph.input(name, element, &shape);
    }
    for word in std::collections::BTreeSet::from_iter(nodes.split([' ', ';'])) {
        if let Ok(number) = word.parse() {
            graph = graph.floats(word, &[], [number]);
        } else if let Some(factor) = word.strip_prefix("eye") {
            let factor = factor.strip_prefix('*').map_or(1.0, |it| it.parse().unwrap());
            let matrix = (0..16).map(|index| if index % 5 == 0 { factor } else { 0.0 });
            graph = graph.floats(word, &[4, 4], matrix);
        }
    }
    nodes.split("; ").fold(graph, Graph::node)
}

fn run(model: &Model, inputs: &Inputs) -> Vec<f32> {
    model.run(inputs.clone()).wait().unwrap()[0].to_vec().unwrap()
}

/// Asserts that each element is that of an `f32` run, within `roundings` of the 16-bit type, and
/// returns the `f32` run's output.
#[track_caller]
fn assert_graph(
    rt: &Runtime,
    what: &str,
    graph: Graph,
    inputs: &Inputs,
    roundings: f32,
) -> Vec<f32> {
    let (bytes, cpu) = (graph.model(17), cpu());
    let expected = run(&Model::builder().parse(&cpu, bytes.clone()).unwrap(), inputs);
    assert!(expected.iter().all(|it| it.is_finite()), "{what} gives {expected:?} in f32");
    for (dtype, rounding) in [(DType::F16, 1.0 / 2048.0), (DType::BF16, 1.0 / 256.0)] {
        let found = run(&Model::builder().dtype(dtype).parse(rt, bytes.clone()).unwrap(), inputs);
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= roundings * rounding * b.abs();
        assert!(
            found.iter().zip(&expected).all(is_close),
            "{what} in {dtype}: {found:?}, not {expected:?}"
        );
    }
    expected
}

/// `nodes` make `b` from `a`, which is `x`. They run alone and between two layers. A transpose after
/// each node keeps the next from being fused with it, so that every value is also tried stored.
#[track_caller]
fn assert_right(rt: &Runtime, nodes: &str, inputs: &Inputs, roundings: f32) -> Vec<f32> {
    let stored = nodes.split("; ").map(|node| {
        let (name, call) = node.split_once(" = ").unwrap();
        format!("{name}1 = {call}; {name}2 = Transpose {name}1; {name} = Transpose {name}2")
    });
    let stored = Vec::from_iter(stored).join("; ");
    let variants = [
        format!("a = MatMul x eye; {stored}; y = MatMul b eye"),
        format!("a = MatMul x eye; {nodes}; y = MatMul b eye"),
        format!("a = Identity x; {stored}; y = Identity b"),
        format!("a = Identity x; {nodes}; y = Identity b"),
    ];
    let check = |nodes: String| assert_graph(rt, &nodes, graph(&nodes, inputs), inputs, roundings);
    let [.., alone] = variants.map(check);
    alone
}

fn what_overflows_stays_in_f32(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), vec![("x", row(&[800.0, -4.0, 16.0, 44.0]))]);
    let cases = [
        "m = ReduceMean a axes=1; d = Sub a m; p = Pow d 2; v = ReduceMean p axes=1; \
         e = Add v 1e-5; s = Sqrt e; b = Div d s",
        "p = Mul a a; v = ReduceMean p axes=1; e = Add v 1e-6; r = Pow e -0.5; b = Mul a r",
        "n = ReduceL2 a axes=1; c = Max n 1e-12; b = Div a c",
        "r = Relu a; p = Mul r a; b = MatMul p eye",
        "r = Abs a; p = Pow r 3; m = MatMul p eye; b = Pow m 0.25",
        "t = Transpose a; g = MatMul t a; b = ReduceSum g first",
        "s = Div a 32; e = Exp s; t = ReduceSum e last; d = Div e t; b = Add d 1",
        "l = Mul a 1e5; m = MatMul l eye; b = Div m 1e5",
        "m = MatMul a eye*1e6; r = Relu m; b = MatMul r eye*1e-6",
        "s = Div a 8; m = MatMul s eye*512; n = MatMul m eye*512; b = Div n 1e6",
        "s = Mul a -0.015625; g = Sigmoid s; b = Div a g",
    ];
    for nodes in cases {
        assert_right(&rt, nodes, &x, 8.0);
    }
    let cosine = "a = MatMul x eye; b = MatMul x eye*2; p = Mul a b; d = ReduceSum p last; \
                  m = ReduceL2 a axes=1; n = ReduceL2 b axes=1; l = Mul m n; y = Div d l";
    assert_graph(&rt, cosine, graph(cosine, &x), &x, 2.0);
    let long = vec![("x", Array::new(vec![96f32; 4096], [1024, 4]).unwrap())];
    let nodes = "a = MatMul x eye; s = ReduceSum a first; y = Div s 1024";
    assert_eq!(assert_graph(&rt, nodes, graph(nodes, &long), &long, 0.0), [96.0; 4]);
    let linear_attention = "a = MatMul x eye; e = Elu a; k = Add e 1; t = Transpose k; \
        v = MatMul x eye*2; m = MatMul t v; y = Div m 1e6";
    assert_graph(&rt, linear_attention, graph(linear_attention, &long), &long, 2.0);
    let cosines = "a = MatMul x eye; b = MatMul x eye*2; t = Transpose b; d = MatMul a t; \
        m = ReduceL2 a axes=1; n = ReduceL2 b axes=1; l = Mul m n; y = Div d l";
    assert_graph(&rt, cosines, graph(cosines, &x), &x, 2.0);
}

fn what_underflows_stays_in_f32(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), vec![("x", row(&[0.0, 20.0, -2.0, -8.0]))]);
    let logarithms = assert_right(&rt, "p = Softmax a; l = Log p; b = Sub l 1", &x, 4.0);
    assert_eq!(logarithms[0], -21.0);
    let cases = [
        "n = Neg a; s = Sigmoid n; b = Log s",
        "n = Neg a; s = Softplus n; b = Log s",
        "p = Softmax a; m = MatMul p eye; l = Log m; b = Sub l 1",
        "p = Softmax a; r = Sqrt p; b = Add r 1e-4",
        "r = Relu a; c = Max r 1e-12; b = Log c",
        "z = Mul a 0; n = ReduceL1 z axes=1; e = Add n 1e-12; b = Div z e",
        "t = Mul a 1e-9; m = MatMul t eye; b = Mul m 1e9",
        "m = MatMul a eye*1e-9; b = Mul m 1e9",
        "p = Softmax a; q = Mul p p; l = Log q; b = Sub l 1",
        "p = Softmax a; b = Mul p 1e9",
        "p = Softmax a; g = Greater p 1e-9; b = Cast g to=1",
    ];
    for nodes in cases {
        assert_right(&rt, nodes, &x, 4.0);
    }
    let masked = vec![x[0].clone(), ("keep", row(&[1.0, 0.0, 1.0, 1.0]))];
    assert_right(
        &rt,
        "p = Softmax a; m = Mul p keep; s = ReduceSum m last; b = Div m s",
        &masked,
        4.0,
    );
    let saturated = vec![("x", row(&[9.0, 10.0, 14.0, 11.0]))];
    let best = "a = MatMul x eye; s = Sigmoid a; i = ArgMax s axis=1; y = Cast i to=1";
    assert_eq!(assert_graph(&rt, best, graph(best, &saturated), &saturated, 0.0), [2.0]);
}

fn masked_rows_are_as_in_f32(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let scores = ("x", Array::new([1f32, 2.0, 3.0, 0.5].repeat(2), [2, 4]).unwrap());
    for is_masked in [[1, 1, 1, 1], [0, 1, 0, 1]] {
        let inputs = vec![
            scores.clone(),
            ("mask", row(&is_masked.map(|it| it as f32 * -1e9))),
            ("flags", Array::new(is_masked.map(i64::from), [1, 4]).unwrap()),
        ];
        let cases = [
            "s = Add a mask; b = Softmax s",
            "f = Cast flags to=1; m = Mul f -3.4028234e38; s = Add m a; b = Softmax s",
            "f = Cast flags to=1; m = Mul f 1e9; s = Sub a m; b = Softmax s",
            "f = Cast flags to=9; s = Where f -1e9 a; b = Softmax s",
            "f = Cast flags to=9; w = Where f -1e9 a; s = Add w mask; b = Softmax s",
        ];
        for nodes in cases {
            let weights = assert_right(&rt, nodes, &inputs, 4.0);
            assert_eq!(weights[1], if is_masked[0] == 1 { 0.25 } else { 0.0 }, "{nodes}");
        }
        // This mask leaves a row's scores their digits in `f32`, though not in 16 bits.
        let nodes = "f = Cast flags to=1; m = Mul f -1e4; s = Add a m; b = Softmax s";
        assert_right(&rt, nodes, &inputs, 4.0);
        assert_right(&rt, &nodes.replace("-1e4", "-1000"), &inputs, 4.0);
        // Only keys that the finite mask hides are left by the infinite one.
        let nodes = "f = Cast flags to=9; w = Where f a -inf; s = Add w mask; b = Softmax s";
        assert_right(&rt, nodes, &inputs, 4.0);
        assert_eq!(assert_right(&rt, "s = Add a -1e9; b = Softmax s", &inputs, 0.0), [0.25; 8]);
    }
}

fn lengths_and_counts_are_exact(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let inputs = vec![
        ("length", Array::new([160_001i64], [1]).unwrap()),
        ("time", row(&[160_001.0])),
        ("x", Array::new(vec![1f32; 3001 * 4], [3001, 4]).unwrap()),
    ];
    let cases = [
        ("f = Cast length to=1; d = Div f 160; r = Floor d; y = Cast r to=7", 1000.0),
        ("d = Div time 160; t = Transpose d; y = Ceil t", 1001.0),
        ("f = Cast length to=1; y = Mod f 160 fmod=1", 1.0),
        ("a = MatMul x eye; p = Greater a 0; f = Cast p to=1; y = ReduceSum f first", 3001.0),
        ("p = Greater x 0; f = Cast p to=1; t = Transpose f; y = MatMul t f", 3001.0),
    ];
    for (nodes, expected) in cases {
        assert_eq!(assert_graph(&rt, nodes, graph(nodes, &inputs), &inputs, 0.0)[0], expected);
    }
}

fn what_magnifies_rounding_stays_in_f32(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), vec![("x", row(&[100.0, 101.0, 103.0, 101.0]))]);
    let cases = [
        "m = ReduceMean a axes=1; p = Mul a a; q = ReduceMean p axes=1; n = Mul m m; \
         v = Sub q n; b = Mul a v",
        "m = ReduceMean a axes=1; p = Mul a a; q = ReduceMean p axes=1; n = Mul m m; o = Neg n; \
         v = Add q o; b = Mul a v",
        "s = Mul a 17.3; b = Sin s",
        "s = Mul a 0.99999; f = Floor s; b = Sub f 98",
        "s = Mul a 7.7737; b = Mod s 1 fmod=1",
        "s = Add a 9000.5; b = Sub s 9100",
        "s = Mul a 0.1; g = Sigmoid s; c = Sub 1 g; b = Log c",
    ];
    for nodes in cases {
        assert_right(&rt, nodes, &x, 8.0);
    }
}

fn a_spectrogram_is_right_for_loud_and_quiet_signals(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let wave = |bin: usize, at: usize| (bin * at) as f32 * std::f32::consts::TAU / 32.0;
    let basis = |part: fn(f32) -> f32| (0..8 * 32).map(move |it| part(wave(1 + it / 32, it % 32)));
    let energies = ["e = Add p q", "s = Add p q; e = Sqrt s"];
    for (energy, loudness) in energies.into_iter().flat_map(|it| [(it, 30000.0), (it, 1e-4)]) {
        // Every bin has a tone, and all but one are 80 dB down.
        let tones =
            |at| wave(2, at).sin() + (1..9).map(|it| 1e-4 * wave(it, at).cos()).sum::<f32>();
        let signal = Vec::from_iter((0..64).map(|at| loudness * tones(at)));
        let inputs = vec![("x", Array::new(signal, [1, 1, 64]).unwrap())];
        let nodes = format!(
            "re = Conv x cos strides=8; im = Conv x sin strides=8; p = Pow re 2; q = Mul im im; \
             {energy}; m = Conv e bands; c = Max m 1e-20; y = Log c"
        );
        let bands = (0..64).map(|index| if index % 9 == 0 { 0.5 } else { 0.0 });
        let graph = graph(&nodes, &inputs).floats("bands", &[8, 8, 1], bands);
        let graph = graph.floats("cos", &[8, 1, 32], basis(f32::cos));
        assert_graph(&rt, &nodes, graph.floats("sin", &[8, 1, 32], basis(f32::sin)), &inputs, 8.0);
    }
}

fn a_pinned_node_stays_in_f32_and_a_mismatch_names_it(fixture: &Fixture) {
    let (rt, cpu, x) = (fixture.with_lanes(2), cpu(), vec![("x", row(&[4096.0, 1.0, 2.0, 3.0]))]);
    // More nodes come before the overflow than one run of the search returns.
    let chain = (0..1100).map(|index| format!("n{} = Neg n{index}; ", index + 1));
    let nodes = format!(
        "n0 = MatMul x eye; {}big = MatMul n1100 eye*32; y = MatMul big eye*0.125",
        String::from_iter(chain)
    );
    let bytes = graph(&nodes, &x).model(17);
    let load = |pins: &[&str]| {
        let builder = Model::builder().dtype(DType::F16);
        pins.iter().fold(builder, |builder, &pin| builder.keep_f32(pin)).parse(&rt, bytes.clone())
    };
    let reference = Model::builder().parse(&cpu, bytes.clone()).unwrap();
    let agree = |a: &Array, b: &Array| a.cast(b.element_type()).as_bytes() == b.as_bytes();
    let search = |model: &Model| model.first_mismatch(&reference, x.clone(), agree).wait();
    for (pins, expected) in [(&[][..], Some("big")), (&["big"], Some("y")), (&["big", "y"], None)] {
        let model = load(pins).unwrap();
        assert_eq!(search(&model).unwrap().map(|node| node.name).as_deref(), expected);
        assert_eq!(run(&model, &x) == [16384.0, 4.0, 8.0, 12.0], expected.is_none());
    }
    refused(load(&["big", "bog"]), r#""bog" cannot be kept in f32"#);
    let other = Model::builder().parse(&rt, graph("y = Neg x", &x).model(17)).unwrap();
    refused(search(&other), "other nodes");
}

fn declared_16_bit_layers_leave_all_types_alone(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), vec![("x", row(&[2049.0, 1.0, 2.0, 3.0]))]);
    let nodes = "h = Cast x to=10; w = Cast eye to=10; a = MatMul h w; f = Cast a to=1; \
                 s = Add f 0.125; y = MatMul s eye";
    assert_eq!(assert_graph(&rt, nodes, graph(nodes, &x), &x, 0.0)[0], 2048.125);
}
