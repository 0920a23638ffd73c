//! Moves `f32` values into and out of tensors of any dtype and placement, and compares them.

use std::fmt::Debug;
use std::pin::Pin;
use std::task::{Context, Waker};

use gpulanes::{DType, Layout, Scope, Tensor, bf16, f16};
use rand::RngExt;
use rand::rngs::StdRng;

/// The dtypes that are computed in `f32`.
pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// Every dtype that can be computed with.
pub const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];
const CANARY: f32 = 77.0;

/// Random multiples of `scale / 64` between `-scale` and `scale`. If `scale` is a power of two,
/// every float dtype holds them exactly.
pub fn random(rng: &mut StdRng, shape: &[usize], scale: f32) -> Vec<f32> {
    let len = shape.iter().product();
    (0..len).map(|_| rng.random_range(-64..=64) as f32 * scale / 64.0).collect()
}

/// Rounds `values` and writes them over `tensor`.
pub fn write(scope: &Scope, tensor: &Tensor, values: &[f32]) {
    let (each, shape) = (values.iter().copied(), tensor.shape());
    let upload = match tensor.dtype() {
        DType::F16 => scope.prepare_upload(Vec::from_iter(each.map(f16::from_f32)), shape),
        DType::BF16 => scope.prepare_upload(Vec::from_iter(each.map(bf16::from_f32)), shape),
        DType::F64 => scope.prepare_upload(Vec::from_iter(each.map(f64::from)), shape),
        DType::I64 => scope.prepare_upload(Vec::from_iter(each.map(|value| value as i64)), shape),
        _ => scope.prepare_upload(values.to_vec(), shape),
    };
    upload.overwrite(tensor).submit().expect("the upload is accepted");
}

/// Submits a read now, and returns a function that waits for its values.
pub fn start_read(tensor: &Tensor) -> Box<dyn FnOnce() -> Vec<f32> + Send> {
    fn start<T: gpulanes::Element>(
        tensor: &Tensor,
        convert: fn(T) -> f32,
    ) -> Box<dyn FnOnce() -> Vec<f32> + Send> {
        let reading = tensor.read::<T>();
        Box::new(move || {
            reading.wait().expect("the read succeeds").into_iter().map(convert).collect()
        })
    }
    match tensor.dtype() {
        DType::F16 => start::<f16>(tensor, f32::from),
        DType::BF16 => start::<bf16>(tensor, f32::from),
        DType::F64 => start::<f64>(tensor, |value| value as f32),
        DType::I64 => start::<i64>(tensor, |value| value as f32),
        _ => start::<f32>(tensor, |value| value),
    }
}

/// The elements, as `f32`.
pub fn read(tensor: &Tensor) -> Vec<f32> {
    start_read(tensor)()
}

/// A new `f32` tensor of `len` elements that are all `value`.
pub fn constant(scope: &Scope, len: usize, value: f32) -> Tensor {
    scope.full(DType::F32, [len], value).submit().expect("the fill is accepted")
}

/// The first element of an `f32` tensor, or the error of reading it.
pub fn scalar(tensor: &Tensor) -> Result<f32, gpulanes::Error> {
    tensor.read().wait().map(|values| values[0])
}

/// Polls `future` once, and returns whether it is still pending.
pub fn is_pending(future: &mut (impl Future + Unpin)) -> bool {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

/// The error of a few roundings of a value near one in `dtype`.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        _ => 1e-5,
    }
}

/// Asserts that the values agree within `tolerance`. The tolerance is relative to the largest
/// expected value if that exceeds one, and absolute otherwise.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl Debug) {
    assert_eq!(found.len(), expected.len(), "{case:?}");
    let allowed = tolerance * expected.iter().fold(1f32, |max, value| max.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= allowed,
            "element {index} is {found}, not {expected}: {case:?}"
        );
    }
}

/// Where in a buffer a test puts an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The operand is the whole of a new tensor.
    Whole(Layout),
    /// The operand is the middle channels of a larger tensor, with eight more on each side.
    Channels(Layout),
    /// The operand is row-major, and starts one element into its buffer.
    Misaligned,
    /// The operand's first axis is innermost in memory.
    Reversed,
}

/// An operand surrounded by canary values, which reveal a write outside it.
pub struct Placed {
    /// The operand.
    pub tensor: Tensor,
    surroundings: Vec<Tensor>,
}

impl Placement {
    /// A whole row-major tensor.
    pub const ROW_MAJOR: Self = Self::Whole(Layout::RowMajor);
    /// Every placement.
    pub const ALL: [Self; 6] = [
        Self::ROW_MAJOR,
        Self::Whole(Layout::ChannelsLast),
        Self::Channels(Layout::RowMajor),
        Self::Channels(Layout::ChannelsLast),
        Self::Misaligned,
        Self::Reversed,
    ];

    /// Uploads `values`, which are in row-major order.
    pub fn place(self, scope: &Scope, dtype: DType, shape: &[usize], values: &[f32]) -> Placed {
        let placed = self.try_place(scope, dtype, shape).expect("the views exist");
        write(scope, &placed.tensor, values);
        placed
    }

    fn try_place(
        self,
        scope: &Scope,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Placed, gpulanes::Error> {
        let buffer =
            |shape: &[usize], layout| scope.full(dtype, shape, CANARY).layout(layout).submit();
        let middle = |whole: Tensor, axis, margin, len| {
            let surroundings =
                vec![whole.narrow(axis, 0, margin)?, whole.narrow(axis, margin + len, margin)?];
            Ok((whole.narrow(axis, margin, len)?, surroundings))
        };
        let (tensor, surroundings) = match self {
            Self::Whole(layout) => (buffer(shape, layout)?, Vec::new()),
            Self::Channels(layout) => {
                let (axis, mut wider) = (1.min(shape.len() - 1), shape.to_vec());
                wider[axis] += 16;
                middle(buffer(&wider, layout)?, axis, 8, shape[axis])?
            }
            Self::Misaligned => {
                let len = shape.iter().product();
                let (flat, surroundings) =
                    middle(buffer(&[len + 2], Layout::RowMajor)?, 0, 1, len)?;
                (flat.reshape(shape)?, surroundings)
            }
            Self::Reversed => {
                let reversed: Vec<_> = shape.iter().rev().copied().collect();
                let order: Vec<_> = (0..shape.len()).rev().collect();
                (buffer(&reversed, Layout::RowMajor)?.permute(order)?, Vec::new())
            }
        };
        Ok(Placed { tensor, surroundings })
    }
}

impl Placed {
    /// Checks that the canaries are intact, and returns the operand's elements.
    pub fn read(&self) -> Vec<f32> {
        let mut canaries = self.surroundings.iter().flat_map(read);
        assert!(canaries.all(|value| value == CANARY), "a task wrote outside {:?}", self.tensor);
        read(&self.tensor)
    }
}
