//! `gpulanes run`: one run of an ONNX model, from files to files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use gpulanes::RuntimeBuilder;
use gpulanes_onnx::Array;
use serde_json::json;

use crate::compute::ComputeOptions;
use crate::inputs::{self, InputFile};
use crate::{Common, doctor, npy};

#[derive(Args)]
pub struct Options {
    /// An ONNX model
    model: PathBuf,
    /// An input, from a .npy or .pb file
    #[arg(long = "input", value_name = "NAME=FILE")]
    inputs: Vec<InputFile>,
    /// Further inputs, which follow an --input without a flag of their own
    #[arg(hide = true, requires = "inputs")]
    further_inputs: Vec<InputFile>,
    /// The folder for the outputs: 0.npy, 1.npy and so on, in the model's order
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    compute: ComputeOptions,
}

pub fn run(common: &Common, options: &Options) -> Result<()> {
    let builder = options.compute.runtime(common);
    let runtime = common.lanes.iter().copied().fold(builder, RuntimeBuilder::lanes).build()?;
    eprintln!("device: {}", doctor::describe_device(&runtime));
    let model = options.compute.model().load(&runtime, &options.model)?;
    let files = [&options.inputs[..], &options.further_inputs].concat();
    let run = model.run(inputs::read(&model, &files)?);
    let arrays = options.compute.with_progress(&runtime, None, || run.wait())?;
    let paths = save(&arrays, &options.output)?;

    let (out, mut entries) = (&mut io::stdout().lock(), Vec::new());
    for ((port, array), path) in model.outputs().iter().zip(&arrays).zip(&paths) {
        let (name, element, shape) = (port.name(), array.element_type().to_string(), array.shape());
        let file = path.display().to_string();
        match common.json {
            true => {
                entries.push(json!({"name": name, "type": element, "shape": shape, "file": file}))
            }
            false => writeln!(out, "{file}: {name}, {element} {shape:?}")?,
        }
    }
    if common.json {
        writeln!(
            out,
            "{:#}",
            json!({"device": doctor::device_json(&runtime), "outputs": entries})
        )?;
    }
    Ok(runtime.shutdown(None)?)
}

/// Writes the outputs. No existing file is replaced until all new files are completely written.
fn save(arrays: &[Array], folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = Vec::from_iter((0..arrays.len()).map(|index| folder.join(format!("{index}.npy"))));
    let temporary =
        |path: &PathBuf| path.with_extension(format!("npy.{}.part", std::process::id()));
    let write = || {
        fs::create_dir_all(folder)?;
        for (array, path) in arrays.iter().zip(&paths) {
            npy::write(array, File::create(temporary(path))?)?;
        }
        paths.iter().try_for_each(|path| fs::rename(temporary(path), path))
    };
    // Errors of the clean-up are ignored, because most of the temporary files will not exist.
    let outcome =
        write().inspect_err(|_| paths.iter().for_each(|it| _ = fs::remove_file(temporary(it))));
    outcome.with_context(|| format!("the outputs cannot be written to {}", folder.display()))?;
    Ok(paths)
}
