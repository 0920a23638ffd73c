//! The argument of a custom op's CPU body.

use gpulanes_device::cpu::{Host, HostSlice};
use gpulanes_device::{Access, Operand};

use super::op::{OperandInfo, split_scratch};
use crate::error::check_dtype;
use crate::submit::Name;
use crate::{Element, Error};

/// The operands of a running task as slices, in the order of memory that their strides describe.
/// Overwritten operands and scratch memory start as zeros.
pub struct CpuTask<'a> {
    op: &'a str,
    operands: &'a [Operand],
    /// A mutable slice is taken out when the body asks for it.
    slices: Vec<Option<HostSlice<'a>>>,
}

impl<'a> CpuTask<'a> {
    pub(super) fn new(op: &'a str, host: Host<'a>) -> Self {
        let all = host.operands();
        let mut slices = host.into_slices();
        for (operand, slice) in all.iter().zip(&mut slices) {
            // Safe code must not see what an earlier owner of the block left there.
            if let (Access::Overwrite | Access::Scratch, HostSlice::Exclusive(bytes)) =
                (operand.access, slice)
            {
                bytes.fill(0);
            }
        }
        Self { op, operands: split_scratch(all).0, slices: slices.into_iter().map(Some).collect() }
    }

    /// The operand with this index, if there is one.
    pub fn operand(&self, index: usize) -> Option<OperandInfo<'a>> {
        self.operands.get(index).map(OperandInfo)
    }

    /// The elements of an operand that was declared with `reads`.
    pub fn read<T: Element>(&self, index: usize) -> Result<&'a [T], Error> {
        self.check::<T>(index)?;
        match self.slices[index] {
            Some(HostSlice::Shared(bytes)) => {
                T::view(bytes).ok_or_else(|| self.misuse(index, "holds a byte that is no bool"))
            }
            _ => Err(self.misuse(index, "is declared written, so `write` gives its elements")),
        }
    }

    /// The elements of an operand that was declared with `overwrites` or `updates`. Each such
    /// operand can be taken only once.
    pub fn write<T: Element>(&mut self, index: usize) -> Result<&'a mut [T], Error> {
        self.check::<T>(index)?;
        let problem = "is not declared written, or has been taken already";
        self.take(index).map(T::view_mut).ok_or_else(|| self.misuse(index, problem))
    }

    /// The scratch memory, which is at least as long as declared. Later calls get an empty slice.
    pub fn scratch(&mut self) -> &'a mut [u8] {
        self.take(self.operands.len()).unwrap_or_default()
    }

    fn take(&mut self, index: usize) -> Option<&'a mut [u8]> {
        let slot = self.slices.get_mut(index)?;
        match slot.take_if(|slice| matches!(slice, HostSlice::Exclusive(_)))? {
            HostSlice::Exclusive(bytes) => Some(bytes),
            HostSlice::Shared(_) => None,
        }
    }

    fn check<T: Element>(&self, index: usize) -> Result<(), Error> {
        let operand = self.operand(index).ok_or_else(|| self.misuse(index, "is not declared"))?;
        check_dtype(self.op, Name::Index(index), operand.dtype(), T::DTYPE)
    }

    fn misuse(&self, index: usize, problem: &str) -> Error {
        Error::setting(self.op, format_args!("operand {index} {problem}"))
    }
}
