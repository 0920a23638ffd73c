//! What of CUDA this machine has.

use std::path::{Path, PathBuf};

use gpulanes_device::cuda::{self, Libraries};

use crate::error::Error;

/// The driver, GPUs and libraries that a runtime would find. Each error says what to install.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Installation {
    /// The newest CUDA that the driver supports, such as `13.0`.
    pub driver: Result<String, Error>,
    /// By ordinal.
    pub gpus: Result<Vec<Gpu>, Error>,
    /// NVRTC, cuBLAS and cuDNN. Without cuDNN, all but convolutions and RNNs still works.
    pub libraries: Vec<Library>,
}

/// One GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: usize,
    /// Its compute capability, major and minor.
    pub capability: (u32, u32),
    /// What kernels are compiled to for it, or why it cannot be used. It is a cubin's architecture, such
    /// as `sm_90`, or that of PTX, such as `compute_90`, if the GPU is newer than NVRTC.
    pub kernel_target: Result<String, Error>,
}

/// One of NVIDIA's libraries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Library {
    /// Its name, such as `cuDNN`.
    pub name: &'static str,
    /// The copy that was loaded, or why none could be.
    pub file: Result<LibraryFile, Error>,
}

/// A library that was loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LibraryFile {
    /// Where it is.
    pub path: PathBuf,
    /// Its version, such as `9.14.0`.
    pub version: String,
}

impl Installation {
    /// Loads the driver and the libraries as a runtime would. See
    /// [`RuntimeBuilder::library_folder`](crate::RuntimeBuilder::library_folder).
    pub fn probe(library_folder: Option<&Path>) -> Result<Self, Error> {
        let loaded = Libraries::load(library_folder).map_err(Error::of_device)?;
        let libraries = loaded.report().map(|(name, found)| Library {
            name,
            file: match found {
                Ok(found) => {
                    Ok(LibraryFile { path: found.path.clone(), version: found.version.clone() })
                }
                Err(error) => Err(Error::of_device(error.clone())),
            },
        });
        let gpu = |info: cuda::GpuInfo| Gpu {
            kernel_target: (info.check_usable().and_then(|()| loaded.compiler(&info)))
                .map(|compiler| compiler.architecture())
                .map_err(Error::of_device),
            name: info.name,
            memory_bytes: info.memory,
            capability: info.capability,
        };
        Ok(Self {
            driver: (cuda::driver_version().map_err(Error::of_device))
                .map(|version| version.to_string()),
            gpus: (cuda::gpus().map_err(Error::of_device))
                .map(|gpus| gpus.into_iter().map(gpu).collect()),
            libraries: libraries.into(),
        })
    }
}
