//! The random operators.

use gpulanes::DType;
use gpulanes_onnx::{Array, ElementType, Model};
use gpulanes_tests::onnx::{FLOAT, Graph};
use gpulanes_tests::{Fixture, batches, on_every_device};

use super::{first, ones};

on_every_device!(each_has_its_distribution, a_seed_gives_one_series_of_runs);

fn model(node: &str) -> Vec<u8> {
    Graph::default().input("x", FLOAT, "n 2").node(node).output("y").model(17)
}

fn each_has_its_distribution(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let x = Array::new([0.0, 3f32.ln()].repeat(10_000), [10_000, 2]).unwrap();
    for (node, mean, variance) in [
        ("y = RandomNormal shape=20000 mean=3.0 scale=2.0", 3.0, 4.0),
        ("y = RandomNormalLike x", 0.0, 1.0),
        ("y = RandomUniform shape=100,200 low=-1.0 high=5.0", 2.0, 3.0),
        ("y = RandomUniformLike x dtype=11", 0.5, 1.0 / 12.0),
        ("y = Bernoulli x", 0.5, 0.25),
        ("y = Multinomial x sample_size=2", 0.75, 0.1875),
    ] {
        let model = Model::builder()
            .dtype(DType::F16)
            .parse(&rt, model(&format!("{node} seed=1.0")))
            .unwrap();
        let y = model.run([("x", &x)]).wait().unwrap()[0]
            .cast(ElementType::F64)
            .to_vec::<f64>()
            .unwrap();
        let moment = |power| y.iter().map(|it| (it - mean).powi(power)).sum::<f64>() / 20_000.0;
        assert!(
            moment(1).powi(2) < 1e-3 * variance && (moment(2) / variance - 1.0).abs() < 0.05,
            "{node}"
        );
    }
}

fn a_seed_gives_one_series_of_runs(fixture: &Fixture) {
    let (rt, x) = (fixture.with_lanes(2), || vec![("x", ones(&[8, 2]))]);
    let series = |node| {
        let model = Model::builder().parse(&rt, model(node)).unwrap();
        [(); 6].map(|()| first::<f32>(model.run(x())))
    };
    let (seeded, unseeded) = ("y = RandomNormalLike x seed=7.0", "y = RandomNormalLike x");
    let expected = series(seeded);
    assert!(expected == series(seeded) && expected[0] != expected[1]);
    assert!(
        expected[0] != series("y = RandomNormalLike x seed=8.0")[0]
            && series(unseeded) != series(unseeded)
    );

    let batched = batches::of(3, Model::builder()).parse(&rt, model(seeded)).unwrap();
    let second_batch = batches::all(batches::from_host(&batched, &[x(), x(), x()]));
    assert_eq!(
        Vec::from_iter(second_batch.iter().map(|it| it[0].to_vec::<f32>().unwrap())),
        expected[3..]
    );
}
