//! Compiles CUDA C to machine code, and keeps the result on disk.

use std::ffi::{CStr, CString, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::Path;
use std::{fs, ptr};

use cudarc::nvrtc::sys::nvrtcProgram;

use super::freed;
use super::libraries::api;
use crate::error::DeviceError;

/// The folder of this version of the cache. A file there is the checksum of a cubin (eight bytes,
/// little-endian) and then the cubin. One that does not match is compiled again and replaced.
const CACHE_FOLDER: &str = "kernels-v1";

api! {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> u32;
    fn nvrtcGetErrorString(u32) -> *const c_char;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int,
        *const *const c_char, *const *const c_char
    ) -> u32;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> u32;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> u32;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> u32;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> u32;
}

macro_rules! nvrtc {
    ($api:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($call), ($api.$call)($($argument),*))
    };
}

struct Program<'a> {
    api: &'a Api,
    raw: nvrtcProgram,
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        freed(unsafe { nvrtc!(self.api, nvrtcDestroyProgram(&mut self.raw)) });
    }
}

impl Api {
    fn check(&self, call: &'static str, status: u32) -> Result<(), DeviceError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any value.
        let name = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) };
        let status = format!("{} ({status})", name.to_string_lossy());
        Err(DeviceError::Call { call, status })
    }

    pub(super) fn version(&self) -> Result<String, DeviceError> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: writes two integers.
        unsafe { nvrtc!(self, nvrtcVersion(&mut major, &mut minor)) }?;
        Ok(format!("{major}.{minor}"))
    }

    /// A cubin rather than PTX, which a driver older than this compiler would refuse.
    pub(super) fn cubin(
        &self,
        source: &str,
        capability: (u32, u32),
    ) -> Result<Vec<u8>, DeviceError> {
        let name = format!("{:016x}", checksum((source, capability, self.version()?)));
        let path = crate::folders::cache().map(|folder| folder.join(CACHE_FOLDER).join(name));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let cubin = self.compile(source, capability)?;
        if let Some(Err(error)) = path.as_deref().map(|path| write_cached(path, &cubin)) {
            tracing::debug!(%error, ?path, "a compiled kernel was not cached");
        }
        Ok(cubin)
    }

    fn compile(&self, source: &str, (major, minor): (u32, u32)) -> Result<Vec<u8>, DeviceError> {
        let text = |text: &str| CString::new(text).map_err(|e| DeviceError::Body(e.to_string()));
        let (source, target) = (text(source)?, text(&format!("-arch=sm_{major}{minor}"))?);
        let (mut raw, name, none) = (ptr::null_mut(), c"kernels.cu".as_ptr(), ptr::null());
        // SAFETY: the strings are terminated, and each buffer has the size that NVRTC asked for.
        unsafe {
            nvrtc!(self, nvrtcCreateProgram(&mut raw, source.as_ptr(), name, 0, none, none))?;
            let _program = Program { api: self, raw };
            let mut len = 0;
            if let Err(error) = nvrtc!(self, nvrtcCompileProgram(raw, 1, &target.as_ptr())) {
                nvrtc!(self, nvrtcGetProgramLogSize(raw, &mut len))?;
                let mut log = vec![0u8; len];
                nvrtc!(self, nvrtcGetProgramLog(raw, log.as_mut_ptr().cast()))?;
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                return Err(DeviceError::Unsupported(format!("{error}\n{log}")));
            }
            nvrtc!(self, nvrtcGetCUBINSize(raw, &mut len))?;
            let mut cubin = vec![0u8; len];
            nvrtc!(self, nvrtcGetCUBIN(raw, cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        }
    }
}

/// It may differ between Rust releases, which only costs a compilation.
fn checksum(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (sum, cubin) = file.split_first_chunk()?;
    (u64::from_le_bytes(*sum) == checksum(cubin)).then(|| cubin.to_vec())
}

fn write_cached(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(cubin).to_le_bytes())?;
    file.write_all(cubin)?;
    file.persist(path)?;
    Ok(())
}

/// `None` without NVRTC, which it says.
#[cfg(test)]
pub(crate) fn compile_or_skip(
    source: &str,
    capability: (u32, u32),
) -> Option<Result<Vec<u8>, DeviceError>> {
    let api = super::Libraries::load(None).unwrap().nvrtc().inspect_err(|error| {
        assert!(
            std::env::var_os("GPULANES_REQUIRE_CUDA").is_none_or(|value| value != "1"),
            "{error}"
        );
        writeln!(io::stderr(), "SKIPPED compiling kernels: no NVRTC").unwrap();
    });
    Some(api.ok()?.compile(source, capability))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::Kernels;

    #[test]
    fn a_damaged_cache_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel");
        write_cached(&path, b"machine code").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for len in 0..whole.len() {
            fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }

    #[test]
    fn the_kernels_compile_for_old_and_new_cards() {
        for capability in [(7, 5), (9, 0)] {
            let Some(cubin) = compile_or_skip(Kernels::SOURCE, capability) else { return };
            assert!(cubin.unwrap().starts_with(b"\x7fELF"));
        }
        let error = compile_or_skip("oops", (9, 0)).unwrap().unwrap_err().to_string();
        assert!(error.contains("kernels.cu"), "{error}");
    }
}
