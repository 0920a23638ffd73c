//! Loads cuDNN and its parts, and checks that they belong together.

use std::ffi::OsStr;

use libloading::Library;

use super::search::{Found, Opened, Search};
use crate::cuda::cudnn::{Api, cudnn};
use crate::error::{DeviceError, LoadError};

/// The parts that `libcudnn.so.9` opens by name, each after those that it needs. If one is missing,
/// cuDNN aborts the process.
const PARTS: [&str; 7] =
    ["graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic"];

/// `newest` is the newest major version of CUDA that the driver supports.
pub(super) fn load(search: &Search, newest: u32) -> Result<(Api, Found), LoadError> {
    let package = if newest >= 13 { "nvidia-cudnn-cu13" } else { "nvidia-cudnn-cu12" };
    // Version 8 is looked for only to say what is wrong.
    let opened = search.open(&["libcudnn.so.9".into(), "libcudnn.so.8".into()], package)?;
    if opened.name.ends_with(".8") {
        return Err(opened.unusable("it is cuDNN 8, and cuDNN 9 is needed"));
    }
    // Parts that are loaded already win over any other copy that the loader's path offers.
    let open_part = |part| opened.open_sibling(&format!("libcudnn_{part}.so.9"));
    let parts = PARTS.map(open_part).into_iter().collect::<Result<Vec<_>, _>>()?;
    let version =
        cudnn_version(opened.library).ok_or_else(|| opened.unusable("it has no version"))?;
    // SAFETY: the file has cuDNN's name.
    let api = opened.bound(unsafe { Api::bind(opened.library) })?;

    // SAFETY: none of these takes an argument or needs a GPU.
    let (matched, runtime) = unsafe {
        let matched = (cudnn!(api, cudnnGraphVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnOpsVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnCnnVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnAdvVersionCheck()));
        (matched, (api.cudnnGetCudartVersion)() / 1000)
    };
    matched.map_err(|error| opened.unusable(mixed_parts(&version, &error, &parts)))?;
    if runtime > newest as usize {
        return Err(opened.unusable(format!(
            "this cuDNN {version} is built for CUDA {runtime}, and the driver supports {newest}"
        )));
    }
    Ok((api, opened.found(version)))
}

fn cudnn_version(library: &Library) -> Option<String> {
    // SAFETY: every cuDNN declares it so.
    let version =
        unsafe { library.get::<unsafe extern "C" fn() -> usize>("cudnnGetVersion").ok()?() };
    Some(format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
}

fn mixed_parts(version: &str, error: &DeviceError, parts: &[Opened]) -> String {
    let paths: Vec<_> = parts.iter().map(|part| part.path.as_os_str()).collect();
    let paths = paths.join(OsStr::new(", "));
    format!(
        "cuDNN {version} is mixed with parts of another version ({error}) among {}",
        paths.display()
    )
}
