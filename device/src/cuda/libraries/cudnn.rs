//! Loads cuDNN and its sub-libraries, called parts here, and checks that their versions match.

use std::ffi::OsStr;

use super::search::{Found, Opened, Search};
use crate::cuda::cudnn::{Api, Version, cudnn};
use crate::error::{DeviceError, LoadError};

/// The parts that `libcudnn.so.9` opens by name, each after those that it needs. If one is missing,
/// cuDNN aborts the process.
const PARTS: [&str; 7] =
    ["graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic"];
/// The first cuDNN that does not run on Volta.
const DROPPED_VOLTA: Version = Version::new(9, 11);

/// Loads cuDNN. `newest` is the newest major version of CUDA that may be used. If all GPUs are
/// Voltas, `volta` is their compute capability.
pub(super) fn load(
    search: &Search,
    newest: u32,
    volta: Option<(u32, u32)>,
) -> Result<(Api, Found), LoadError> {
    let package = if newest >= 13 { "nvidia-cudnn-cu13" } else { "nvidia-cudnn-cu12" };
    // Version 8 is looked for only so that the error can name it.
    let opened = search.open(&["libcudnn.so.9".into(), "libcudnn.so.8".into()], package)?;
    if opened.name.ends_with(".8") {
        return Err(opened.unusable("it is cuDNN 8, and cuDNN 9 is needed"));
    }
    // Once a part is loaded, cuDNN uses it rather than any other copy on the loader's path.
    let open_part = |part| opened.open_sibling(&format!("libcudnn_{part}.so.9"));
    let parts = PARTS.map(open_part).into_iter().collect::<Result<Vec<_>, _>>()?;
    // SAFETY: the file has cuDNN's name.
    let api = opened.bound(unsafe { Api::bind(opened.library) })?;
    let version = api.version();
    if let Some(capability) = volta.filter(|_| version >= DROPPED_VOLTA) {
        return Err(LoadError::WrongForGpu {
            library: format!("cuDNN {version} at {}", opened.path.display()),
            capability,
            requirement: "'nvidia-cudnn-cu12<9.11'".into(),
        });
    }

    // SAFETY: none of these takes an argument or needs a GPU.
    let (matched, runtime) = unsafe {
        let matched = (cudnn!(api, cudnnGraphVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnOpsVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnCnnVersionCheck()))
            .and_then(|()| cudnn!(api, cudnnAdvVersionCheck()));
        (matched, (api.cudnnGetCudartVersion)() / 1000)
    };
    matched.map_err(|error| opened.unusable(mixed_parts(version, &error, &parts)))?;
    if runtime > newest as usize {
        return Err(opened.unusable(format!(
            "this cuDNN {version} is built for CUDA {runtime}, and the driver supports {newest}"
        )));
    }
    Ok((api, opened.found(version.to_string())))
}

fn mixed_parts(version: Version, error: &DeviceError, parts: &[Opened]) -> String {
    let paths: Vec<_> = parts.iter().map(|part| part.path.as_os_str()).collect();
    let paths = paths.join(OsStr::new(", "));
    format!(
        "cuDNN {version} is mixed with parts of another version ({error}) among {}",
        paths.display()
    )
}
