//! Sums and copies: the kernels that every op, transfer and graph may need at any moment.
//!
//! They are loaded with the device, so that using them never waits for the compiler.

mod axes;
mod copy_table;

use std::ops::Range;

use self::axes::{Axes, BATCH, PACKET, RESIDENT_THREADS, SmallAxes, THREADS};
use self::copy_table::{CAPACITIES, LAYOUTS};
pub(crate) use self::copy_table::{CopyTable, ViewCopy};
use super::cache::KernelCache;
use super::launch::{Argument, LaunchStream, argument};
use super::loaded::Kernel;
use super::source::{KernelSpec, Source, number_word};
use crate::cuda::LaunchConfig;
use crate::cuda::graph::{Executable, Node};
use crate::error::DeviceError;
use crate::tensor::{DType, View, Walk};

/// This many blocks fill any GPU. Beyond that, each thread loops.
const MAX_BLOCKS: usize = 1 << 16;

/// The dtypes that can be summed, in the order of their discriminants.
const DTYPES: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::F64, DType::I64];
const COPY_SIZES: [usize; 5] = [1, 2, 4, 8, PACKET];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Spec {
    Sum { dtype: DType, in_packets: bool },
    Copy { bytes: usize },
    CopyTable { rows: usize },
}

impl Spec {
    /// Returns every spec, in the order of [`Spec::index`].
    fn all() -> impl Iterator<Item = Self> {
        let sums =
            DTYPES.map(|dtype| [false, true].map(|in_packets| Self::Sum { dtype, in_packets }));
        (sums.into_iter().flatten())
            .chain(COPY_SIZES.map(|bytes| Self::Copy { bytes }))
            .chain(CAPACITIES.map(|rows| Self::CopyTable { rows }))
    }

    fn index(self) -> usize {
        match self {
            Self::Sum { dtype, in_packets } => 2 * dtype as usize + usize::from(in_packets),
            Self::Copy { bytes } => 2 * DTYPES.len() + bytes.ilog2() as usize,
            Self::CopyTable { rows } => {
                2 * DTYPES.len() + COPY_SIZES.len() + usize::from(rows > CAPACITIES[0])
            }
        }
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let shared = format!("#define BATCH {BATCH}\n{}", include_str!("copy.cuh"));
        let (name, constants) = match *self {
            Self::Sum { dtype, in_packets } => {
                let width = if in_packets { PACKET / dtype.size() } else { 1 };
                let constants =
                    format!("#define IS_COPY 0\n#define WIDTH {width}\ntypedef {dtype} T;");
                (format!("sum_{dtype}x{width}"), constants)
            }
            Self::Copy { bytes } => {
                let word = match bytes {
                    1 => "unsigned char",
                    2 => "unsigned short",
                    4 => "unsigned",
                    8 => "u64",
                    _ => "uint4",
                };
                (format!("copy_{bytes}"), format!("#define IS_COPY 1\ntypedef {word} T;\n{shared}"))
            }
            Self::CopyTable { rows } => {
                let constants = format!("#define ROWS {rows}\n#define LAYOUTS {LAYOUTS}");
                let code = format!("{constants}\n{shared}{}", include_str!("copy_table.cu"));
                return Source::new(format!("copy_table_{rows}"), &code);
            }
        };
        Source::new(name, &format!("{constants}\n{}", include_str!("kernels.cu")))
            .parameters(3)
            .tables()
    }
}

/// The options of a sum of up to three inputs. The sum is computed in at least `f32` precision.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    /// A constant that is added to the inputs.
    pub constant: Option<f64>,
    /// A sum below this is raised to it, so zero makes a ReLU. NaN stays NaN.
    pub floor: f64,
    /// The result is added to the output.
    pub accumulate: bool,
}

impl Sum {
    /// Writes the sum of the inputs, or zero if there are none.
    pub const PLAIN: Self = Self { constant: None, floor: f64::NEG_INFINITY, accumulate: false };

    /// Whether the built-in kernels can fill a tensor of this dtype.
    pub fn takes(dtype: DType) -> bool {
        DTYPES.contains(&dtype)
    }

    /// Returns the initial value that the inputs are added to. Adding to negative zero changes
    /// nothing, not even the sign of a zero.
    pub(crate) fn start(&self, inputs: usize) -> f64 {
        self.constant.unwrap_or(if inputs == 0 { 0.0 } else { -0.0 })
    }
}

/// The loaded kernels.
pub(crate) struct Builtins(Vec<Kernel>);

impl Builtins {
    /// Starts compiling the kernels, so that this overlaps with the rest of opening a device.
    pub(crate) fn prefetch(cache: &KernelCache) {
        Spec::all().for_each(|spec| cache.prefetch(&spec));
    }

    pub(crate) fn load(cache: &KernelCache) -> Result<Self, DeviceError> {
        Spec::all().map(|spec| cache.get(&spec)).collect::<Result<_, _>>().map(Self)
    }

