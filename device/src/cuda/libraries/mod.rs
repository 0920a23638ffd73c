//! Loads cuBLAS, cuDNN and NVRTC, once for the process.
//!
//! Their functions are bound here rather than through cudarc, whose loader takes no path, prefers
//! an unversioned `libcudnn.so` to the copy that was asked for, and panics on what it cannot find.

mod search;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use libloading::Library;

use self::search::{Opened, Search};
use super::cudnn::cudnn;
use super::{cublas, cudnn as dnn, driver, nvrtc};
use crate::error::{DeviceError, FOLDER_VARIABLE, LoadError};

/// The parts that `libcudnn.so.9` opens by name, each after those that it needs. If one is missing,
/// cuDNN aborts the process.
const CUDNN_PARTS: [&str; 7] =
    ["graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic"];

/// Defines `Api`, a table of a library's functions. Statuses are plain integers.
macro_rules! api {
    ($(fn $name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "these are the C declarations")]
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Api {
            /// Fails with the name of a missing function.
            ///
            /// # Safety
            /// `library` is the one that declares these functions.
            pub(in crate::cuda) unsafe fn bind(
                library: &'static libloading::Library,
            ) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the caller's promise, and the library is never unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,
                )*})
            }
        }
    };
}
pub(super) use api;

/// A library that works.
#[derive(Clone, Debug)]
pub struct Found {
    /// Its file.
    pub path: PathBuf,
    /// Its version.
    pub version: String,
}

type Loaded<Api> = Result<(Api, Found), LoadError>;

/// The three libraries, or why each is not there.
pub struct Libraries {
    folder: Option<PathBuf>,
    nvrtc: Loaded<nvrtc::Api>,
    cublas: Loaded<cublas::Api>,
    cudnn: Loaded<dnn::Api>,
}

impl Libraries {
    /// Looks in `folder`, or else in the one that [`FOLDER_VARIABLE`] names, before anywhere else.
    pub fn load(folder: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LIBRARIES: OnceLock<Libraries> = OnceLock::new();
        let from_variable = env::var_os(FOLDER_VARIABLE).filter(|name| !name.is_empty());
        let folder = (folder.map(Path::to_owned).or(from_variable.map(PathBuf::from)))
            .map(|named| match fs::canonicalize(&named) {
                Ok(folder) if folder.is_dir() => Ok(folder),
                _ => Err(LoadError::NoFolder(named)),
            })
            .transpose()?;
        let libraries = LIBRARIES.get_or_init(|| {
            // A driver runs the libraries of its own CUDA and of older ones.
            let newest = driver::driver_version().map_or(13, |version| version.major);
            let search = Search::new(folder.as_deref());
            Self {
                // cuDNN opens these two by name, and must find the same copies.
                nvrtc: load_nvrtc(&search, newest),
                cublas: load_cublas(&search, newest),
                cudnn: load_cudnn(&search, newest),
                folder: folder.clone(),
            }
        });
        match folder {
            Some(folder) if libraries.folder.as_ref() != Some(&folder) => {
                Err(LoadError::AlreadyLoaded(folder))
            }
            _ => Ok(libraries),
        }
    }

    /// Each library by name.
    pub fn report(&self) -> [(&'static str, Result<&Found, &LoadError>); 3] {
        [
            ("NVRTC", self.nvrtc.as_ref().map(|loaded| &loaded.1)),
            ("cuBLAS", self.cublas.as_ref().map(|loaded| &loaded.1)),
            ("cuDNN", self.cudnn.as_ref().map(|loaded| &loaded.1)),
        ]
    }

    pub(super) fn nvrtc(&self) -> Result<&nvrtc::Api, LoadError> {
        api_of(&self.nvrtc)
    }

    pub(super) fn cublas(&self) -> Result<&cublas::Api, LoadError> {
        api_of(&self.cublas)
    }

    pub(super) fn cudnn(&self) -> Result<&dnn::Api, LoadError> {
        api_of(&self.cudnn)
    }
}

fn api_of<Api>(loaded: &Loaded<Api>) -> Result<&Api, LoadError> {
    loaded.as_ref().map(|(api, _)| api).map_err(Clone::clone)
}

fn cuda_file_names(stem: &str, newest: u32) -> Vec<String> {
    let majors = (12..=newest.clamp(12, 13)).rev();
    majors.map(|major| format!("lib{stem}.so.{major}")).collect()
}

fn load_nvrtc(search: &Search, newest: u32) -> Loaded<nvrtc::Api> {
    let package = if newest >= 13 { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
    let opened = search.open(&cuda_file_names("nvrtc", newest), package)?;
    // SAFETY: the file has NVRTC's name.
    let api = opened.bound(unsafe { nvrtc::Api::bind(opened.library) })?;
    let version = api.version().map_err(|error| opened.unusable(error))?;
    // NVRTC opens this by name, and a wheel's folder is not on the loader's path.
    opened.open_sibling(&format!("libnvrtc-builtins.so.{version}"))?;
    Ok((api, opened.found(version)))
}

fn load_cublas(search: &Search, newest: u32) -> Loaded<cublas::Api> {
    let package = if newest >= 13 { "nvidia-cublas" } else { "nvidia-cublas-cu12" };
    let opened = search.open(&cuda_file_names("cublas", newest), package)?;
    // SAFETY: the file has cuBLAS's name.
    let api = opened.bound(unsafe { cublas::Api::bind(opened.library) })?;
    let version = api.version().map_err(|error| opened.unusable(error))?;
    Ok((api, opened.found(version)))
}

fn load_cudnn(search: &Search, newest: u32) -> Loaded<dnn::Api> {
    let package = if newest >= 13 { "nvidia-cudnn-cu13" } else { "nvidia-cudnn-cu12" };
    // Version 8 is looked for only to say what is wrong.
    let opened = search.open(&["libcudnn.so.9".into(), "libcudnn.so.8".into()], package)?;
    if opened.name.ends_with(".8") {
        return Err(opened.unusable("it is cuDNN 8, and cuDNN 9 is needed"));
    }
    // Parts that are loaded already win over any other copy that the loader's path offers.
    let open_part = |part| opened.open_sibling(&format!("libcudnn_{part}.so.9"));
    let parts = CUDNN_PARTS.map(open_part).into_iter().collect::<Result<Vec<_>, _>>()?;
    let version =
        cudnn_version(opened.library).ok_or_else(|| opened.unusable("it has no version"))?;
    // SAFETY: the file has cuDNN's name.
    let api = opened.bound(unsafe { dnn::Api::bind(opened.library) })?;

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
