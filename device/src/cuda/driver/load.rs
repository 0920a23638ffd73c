//! Loads the driver, once for the process.
//!
//! The toolkit has a stub of the driver to link against, whose every function fails. It is named
//! `libcuda.so`, which is never opened here, but container images often link `libcuda.so.1` to it too.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

use super::api::Api;
use crate::error::{DeviceError, LoadError};

const FILE_NAME: &str = "libcuda.so.1";
/// `CUDA_ERROR_STUB_LIBRARY`.
const STUB_STATUS: u32 = 34;
/// Where distributions, container runtimes and WSL put the driver.
const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/nvidia/lib64",
    "/usr/lib/wsl/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

/// Returns the driver's functions, and loads the driver on the first call.
#[inline]
pub(crate) fn api() -> Result<&'static Api, DeviceError> {
    static DRIVER: OnceLock<Result<Api, LoadError>> = OnceLock::new();
    DRIVER.get_or_init(load).as_ref().map_err(|error| error.clone().into())
}

fn load() -> Result<Api, LoadError> {
    match open(FILE_NAME.into()) {
        Err(LoadError::StubDriver) => {}
        outcome => return outcome,
    }
    // The loader stops at the first file of a name, so the real driver may be further down its path.
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&loader_path).filter(|folder| folder.is_absolute());
    (folders.chain(SYSTEM_FOLDERS.map(PathBuf::from)))
        .find_map(|folder| open(folder.join(FILE_NAME)).ok())
        .ok_or(LoadError::StubDriver)
}

/// Opens one file as the driver. A stub is closed again, so that cuBLAS and cuDNN get the real
/// driver when they ask for it by name.
fn open(file: PathBuf) -> Result<Api, LoadError> {
    // SAFETY: the file is NVIDIA's driver by its name, and loading it runs only its own initialisers.
    let library = unsafe { Library::new(&file) }.map_err(|_| LoadError::NoDriver)?;
    // SAFETY: the table is returned only if the library stays open.
    let api = unsafe { Api::bind(&library) };
    let version = api.cuDriverGetVersion.get().map_err(|_| LoadError::NoDriver)?;
    // SAFETY: the call writes one integer, and needs no initialisation.
    if unsafe { version(&mut 0) } == STUB_STATUS {
        return Err(LoadError::StubDriver);
    }
    std::mem::forget(library);
    Ok(api)
}
