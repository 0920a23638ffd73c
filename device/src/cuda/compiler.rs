//! Compiles CUDA C to an image that one GPU and its driver can load.

use super::nvrtc::{Api, Program};
use crate::error::{CudaVersion, DeviceError};

/// The first NVRTC that knows the flag `--minimal`.
const MINIMAL_SINCE: CudaVersion = CudaVersion::new(12, 4);

/// How one source text is compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Allows the instructions that only this architecture has, as in `sm_90a`. See
    /// [`Compiler::has_arch_specific`].
    pub arch_specific: bool,
    /// Leaves out the declarations of textures and the CUDA runtime, which saves time in each compilation.
    pub minimal: bool,
}

/// How well an image suits a GPU, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// PTX for an older architecture, which the driver compiles as it loads it.
    Ptx,
    /// A cubin for an older GPU of the same major version.
    Compatible,
    /// A cubin for the GPU's own architecture.
    Exact,
}

/// What a compiler makes for a GPU. The greater of two targets is the better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    fit: Fit,
    capability: (u32, u32),
}

impl Target {
    /// Chooses the best target for `gpu` and `driver` that the NVRTC of `version`, which knows
    /// `architectures`, can compile for.
    pub(super) fn choose(
        version: CudaVersion,
        architectures: &[(u32, u32)],
        gpu: (u32, u32),
        driver: CudaVersion,
    ) -> Option<Self> {
        let capability = architectures.iter().copied().filter(|&known| known <= gpu).max()?;
        let fit = match capability {
            _ if capability == gpu => Fit::Exact,
            (major, _) if major == gpu.0 => Fit::Compatible,
            _ => Fit::Ptx,
        };
        // A driver loads any cubin of its own major version, but no PTX that is newer than itself.
        let loads = if fit == Fit::Ptx { version <= driver } else { version.major <= driver.major };
        loads.then_some(Self { fit, capability })
    }

    pub(super) fn is_exact(self) -> bool {
        self.fit == Fit::Exact
    }
}

/// One NVRTC and the architecture that it compiles for. Several threads may compile at once.
#[derive(Clone)]
pub struct Compiler {
    api: &'static Api,
    version: CudaVersion,
    target: Target,
}

impl Compiler {
    pub(super) fn new(api: &'static Api, version: CudaVersion, target: Target) -> Self {
        Self { api, version, target }
    }

    /// The compute capability that kernels are compiled for and may rely on. It is less than the GPU's if
    /// the GPU is newer than the compiler.
    pub fn capability(&self) -> (u32, u32) {
        self.target.capability
    }

    /// Whether [`Options::arch_specific`] may be set. Architecture-specific code exists from
    /// compute capability 9.0 on, and runs only on the architecture that it is compiled for.
    pub fn has_arch_specific(&self) -> bool {
        self.target.is_exact() && self.capability() >= (9, 0)
    }

    /// Names the version and the target, as in `NVRTC 13.0 sm_90`. Two compilers with the same
    /// identity make the same image from the same source.
    pub fn identity(&self) -> String {
        format!("NVRTC {} {}", self.version, self.architecture())
    }

    /// Makes an image for `cuModuleLoadData`.
    pub fn compile(&self, source: &str, options: Options) -> Result<Vec<u8>, DeviceError> {
        if options.arch_specific && !self.has_arch_specific() {
            return Err(DeviceError::Unsupported(format!(
                "{} cannot compile architecture-specific code for this GPU",
                self.identity()
            )));
        }
        let suffix = if options.arch_specific { "a" } else { "" };
        let mut flags = vec![format!("-arch={}{suffix}", self.architecture())];
        if options.minimal && self.version >= MINIMAL_SINCE {
            flags.push("--minimal".into());
        }
        let program = Program::compile(self.api, source, &flags)?;
        if self.target.fit == Fit::Ptx { program.ptx() } else { program.cubin() }
    }

    /// The target as NVRTC names it: `sm_90` for a cubin, or `compute_90` for PTX.
    pub fn architecture(&self) -> String {
        let (major, minor) = self.capability();
        let kind = if self.target.fit == Fit::Ptx { "compute" } else { "sm" };
        format!("{kind}_{major}{minor}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_suits_the_gpu_and_the_driver() {
        let known = [(7, 5), (8, 0), (8, 6), (9, 0)];
        for (gpu, driver, expected) in [
            ((8, 6), (12, 3), Some((Fit::Exact, (8, 6)))),
            ((8, 9), (12, 3), Some((Fit::Compatible, (8, 6)))),
            ((12, 0), (12, 8), Some((Fit::Ptx, (9, 0)))),
            ((12, 0), (12, 3), None),
            ((9, 0), (11, 8), None),
            ((7, 0), (12, 8), None),
        ] {
            let driver = CudaVersion::new(driver.0, driver.1);
            let target = Target::choose(CudaVersion::new(12, 4), &known, gpu, driver);
            assert_eq!(target.map(|target| (target.fit, target.capability)), expected, "{gpu:?}");
        }
    }
}
