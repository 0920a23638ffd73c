//! Loads cuBLAS, cuDNN and NVRTC, once for the process.
//!
//! Their functions are bound here rather than through cudarc, whose loader takes no path, prefers
//! an unversioned `libcudnn.so` to the copy that was asked for, and panics on what it cannot find.

mod compilers;
mod cudnn;
mod search;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use self::compilers::Compilers;
pub use self::search::Found;
use self::search::Search;
use super::compiler::Compiler;
use super::cublas;
use super::cudnn::Api as CudnnApi;
use super::driver::{self, GpuInfo};
use crate::error::{CudaVersion, FOLDER_VARIABLE, LoadError};

/// The newest major version of CUDA whose libraries these bindings fit.
const NEWEST_MAJOR: u32 = 13;
/// The version that is assumed where there is no driver, so that no library is ruled out.
const ANY_DRIVER: CudaVersion = CudaVersion::new(NEWEST_MAJOR, u32::MAX);
/// The oldest GPUs that CUDA 13's libraries run on.
const TURING: (u32, u32) = (7, 5);

type Loaded<Api> = Result<(Api, Found), LoadError>;

/// NVRTC, cuBLAS and cuDNN. For each that could not be loaded, it keeps the error.
pub struct Libraries {
    folder: Option<PathBuf>,
    driver: CudaVersion,
    compilers: Compilers,
    /// The NVRTC that compiles for the first usable GPU.
    nvrtc: Result<Found, LoadError>,
    cublas: Loaded<cublas::Api>,
    cudnn: Loaded<CudnnApi>,
}

impl Libraries {
    /// Loads the libraries on the first call. It looks first in `folder`, or else in the folder
    /// that `GPULANES_CUDA_DIR` names.
    pub fn load(folder: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LIBRARIES: OnceLock<Libraries> = OnceLock::new();
        let from_variable = env::var_os(FOLDER_VARIABLE).filter(|name| !name.is_empty());
        let folder = (folder.map(Path::to_owned).or(from_variable.map(PathBuf::from)))
            .map(|named| match fs::canonicalize(&named) {
                Ok(folder) if folder.is_dir() => Ok(folder),
                _ => Err(LoadError::NoFolder(named)),
            })
            .transpose()?;
        let libraries = LIBRARIES.get_or_init(|| Self::search(folder.clone()));
        match folder {
            Some(folder) if libraries.folder.as_ref() != Some(&folder) => {
                Err(LoadError::AlreadyLoaded(folder))
            }
            _ => Ok(libraries),
        }
    }

    fn search(folder: Option<PathBuf>) -> Self {
        let driver = driver::driver_version().unwrap_or(ANY_DRIVER);
        let mut gpus = driver::gpus().unwrap_or_default();
        gpus.retain(|gpu| gpu.check_usable().is_ok());
        let newest_gpu = gpus.iter().map(|gpu| gpu.capability).max();
        let volta = newest_gpu.filter(|&capability| capability < TURING);
        // A driver runs the libraries of its own CUDA and of older ones.
        let newest = if volta.is_some() { 12 } else { driver.major.clamp(12, NEWEST_MAJOR) };
        let names = |stem: &str| {
            Vec::from_iter((12..=newest).rev().map(|major| format!("lib{stem}.so.{major}")))
        };
        let (nvrtc_package, cublas_package) = match newest {
            12 => ("nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12"),
            _ => ("nvidia-cuda-nvrtc", "nvidia-cublas"),
        };
        let search = Search::new(folder.as_deref());
        let compilers = Compilers::find(&search, &names("nvrtc"), nvrtc_package);
        // cuDNN opens NVRTC and cuBLAS by name, so they are loaded first for it to find the same copies.
        let nvrtc = match gpus.first() {
            Some(gpu) => compilers.choose(gpu.capability, driver).map(|(_, found)| found.clone()),
            None => compilers.first().cloned(),
        };
        let cublas = load_cublas(&search, &names("cublas"), cublas_package);
        let cudnn = cudnn::load(&search, newest, volta);
        Self { folder, driver, compilers, nvrtc, cublas, cudnn }
    }

