//! `gpulanes doctor`: what is installed, and whether the chosen device opens.

use std::io::{self, Write};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use gpulanes::{Error, Installation, Runtime};
use serde_json::{Value, json};

use crate::Common;

pub fn run(common: &Common) -> Result<()> {
    let installation = Installation::probe(None)?;
    let lanes = common.lanes.iter().copied().max().unwrap_or(1);
    let runtime = common.runtime().lanes(lanes).build();
    let out = &mut io::stdout().lock();
    if common.json {
        writeln!(out, "{:#}", as_json(&installation, &runtime))?;
    } else {
        write_text(out, &installation, &runtime)?;
    }
    let runtime =
        runtime.with_context(|| format!("the device {} cannot be opened", common.device))?;
    Ok(runtime.shutdown(None)?)
}

fn write_text(
    out: &mut impl Write,
    installation: &Installation,
    runtime: &Result<Runtime, Error>,
) -> io::Result<()> {
    let mut line = |name: &str, text: &str| writeln!(out, "{name:<8}{text}");
    match (&installation.driver, &installation.gpus) {
        (Err(error), _) => line("driver", &error.to_string())?,
        (Ok(version), gpus) => {
            line("driver", &format!("supports CUDA {version}"))?;
            match gpus.as_deref() {
                Err(error) => line("GPUs", &error.to_string())?,
                Ok([]) => line("GPUs", "none; check CUDA_VISIBLE_DEVICES")?,
                Ok(_) => {}
            }
        }
    }
    for (ordinal, gpu) in installation.gpus.iter().flatten().enumerate() {
        let (gibibytes, (major, minor)) = (gpu.memory_bytes >> 30, gpu.capability);
        let text = format!("{}, {gibibytes} GiB, compute capability {major}.{minor}", gpu.name);
        let text = match &gpu.kernel_target {
            Ok(target) => format!("{text}, kernels for {target}"),
            Err(error) => format!("{text}; unusable: {error}"),
        };
        line(&format!("cuda:{ordinal}"), &text)?;
    }
    for library in &installation.libraries {
        match &library.file {
            Ok(file) => {
                line(library.name, &format!("{} at {}", file.version, file.path.display()))?
            }
            Err(error) => line(library.name, &error.to_string())?,
        }
    }
    let Ok(runtime) = runtime else { return Ok(()) };
    line("device", &describe_device(runtime))?;
    line("memory", &format!("limit {}", ByteSize::b(runtime.stats().memory_limit as u64)))
}

/// The device that was chosen, and why if it is a fallback.
pub fn describe_device(runtime: &Runtime) -> String {
    match runtime.fallback_reason() {
        Some(reason) => format!("{}, because {reason}", runtime.device_kind()),
        None => format!("{} ({})", runtime.device_kind(), runtime.device_name()),
    }
}

pub fn device_json(runtime: &Runtime) -> Value {
    json!({
        "kind": runtime.device_kind().to_string(),
        "name": runtime.device_name(),
        "fallback_reason": runtime.fallback_reason().map(Error::to_string),
    })
}

fn as_json(installation: &Installation, runtime: &Result<Runtime, Error>) -> Value {
    let failure = |error: &Error| json!({ "error": error.to_string() });
    let gpus = installation.gpus.iter().flatten().map(|gpu| {
        let mut entry = json!({
            "name": gpu.name,
            "memory_bytes": gpu.memory_bytes,
            "capability": [gpu.capability.0, gpu.capability.1],
        });
        match &gpu.kernel_target {
            Ok(target) => entry["kernel_target"] = json!(target),
            Err(error) => entry["error"] = json!(error.to_string()),
        }
        entry
    });
    let libraries = installation.libraries.iter().map(|library| {
        let found = library.file.as_ref().map_or_else(
            failure,
            |file| json!({ "version": file.version, "path": file.path.to_string_lossy() }),
        );
        (library.name.to_lowercase(), found)
    });
    let driver = installation.gpus.as_ref().and(installation.driver.as_ref());
    json!({
        "driver": driver.map_or_else(failure, |version| json!({ "cuda_version": version })),
        "gpus": Value::from_iter(gpus),
        "libraries": Value::from_iter(libraries),
        "device": runtime.as_ref().map_or_else(failure, device_json),
        "memory_limit_bytes": runtime.as_ref().ok().map(|runtime| runtime.stats().memory_limit),
    })
}
