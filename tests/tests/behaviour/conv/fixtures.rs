//! Values agree with PyTorch's, which `fixtures/convs.py` recorded, in every dtype, placement and
//! write mode, eagerly and in a graph.

use std::collections::HashMap;

use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::values::{FLOATS, Placement};
use gpulanes_tests::{Fixture, on_every_device};
use serde::Deserialize;

use super::{Failures, Window, windowed};

on_every_device!(every_fixture_agrees);

/// The file stores each value multiplied by this.
const UNIT: f32 = 256.0;

#[derive(Deserialize)]
struct Reference {
    op: Family,
    #[serde(default)]
    window: Window,
    #[serde(default)]
    output_padding: Vec<usize>,
    tensors: HashMap<String, Array>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Conv,
    Transposed,
    Linear,
}

#[derive(Deserialize)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    New,
    Overwrite,
    Accumulate,
}

#[derive(Clone, Copy, Debug)]
struct Variant {
    dtype: DType,
    /// The placement of the filter. `others` is that of all other operands.
    filter: Placement,
    others: Placement,
    mode: Mode,
}

fn every_fixture_agrees(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().lanes(2).poison_memory(true));
    let mut failures = Failures::default();
    for (line, text) in (1..).zip(include_str!("../../../fixtures/convs.jsonl").lines()) {
        let reference: Reference = serde_json::from_str(text).unwrap();
        let results = if reference.op == Family::Conv { &["y", "dx", "dw"][..] } else { &["y"] };
        for variant in variants(line) {
            for (name, recorded) in results.iter().flat_map(|name| [(name, false), (name, true)]) {
                let Array { shape, values } = &reference.tensors[*name];
                let held = if variant.mode == Mode::Accumulate { 0.5 } else { 0.0 };
                let expected = Vec::from_iter(values.iter().map(|value| value / UNIT + held));
                let found = reference.run(rt, name, variant, recorded);
                failures.compare(found, shape, &expected, (line, name, variant, recorded));
            }
        }
    }
    failures.assert_none();
}

/// Every dtype in both layouts, and in one unusual placement that changes from line to line.
fn variants(line: usize) -> impl Iterator<Item = Variant> {
    FLOATS.into_iter().zip(line..).flat_map(|(dtype, turn)| {
        let [row_major, channels_last] =
            [Layout::RowMajor, Layout::ChannelsLast].map(Placement::Whole);
        let irregular = (Placement::ALL[turn / 2 % 6], Placement::ALL[2 + turn % 4]);
        let placements = [(row_major, row_major), (channels_last, channels_last), irregular];
        placements.into_iter().zip(turn..).map(move |((filter, others), turn)| {
            let mode = [Mode::New, Mode::Overwrite, Mode::Accumulate][turn % 3];
            Variant { dtype, filter, others, mode }
        })
    })
}

impl Reference {
    fn run(
        &self,
        rt: &Runtime,
        result: &str,
        variant: Variant,
        recorded: bool,
    ) -> Result<Tensor, Error> {
        let place = |name: &str, shape: &[usize], values: &[f32]| {
            let placement = if name.ends_with('w') { variant.filter } else { variant.others };
            placement.place(rt, variant.dtype, shape, values)
        };
        let input = |name: &str| {
            let Array { shape, values } = self.tensors.get(name)?;
            let values = Vec::from_iter(values.iter().map(|value| value / UNIT));
            Some(place(name, shape, &values).tensor)
        };
        let Array { shape, values } = &self.tensors[result];
        let held = if variant.mode == Mode::Accumulate { 0.5 } else { f32::NAN };
        let output = place(result, shape, &vec![held; values.len()]);
        let submit =
            |scope: &Scope| self.submit(scope, result, &input, variant.mode, &output.tensor);
        let found = if recorded {
            let recording = rt.record();
            let found = submit(&recording)?;
            let graph = recording.finish([&found]).submit()?;
            rt.replay(&graph, []).submit()?.remove(0)
        } else {
            submit(rt)?
        };
        if variant.mode == Mode::New {
            return Ok(found);
        }
        found.ready().wait()?;
        // This checks the canaries.
        output.read();
        Ok(output.tensor)
    }

    fn submit(
        &self,
        scope: &Scope,
        result: &str,
        input: &dyn Fn(&str) -> Option<Tensor>,
        mode: Mode,
        output: &Tensor,
    ) -> Result<Tensor, Error> {
        macro_rules! submit {
            ($builder:expr) => {
                match (mode, $builder) {
                    (Mode::New, builder) => builder.submit(),
                    (Mode::Overwrite, builder) => builder.overwrite(output).submit(),
                    (Mode::Accumulate, builder) => builder.accumulate(output).submit(),
                }
            };
        }
        let (get, window) = (|name| input(name).unwrap(), &self.window);
        match (self.op, result) {
            (Family::Conv, "dx") => {
                let gradient = scope.conv_backward_data(&get("dy"), &get("w"), output.shape());
                submit!(windowed!(gradient, window))
            }
            (Family::Conv, "dw") => {
                let gradient = scope.conv_backward_filter(&get("x"), &get("dy"), output.shape());
                submit!(windowed!(gradient, window))
            }
            (Family::Conv, _) => {
                submit!(windowed!(scope.conv(&get("x"), &get("w")).bias(&get("bias")), window))
            }
            (Family::Transposed, _) => {
                let conv = scope.conv_transpose(&get("x"), &get("w")).bias(&get("bias"));
                submit!(windowed!(conv.output_padding(&self.output_padding), window))
            }
            (Family::Linear, _) => {
                let linear = scope.linear(&get("x"), &get("w"));
                submit!(input("bias").iter().fold(linear, |linear, bias| linear.bias(bias)))
            }
        }
    }
}
