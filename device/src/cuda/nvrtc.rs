//! The binding of NVRTC, NVIDIA's run-time compiler of CUDA C.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;

use super::ffi::{api, warn_if_not_freed};
use crate::error::{CudaVersion, DeviceError};

api! {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> u32;
    fn nvrtcGetErrorString(u32) -> *const c_char;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> u32;
    fn nvrtcGetSupportedArchs(*mut c_int) -> u32;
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
    fn nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> u32;
    fn nvrtcGetPTX(nvrtcProgram, *mut c_char) -> u32;
}

/// Makes an NVRTC call, and names it in the error.
macro_rules! nvrtc {
    ($api:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($call), ($api.$call)($($argument),*))
    };
}

impl Api {
    fn check(&self, call: &'static str, status: u32) -> Result<(), DeviceError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the call returns a static string for any value.
        let name = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) };
        let status = format!("{} ({status})", name.to_string_lossy());
        Err(DeviceError::Call { call, status })
    }

    pub(super) fn version(&self) -> Result<CudaVersion, DeviceError> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the call writes two integers.
        unsafe { nvrtc!(self, nvrtcVersion(&mut major, &mut minor)) }?;
        Ok(CudaVersion::new(major.unsigned_abs(), minor.unsigned_abs()))
    }

    /// Returns the compute capabilities that this NVRTC can compile for.
    pub(super) fn architectures(&self) -> Result<Vec<(u32, u32)>, DeviceError> {
        let mut count = 0;
        // SAFETY: the call writes one integer.
        unsafe { nvrtc!(self, nvrtcGetNumSupportedArchs(&mut count)) }?;
        let mut numbers = vec![0; count.unsigned_abs() as usize];
        // SAFETY: the call writes as many integers as were just counted.
        unsafe { nvrtc!(self, nvrtcGetSupportedArchs(numbers.as_mut_ptr())) }?;
        let numbers = numbers.into_iter().map(c_int::unsigned_abs);
        Ok(numbers.map(|number| (number / 10, number % 10)).collect())
    }
}

/// A source text that has been compiled. Threads may compile different programs at once.
pub(super) struct Program<'a> {
    api: &'a Api,
    raw: nvrtcProgram,
}

impl<'a> Program<'a> {
    /// Compiles `source`. If that fails, the error holds the compiler's log.
    pub(super) fn compile(
        api: &'a Api,
        source: &str,
        flags: &[String],
    ) -> Result<Self, DeviceError> {
        let text = |text: &str| CString::new(text).map_err(|e| DeviceError::Body(e.to_string()));
        let source = text(source)?;
        let flags = flags.iter().map(|flag| text(flag)).collect::<Result<Vec<_>, _>>()?;
        let flags = Vec::from_iter(flags.iter().map(|flag| flag.as_ptr()));
        let (mut raw, name, none) = (ptr::null_mut(), c"kernels.cu".as_ptr(), ptr::null());
        // SAFETY: the strings end in a zero byte, and the call writes one handle.
        unsafe { nvrtc!(api, nvrtcCreateProgram(&mut raw, source.as_ptr(), name, 0, none, none)) }?;
        let program = Self { api, raw };
        // SAFETY: the program is alive, and each flag ends in a zero byte.
        match unsafe { nvrtc!(api, nvrtcCompileProgram(raw, flags.len() as c_int, flags.as_ptr())) }
        {
            Ok(()) => Ok(program),
            Err(error) => Err(DeviceError::Unsupported(format!("{error}\n{}", program.log()?))),
        }
    }

    fn log(&self) -> Result<String, DeviceError> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        unsafe { nvrtc!(self.api, nvrtcGetProgramLogSize(self.raw, &mut len)) }?;
        let mut log = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { nvrtc!(self.api, nvrtcGetProgramLog(self.raw, log.as_mut_ptr().cast())) }?;
        Ok(CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into())
    }

    pub(super) fn cubin(&self) -> Result<Vec<u8>, DeviceError> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        unsafe { nvrtc!(self.api, nvrtcGetCUBINSize(self.raw, &mut len)) }?;
        let mut cubin = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { nvrtc!(self.api, nvrtcGetCUBIN(self.raw, cubin.as_mut_ptr().cast())) }?;
        Ok(cubin)
    }

    /// Returns the PTX, with the final zero byte that the driver needs.
    pub(super) fn ptx(&self) -> Result<Vec<u8>, DeviceError> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        unsafe { nvrtc!(self.api, nvrtcGetPTXSize(self.raw, &mut len)) }?;
        let mut ptx = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { nvrtc!(self.api, nvrtcGetPTX(self.raw, ptx.as_mut_ptr().cast())) }?;
        Ok(ptx)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the program, which is not used again.
        warn_if_not_freed(unsafe { nvrtc!(self.api, nvrtcDestroyProgram(&mut self.raw)) });
    }
}
