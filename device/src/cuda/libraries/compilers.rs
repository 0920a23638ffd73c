//! Chooses among the installed copies of NVRTC.
//!
//! Each release knows a range of GPUs, so the first copy that is found may not serve the GPU at hand.

use std::sync::OnceLock;

use super::search::{Candidate, Found, Search};
use crate::cuda::compiler::{Compiler, Target};
use crate::cuda::nvrtc::Api;
use crate::error::{CudaVersion, LoadError};

/// Every file that may be an NVRTC, in the order of the search. Each is loaded when it is first
/// needed.
pub(super) struct Compilers {
    candidates: Vec<(Candidate, OnceLock<Loaded>)>,
    /// The error if none of the candidates exists.
    missing: LoadError,
}

/// The outcome of loading a candidate. It is `None` if the file does not exist.
type Loaded = Option<Result<Nvrtc, LoadError>>;

struct Nvrtc {
    api: &'static Api,
    version: CudaVersion,
    architectures: Vec<(u32, u32)>,
    found: Found,
}

impl Compilers {
    pub(super) fn find(search: &Search, names: &[String], package: &'static str) -> Self {
        let candidates = search.candidates(names, package).into_iter();
        Self {
            candidates: candidates.map(|candidate| (candidate, OnceLock::new())).collect(),
            missing: search.missing(names, package),
        }
    }

    /// Returns the first copy that loads, for a machine that has no GPU to choose one for.
    pub(super) fn first(&self) -> Result<&Found, LoadError> {
        let first = self.installed().find_map(Result::ok);
        first.map(|nvrtc| &nvrtc.found).ok_or_else(|| self.load_error())
    }

    /// Chooses the first copy that knows the architecture of `gpu`, or else the one that comes
    /// closest.
    pub(super) fn choose(
        &self,
        gpu: (u32, u32),
        driver: CudaVersion,
    ) -> Result<(Compiler, &Found), LoadError> {
        let mut best: Option<(Target, &Nvrtc)> = None;
        for nvrtc in self.installed().flatten() {
            let target = Target::choose(nvrtc.version, &nvrtc.architectures, gpu, driver);
            if target > best.map(|(target, _)| target) {
                best = target.map(|target| (target, nvrtc));
            }
            if target.is_some_and(Target::is_exact) {
                break;
            }
        }
        let (target, nvrtc) = best.ok_or_else(|| self.unsuitable(gpu, driver))?;
        Ok((Compiler::new(nvrtc.api, nvrtc.version, target), &nvrtc.found))
    }

    fn installed(&self) -> impl Iterator<Item = Result<&Nvrtc, &LoadError>> {
        self.candidates.iter().filter_map(|(candidate, loaded)| {
            loaded.get_or_init(|| Nvrtc::load(candidate).transpose()).as_ref().map(Result::as_ref)
        })
    }

    /// Explains why no copy could be loaded.
    fn load_error(&self) -> LoadError {
        self.installed().find_map(Result::err).unwrap_or(&self.missing).clone()
    }

    /// Explains why no copy can compile for `gpu`, and what to install.
    fn unsuitable(&self, gpu: (u32, u32), driver: CudaVersion) -> LoadError {
        let Some(nvrtc) = self.installed().find_map(Result::ok) else { return self.load_error() };
        let too_new = nvrtc.architectures.iter().all(|&known| known > gpu);
        let requirement = match driver.major {
            _ if too_new => "nvidia-cuda-nvrtc-cu12".to_owned(),
            12 => format!("'nvidia-cuda-nvrtc-cu12=={driver}.*'"),
            _ => format!("'nvidia-cuda-nvrtc=={driver}.*'"),
        };
        LoadError::WrongForGpu {
            library: format!("NVRTC {} at {}", nvrtc.version, nvrtc.found.path.display()),
            capability: gpu,
            requirement,
        }
    }
}

impl Nvrtc {
    fn load(candidate: &Candidate) -> Result<Option<Self>, LoadError> {
        let Some(opened) = candidate.open()? else { return Ok(None) };
        // SAFETY: the file has NVRTC's name.
        let api = opened.bound(unsafe { Api::bind(opened.library) })?;
        let version = api.version().map_err(|error| opened.unusable(error))?;
        let architectures = api.architectures().map_err(|error| opened.unusable(error))?;
        // NVRTC opens its builtins by name, and would not find them in a wheel's folder, which is
        // not on the loader's path.
        opened.open_sibling(&format!("libnvrtc-builtins.so.{version}"))?;
        let (api, found) = (Box::leak(Box::new(api)), opened.found(version.to_string()));
        Ok(Some(Self { api, version, architectures, found }))
    }
}