    /// Sums up to three `inputs`, which have the output's dtype and broadcast to its shape.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], with these views. Each input is the output itself or disjoint
    /// from it.
    pub(crate) unsafe fn sum<'a>(
        &self,
        stream: LaunchStream<'_>,
        sum: Sum,
        inputs: impl IntoIterator<Item = &'a View>,
        output: &View,
    ) -> Result<(), DeviceError> {
        // Absent inputs get the output's layout, so that they prevent neither merging axes nor
        // using packets.
        let (mut geometries, mut views) = ([output.geometry; 4], [output.address; 4]);
        let mut count = 0;
        for input in inputs {
            count += 1;
            (geometries[count], views[count]) =
                (input.geometry.broadcast(output.dims()), input.address);
        }
        let number = |number| number_word(number, output.dtype.size() == 8);
        let terms = Terms {
            views,
            start: number(sum.start(count)),
            floor: number(sum.floor),
            inputs: count as i32,
            accumulate: sum.accumulate.into(),
        };
        let mut axes = Axes::new(&Walk::physical(geometries.each_ref()));
        let spec = Spec::Sum { dtype: output.dtype, in_packets: axes.pack(views, output.dtype) };
        let threads = axes.count();
        let arguments = [argument(&terms), argument(&axes), argument(&threads)];
        // SAFETY: the caller meets this function's contract, and the axes reach exactly the views'
        // elements.
        unsafe { self.launch(stream, spec, threads, &arguments) }
    }

    /// Copies between views of one shape and dtype. With a `range`, it copies only those elements,
    /// counted in row-major order, and only they need to exist.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], with these views.
    pub(crate) unsafe fn copy(
        &self,
        stream: LaunchStream<'_>,
        from: &View,
        to: &View,
        range: Option<Range<usize>>,
    ) -> Result<(), DeviceError> {
        let geometries = [&to.geometry, &from.geometry];
        let mut axes = match range {
            Some(_) => Axes::new(&Walk::logical(geometries)),
            None => Axes::new(&Walk::physical(geometries)),
        };
        let in_packets = range.is_none() && axes.pack([to.address, from.address], to.dtype);
        let spec = Spec::Copy { bytes: if in_packets { PACKET } else { to.dtype.size() } };
        let range = range.unwrap_or_else(|| 0..axes.count());
        let threads = range.len().div_ceil(BATCH).max(range.len().min(RESIDENT_THREADS));
        let small = SmallAxes::new(&axes).unwrap_or_default();
        let ends = Ends { to: to.address, from: from.address, first: range.start, end: range.end };
        let arguments = [argument(&ends), argument(&axes), argument(&small)];
        // SAFETY: the caller meets this function's contract, and the axes reach exactly the views'
        // elements.
        unsafe { self.launch(stream, spec, threads, &arguments) }
    }

    /// Makes the copies of `table` in one launch.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], with the table's views. No copy writes what another uses.
    pub(crate) unsafe fn copy_all(
        &self,
        stream: LaunchStream<'_>,
        table: &CopyTable,
    ) -> Result<(), DeviceError> {
        let (spec, threads) =
            (Spec::CopyTable { rows: table.capacity() }, table.blocks() * THREADS);
        // SAFETY: the caller meets this function's contract.
        unsafe { self.launch(stream, spec, threads, &[argument(table.bytes())]) }
    }

    /// Has later launches of `graph` make the copies of `table` at `node`.
    ///
    /// # Safety
    /// The context is current, and `node` was captured from [`Builtins::copy_all`] with a table for as many copies.
    pub(crate) unsafe fn set_copies(
        &self,
        graph: &mut Executable,
        node: Node,
        table: &CopyTable,
    ) -> Result<(), DeviceError> {
        let kernel = self.0[Spec::CopyTable { rows: table.capacity() }.index()].function();
        let config = LaunchConfig::linear(table.blocks(), THREADS);
        let arguments = &mut [table.bytes().as_ptr().cast_mut().cast()];
        // SAFETY: the caller meets this function's contract, and the kernel's one parameter is the table.
        unsafe { kernel.set_node(graph, node, &config, arguments) }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn launch(
        &self,
        stream: LaunchStream<'_>,
        spec: Spec,
        threads: usize,
        arguments: &[Argument<'_>],
    ) -> Result<(), DeviceError> {
        let config = LaunchConfig::linear(threads.div_ceil(THREADS).min(MAX_BLOCKS), THREADS);
        // SAFETY: the caller meets this function's contract. All these kernels wait for their
        // predecessors.
        unsafe { self.0[spec.index()].launch(stream, config.dependent(), arguments) }
    }
}

#[repr(C)]
struct Ends {
    to: usize,
    from: usize,
    first: usize,
    end: usize,
}

#[repr(C)]
struct Terms {
    views: [usize; 4],
    start: usize,
    floor: usize,
    inputs: i32,
    accumulate: i32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn every_kernel_compiles_and_has_the_right_index() {
        for (index, spec) in Spec::all().enumerate() {
            assert_eq!(spec.index(), index, "{spec:?}");
        }
        assert_compiles(Spec::all().map(|spec| (spec, (7, 5))));
    }
}