    /// Lists each library's name with its file or its error. Of several NVRTCs, it lists the one
    /// that compiles for the first usable GPU.
    pub fn report(&self) -> [(&'static str, Result<&Found, &LoadError>); 3] {
        [
            ("NVRTC", self.nvrtc.as_ref()),
            ("cuBLAS", self.cublas.as_ref().map(|loaded| &loaded.1)),
            ("cuDNN", self.cudnn.as_ref().map(|loaded| &loaded.1)),
        ]
    }

    /// Chooses the best of the installed compilers for `gpu`. The error says what to install.
    pub fn compiler(&self, gpu: &GpuInfo) -> Result<Compiler, LoadError> {
        self.compilers.choose(gpu.capability, self.driver).map(|(compiler, _)| compiler)
    }

    pub(super) fn cublas(&self) -> Result<&cublas::Api, LoadError> {
        api_of(&self.cublas)
    }

    pub(super) fn cudnn(&self) -> Result<&CudnnApi, LoadError> {
        api_of(&self.cudnn)
    }
}

fn api_of<Api>(loaded: &Loaded<Api>) -> Result<&Api, LoadError> {
    loaded.as_ref().map(|(api, _)| api).map_err(Clone::clone)
}

fn load_cublas(search: &Search, names: &[String], package: &'static str) -> Loaded<cublas::Api> {
    let opened = search.open(names, package)?;
    // SAFETY: the file has cuBLAS's name.
    let api = opened.bound(unsafe { cublas::Api::bind(opened.library) })?;
    let version = api.version().map_err(|error| opened.unusable(error))?;
    Ok((api, opened.found(version)))
}

#[cfg(test)]
impl Compiler {
    /// A compiler for exactly `capability`, which needs no GPU. If no NVRTC knows that architecture, it
    /// says that the test is skipped, or panics where `GPULANES_REQUIRE_CUDA` is 1 and there is no NVRTC.
    pub(crate) fn for_test(capability: (u32, u32)) -> Option<Self> {
        use std::io::{Write, stderr};

        let compilers = &Libraries::load(None).unwrap().compilers;
        if env::var_os("GPULANES_REQUIRE_CUDA").is_some_and(|value| value == "1") {
            compilers.first().unwrap();
        }
        let compiler = compilers.choose(capability, ANY_DRIVER).ok().map(|(compiler, _)| compiler);
        let compiler = compiler.filter(|compiler| compiler.capability() == capability);
        if compiler.is_none() {
            writeln!(stderr(), "SKIPPED compiling kernels: no NVRTC for {capability:?}").unwrap();
        }
        compiler
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::compiler::Options;

    const SOURCE: &str = r#"extern "C" __global__ void one(float *x) { *x = 1; }"#;

    #[test]
    fn a_known_gpu_gets_a_cubin_and_bad_source_gets_the_log() {
        let Some(compiler) = Compiler::for_test((9, 0)) else { return };
        let source =
            format!("{SOURCE}\n#ifndef __CUDA_ARCH_FEAT_SM90_ALL\n#error portable\n#endif");
        let specific = Options { arch_specific: true, minimal: true };
        assert!(compiler.compile(&source, specific).unwrap().starts_with(b"\x7fELF"));
        let error = compiler.compile(&source, Options::default()).unwrap_err().to_string();
        assert!(error.contains("kernels.cu") && error.contains("portable"), "{error}");
    }

    #[test]
    fn a_gpu_that_is_newer_than_the_compiler_gets_portable_ptx() {
        let Some(_) = Compiler::for_test((9, 0)) else { return };
        let compilers = &Libraries::load(None).unwrap().compilers;
        let (compiler, _) = compilers.choose((99, 0), ANY_DRIVER).unwrap();
        let ptx = String::from_utf8(compiler.compile(SOURCE, Options::default()).unwrap()).unwrap();
        assert!(ptx.contains(".entry one") && ptx.ends_with('\0'), "{ptx}");
        assert!(compiler.compile(SOURCE, Options { arch_specific: true, minimal: false }).is_err());
    }
}
