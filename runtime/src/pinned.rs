//! Host memory that a GPU reads without staging.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use gpulanes_device::DeviceError;
use gpulanes_device::cuda::PinnedBlock;

use crate::{Element, Error, Scope};

/// Elements in pinned host memory, as a slice. See [`Scope::pinned`].
///
/// Dropping it keeps its memory for the next request of about its size. It stays valid after a shutdown.
pub struct Pinned<T> {
    memory: Memory,
    bytes: usize,
    element: PhantomData<T>,
}

enum Memory {
    Pinned(PinnedBlock),
    /// The CPU device reads any memory in place.
    Plain(Vec<u64>),
}

impl Scope {
    /// Returns room for `len` elements that this scope's device can read in place. Fill it, and pass it, or
    /// anything that owns it, as the data of an upload or a [`host_replay`](Scope::host_replay).
    ///
    /// ```
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = gpulanes::Runtime::builder().build()?;
    /// let mut image = rt.pinned::<f32>(3 * 224 * 224)?;
    /// image.fill(0.5);
    /// let x = rt.upload(image, [1, 3, 224, 224])?;
    /// # Ok(()) }
    /// ```
    ///
    /// The elements start with any values, such as those of a buffer that was dropped. If none of about this size
    /// has been dropped, the call blocks while memory is pinned, for about half a millisecond a MiB.
    /// If more than 256 MiB are idle then, it first frees those, which may wait for the GPU.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>, Error> {
        self.core.check_process()?;
        self.device_health()?;
        let bytes = len.saturating_mul(size_of::<T>());
        let memory = match self.device().pinned() {
            Some(pool) => pool.allocate(bytes).map(Memory::Pinned),
            None => bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()))
                .map(Memory::Plain)
                .map_err(|()| DeviceError::OutOfMemory { call: "pinning memory" }),
        };
        let memory = memory.map_err(|error| match error {
            DeviceError::OutOfMemory { .. } => Error::Unavailable {
                reason: format!("the host cannot pin memory for {len} elements of {}", T::DTYPE),
            },
            error => Error::of_device(error),
        })?;
        let mut pinned = Pinned { memory, bytes, element: PhantomData };
        // A mutable view makes the elements valid, whatever the memory held.
        let _: &mut [T] = &mut pinned;
        Ok(pinned)
    }

    /// Returns a copy of `bytes` in memory from [`pinned`](Self::pinned), for a caller that cannot give its own
    /// memory to the runtime. Several threads share a large copy, which is the only one that the host makes.
    pub fn pinned_copy(&self, bytes: &[u8]) -> Result<Pinned<u8>, Error> {
        let mut pinned = self.pinned(bytes.len())?;
        match &mut pinned.memory {
            Memory::Pinned(block) => self.device().fill_pinned(block, bytes),
            Memory::Plain(_) => pinned.copy_from_slice(bytes),
        }
        Ok(pinned)
    }
}

impl<T: Element> Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let all = match &self.memory {
            Memory::Pinned(block) => block.bytes(),
            Memory::Plain(words) => cast_slice(words),
        };
        T::view(&all[..self.bytes]).expect("only valid elements have been written")
    }
}

impl<T: Element> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let all = match &mut self.memory {
            Memory::Pinned(block) => block.bytes_mut(),
            Memory::Plain(words) => cast_slice_mut(words),
        };
        T::view_mut(&mut all[..self.bytes])
    }
}

impl<T: Element> AsRef<[T]> for Pinned<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({} [{}])", T::DTYPE, self.len())
    }
}
