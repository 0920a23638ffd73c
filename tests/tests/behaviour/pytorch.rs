//! Values agree with PyTorch's, which `fixtures/make.py` recorded.

use std::collections::HashMap;

use gpulanes::ops::{Cell, Direction, Part, RnnSpec, RnnWeights};
use gpulanes::{DType, Layout, Runtime, Tensor};
use gpulanes_tests::values::{DTYPES, Placement, assert_close, read, tolerance, write};
use gpulanes_tests::{Fixture, on_every_device};
use serde::Deserialize;

on_every_device!(every_fixture_agrees);

#[derive(Deserialize)]
struct Case {
    #[serde(flatten)]
    op: Op,
    tensors: HashMap<String, Array>,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Op {
    Conv {
        padding: Vec<usize>,
        stride: Vec<usize>,
        dilation: Vec<usize>,
        groups: usize,
        relu: bool,
    },
    Gemm {
        transposed: String,
        alpha: f32,
        beta: f32,
    },
    Rnn {
        cell: String,
        hidden: usize,
        layers: usize,
        bidirectional: bool,
        lengths: Vec<usize>,
    },
}

#[derive(Deserialize)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

struct Run<'a> {
    rt: &'a Runtime,
    case: &'a Case,
    dtype: DType,
    layout: Layout,
}

fn every_fixture_agrees(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().poison_memory(true));
    for line in include_str!("../../fixtures/pytorch.jsonl").lines() {
        let case = &serde_json::from_str(line).unwrap();
        for dtype in DTYPES {
            for layout in [Layout::RowMajor, Layout::ChannelsLast] {
                Run { rt, case, dtype, layout }.check();
            }
        }
    }
}

impl Run<'_> {
    fn optional(&self, name: &str) -> Option<Tensor> {
        let Array { shape, values } = self.case.tensors.get(name)?;
        Some(Placement::Whole(self.layout).place(self.rt, self.dtype, shape, values).tensor)
    }

    fn tensor(&self, name: &str) -> Tensor {
        self.optional(name).unwrap()
    }

    fn expect(&self, name: &str, tensor: &Tensor) {
        let (expected, case) =
            (&self.case.tensors[name], (name, &self.case.op, self.dtype, self.layout));
        assert_eq!(tensor.shape(), expected.shape, "{case:?}");
        assert_close(&read(tensor), &expected.values, tolerance(self.dtype), case);
    }

    fn check(&self) {
        match &self.case.op {
            Op::Conv { padding, stride, dilation, groups, relu } => {
                let mut conv = self.rt.conv(&self.tensor("x"), &self.tensor("w")).groups(*groups);
                conv = conv.padding(padding).stride(stride).dilation(dilation);
                conv = self.optional("bias").iter().fold(conv, |conv, bias| conv.bias(bias));
                conv = self.optional("residual").iter().fold(conv, |conv, z| conv.residual(z));
                self.expect("y", &if *relu { conv.relu() } else { conv }.submit().unwrap());
            }
            Op::Gemm { transposed, alpha, beta } => {
                let mut gemm = self.rt.gemm(&self.tensor("a"), &self.tensor("b")).alpha(*alpha);
                gemm = if transposed.contains('a') { gemm.transpose_a() } else { gemm };
                gemm = if transposed.contains('b') { gemm.transpose_b() } else { gemm };
                gemm = if *beta == 0.0 {
                    gemm
                } else {
                    gemm.beta(*beta).accumulate(&self.tensor("c"))
                };
                self.expect("y", &gemm.submit().unwrap());
            }
            Op::Rnn { cell, hidden, layers, bidirectional, lengths } => {
                let cell = match cell.as_str() {
                    "lstm" => Cell::Lstm,
                    "gru" => Cell::Gru,
                    "tanh" => Cell::Tanh,
                    _ => Cell::Relu,
                };
                let x = self.tensor("x");
                let spec = RnnSpec::new(cell, x.shape()[2], *hidden)
                    .layers(*layers)
                    .bidirectional(*bidirectional);
                let mut rnn = self
                    .rt
                    .rnn(&x, &self.weights(spec, cell, *layers))
                    .lengths(lengths)
                    .final_hidden();
                rnn = self.optional("h0").iter().fold(rnn, |rnn, state| rnn.initial_hidden(state));
                rnn = self.optional("c0").iter().fold(rnn, |rnn, state| rnn.initial_cell(state));
                let result =
                    if cell == Cell::Lstm { rnn.final_cell() } else { rnn }.submit().unwrap();
                self.expect("y", &result.output);
                self.expect("hn", &result.hidden.unwrap());
                assert_eq!(
                    result.cell.inspect(|cell| self.expect("cn", cell)).is_some(),
                    cell == Cell::Lstm
                );
            }
        }
    }

    /// Sets the weights gate by gate, and reads them back as PyTorch stacks them.
    fn weights(&self, spec: RnnSpec, cell: Cell, layers: usize) -> RnnWeights {
        let flat = self.rt.empty(self.dtype, [spec.weight_count().unwrap()]).submit().unwrap();
        let weights = RnnWeights::new(spec, &flat).unwrap();
        let parts = [
            (Part::InputMatrix, "weight_ih"),
            (Part::RecurrentMatrix, "weight_hh"),
            (Part::InputBias, "bias_ih"),
            (Part::RecurrentBias, "bias_hh"),
        ];
        for (layer, (part, stem)) in (0..layers).flat_map(|layer| parts.map(|part| (layer, part))) {
            for (direction, suffix) in [(Direction::Forward, ""), (Direction::Backward, "_reverse")]
            {
                let name = format!("{stem}_l{layer}{suffix}");
                let Some(Array { values, .. }) = self.case.tensors.get(&name) else { continue };
                for (gate, values) in values.chunks(values.len() / cell.gates()).enumerate() {
                    write(self.rt, &weights.gate(layer, direction, part, gate).unwrap(), values);
                }
                self.expect(&name, &weights.part(layer, direction, part).unwrap());
            }
        }
        weights
    }
}
