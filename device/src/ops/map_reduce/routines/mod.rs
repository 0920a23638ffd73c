//! The passes that index by data, and so have a kernel and a CPU form of their own instead of a formula.

mod cumsum;
mod gather;
mod lines;
mod roi_align;
mod scatter;
mod sort;
mod suppression;

use smallvec::SmallVec;

pub use self::roi_align::RoiAlign;
pub use self::scatter::Combine;
pub use self::suppression::Suppression;
use super::Place;
use super::gpu::MAX_BLOCKS;
use crate::backend::GpuLane;
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Kernel, KernelSpec, LaunchConfig, Source, argument};
use crate::tensor::{DType, View};

pub(super) type Places = SmallVec<[Place; 4]>;

pub(super) trait Routine: Send + Sync {
    /// The places that it uses, and how many of the first ones it only reads.
    fn places(&self) -> (Places, usize);

    fn spec(&self) -> Spec;

    /// Runs it on the CPU. The operands of `host` are its places.
    fn run(&self, host: Host<'_>);

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with `views` where its places are, and
    /// with the kernel of its spec.
    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Cumsum,
    Gather,
    RoiAlign,
    Scatter,
    Sort,
    Suppression,
}

/// A routine's kernel, and the dtypes that its code calls `T` and `U`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spec(Kind, DType, DType);

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let (name, code) = match self.0 {
            Kind::Cumsum => ("cumsum", include_str!("cumsum.cu")),
            Kind::Gather => ("gather", include_str!("gather.cu")),
            Kind::RoiAlign => ("roi_align", include_str!("roi_align.cu")),
            Kind::Scatter => ("scatter", include_str!("scatter.cu")),
            Kind::Sort => ("sort", include_str!("sort.cu")),
            Kind::Suppression => ("suppression", include_str!("suppression.cu")),
        };
        let (first, second, lines) =
            (self.1.in_cuda(), self.2.in_cuda(), include_str!("lines.cuh"));
        let code = format!("typedef {first} T;\ntypedef {second} U;\n{lines}{code}");
        Source::new(format!("{name}_{}", self.1), &code)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Launcher<'a>(pub(super) &'a Kernel, pub(super) &'a GpuLane);

impl Launcher<'_> {
    /// Every routine's kernel waits for its predecessors, and loops if it has too few blocks.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn launch<P>(
        self,
        blocks: usize,
        threads: usize,
        params: &P,
    ) -> Result<(), DeviceError> {
        let config = LaunchConfig::linear(blocks.min(MAX_BLOCKS), threads).dependent();
        // SAFETY: the caller meets this function's contract.
        unsafe { self.0.launch(self.1, config, &[argument(params)]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn every_kernel_compiles() {
        use DType::*;
        let specs = [
            Spec(Kind::Cumsum, F16, F16),
            Spec(Kind::Cumsum, I8, I8),
            Spec(Kind::Gather, Bool, I32),
            Spec(Kind::Gather, F32, I64),
            Spec(Kind::RoiAlign, BF16, F64),
            Spec(Kind::Scatter, Bool, Bool),
            Spec(Kind::Scatter, F16, F16),
            Spec(Kind::Sort, U64, U64),
            Spec(Kind::Sort, BF16, BF16),
            Spec(Kind::Suppression, F16, F32),
        ];
        assert_compiles(specs.map(|spec| (spec, (7, 5))));
    }
}
