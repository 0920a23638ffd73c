//! Runs ONNX test cases for the scripts in `tests/onnx/`, and prints a line of JSON for each.
//!
//! A case is a folder with `model.onnx` and folders `test_data_set_N`, which hold `input_N.pb` and
//! `output_N.pb`. Each set runs alone, and then in batches between requests with other values.
//! Those may fail, if their values make a shape or an index invalid.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpulanes::{DType, DeviceKind, Runtime};
use gpulanes_onnx::{Array, ElementType, Error, Model};
use gpulanes_tests::batches;
use gpulanes_tests::sim::Simulator;
use serde_json::json;

#[derive(Parser)]
struct Arguments {
    /// simulated, cpu, cuda or cuda:N
    #[arg(long)]
    device: String,
    #[arg(long, default_value = "f32", value_parser = ["f32", "f16", "bf16"])]
    dtype: String,
    /// The error allowed, as a fraction of each output's largest magnitude [default: ONNX's own rule]
    #[arg(long)]
    tolerance: Option<f64>,
    /// Run no batches
    #[arg(long)]
    alone: bool,
    /// The device's memory limit in MiB
    #[arg(long)]
    mebibytes: Option<usize>,
    /// The deadline of each run that is alone
    #[arg(long, default_value_t = 3600.0)]
    seconds: f64,
    cases: Vec<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let (builder, simulator) = (Runtime::builder().lanes(2).poison_memory(true), Simulator::new(0));
    let rt = match &*arguments.device {
        "simulated" => builder.backend(Arc::new(simulator.clone())),
        other => builder.device(other.parse::<DeviceKind>()?),
    };
    let rt =
        arguments.mebibytes.iter().fold(rt, |rt, limit| rt.memory_limit(limit << 20)).build()?;
    for case in &arguments.cases {
        let (status, detail) = match arguments.run(&rt, case) {
            Ok(error) => ("passed", json!(error)),
            Err(error) => match error.downcast_ref() {
                Some(Error::Unsupported { items, .. }) => ("refused", json!(items)),
                _ => ("failed", json!(format!("{error:#}"))),
            },
        };
        println!("{}", json!({"case": case, "status": status, "detail": detail}));
    }
    rt.shutdown(None)?;
    ensure!(simulator.races().is_empty(), "{:?}", simulator.races());
    Ok(())
}

/// Another request with the same shapes, in which `change` is applied to every float that decides no shape.
fn changed<'a>(
    model: &Model,
    inputs: &[(&'a str, Array)],
    change: fn(f64) -> f64,
) -> Result<Vec<(&'a str, Array)>> {
    let mut inputs = inputs.to_vec();
    for (port, (_, array)) in model.inputs().iter().zip(&mut inputs) {
        if port.element_type().is_float() && !port.is_needed_on_host() {
            let numbers = array.cast(ElementType::F64).to_vec()?.into_iter().map(change);
            *array = Array::new(Vec::from_iter(numbers), array.shape())?.cast(array.element_type());
        }
    }
    Ok(inputs)
}

impl Arguments {
    /// The largest error, as a fraction of its output's largest magnitude.
    fn run(&self, rt: &Runtime, case: &Path) -> Result<f64> {
        let dtype = match &*self.dtype {
            "f16" => DType::F16,
            "bf16" => DType::BF16,
            _ => DType::F32,
        };
        let (builder, path) = (Model::builder().dtype(dtype), case.join("model.onnx"));
        let model = builder.clone().load(rt, &path)?;
        let batched = batches::of(3, builder).load(rt, &path)?;
        let sets = (0..).map(|index| case.join(format!("test_data_set_{index}")));
        let (mut worst, sets) = (0f64, Vec::from_iter(sets.take_while(|set| set.is_dir())));
        ensure!(!sets.is_empty(), "it has no data");
        for set in sets {
            let read = |role: &str, index: usize| -> Result<Array> {
                Ok(Array::from_proto(&fs::read(set.join(format!("{role}_{index}.pb")))?)?)
            };
            let inputs = model.inputs().iter().enumerate();
            let inputs = inputs.map(|(index, port)| Ok((port.name(), read("input", index)?)));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let scope = rt.with_deadline(Instant::now() + Duration::from_secs_f64(self.seconds));
            let mut runs = vec![("alone", model.within(&scope).run(inputs.clone()).wait()?)];
            if !self.alone {
                let requests = [
                    changed(&model, &inputs, |_| f64::NAN)?,
                    inputs.clone(),
                    changed(&model, &inputs, |x| 1.0 - 2.0 * x)?,
                ];
                let from_host = batches::from_host(&batched, &requests)?.remove(1)?;
                let on_device = batches::on_device(rt, &batched, &requests)?.remove(1)?;
                runs.extend([("in a batch", from_host), ("in a batch on the device", on_device)]);
            }
            for (how, outputs) in runs {
                for (index, found) in outputs.iter().enumerate() {
                    let error = self.compare(found, &read("output", index)?);
                    worst = worst.max(error.with_context(|| format!("output {index}, {how}"))?);
                }
            }
        }
        Ok(worst)
    }

    fn compare(&self, found: &Array, expected: &Array) -> Result<f64> {
        let element = expected.element_type();
        ensure!(
            (found.element_type(), found.shape()) == (element, expected.shape()),
            "it is {found:?}, not {expected:?}"
        );
        if !element.is_float() {
            ensure!(found.as_bytes() == expected.as_bytes(), "its integers differ");
            return Ok(0.0);
        }
        let [found, expected] =
            [found, expected].map(|it| it.cast(ElementType::F64).to_vec::<f64>());
        let (found, expected) = (found?, expected?);
        let finite = expected.iter().filter(|value| value.is_finite());
        let largest = finite.fold(f64::MIN_POSITIVE, |max, value| max.max(value.abs()));
        let relative = if element == ElementType::BF16 { 1.0 / 64.0 } else { 1e-3 };
        let mut worst = 0f64;
        for (index, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
            let allowed =
                self.tolerance.map_or(1e-7 + relative * expected.abs(), |it| it * largest);
            let (error, is_same) = (
                (found - expected).abs(),
                found == expected || (found.is_nan() && expected.is_nan()),
            );
            ensure!(
                is_same || (error <= allowed && expected.is_finite()),
                "element {index} is {found}, not {expected}; the largest is {largest}"
            );
            worst = worst.max(error / largest);
        }
        Ok(worst)
    }
}
