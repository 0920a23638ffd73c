//! Random tensors whose every element the host can look up without holding a copy.

use gpulanes::{DType, Element, Error, Layout, Scope, Tensor, bf16, f16};
use rand::RngExt;
use rand::rngs::StdRng;

/// A larger tensor repeats its values with this period. It is prime, so no two rows are alike.
const PERIOD: usize = 1_048_573;

pub struct RandomTensor {
    pub tensor: Tensor,
    /// One period of the values, in memory order and rounded as the device holds them.
    period: Vec<f32>,
}

impl RandomTensor {
    /// Makes a tensor of values that are uniformly distributed between `-scale` and `scale`.
    pub fn new(
        scope: &Scope,
        rng: &mut StdRng,
        dtype: DType,
        (shape, layout): (&[usize], Layout),
        scale: f32,
    ) -> Result<Self, Error> {
        let tensor = scope.empty(dtype, shape).layout(layout).submit()?;
        let mut outer_to_inner: Vec<_> = (0..shape.len()).collect();
        outer_to_inner.sort_by_key(|&axis| std::cmp::Reverse(tensor.strides()[axis]));
        let flat = tensor.permute(outer_to_inner)?.reshape([tensor.len()])?;

        let mut filled = flat.len().min(PERIOD);
        let mut period: Vec<_> =
            (0..filled).map(|_| scale * rng.random_range(-1f32..1.0)).collect();
        let start = flat.narrow(0, 0, filled)?;
        match dtype {
            DType::F16 => upload(scope, &mut period, &start, f16::from_f32),
            DType::BF16 => upload(scope, &mut period, &start, bf16::from_f32),
            _ => upload(scope, &mut period, &start, |value| value),
        }?;
        while filled < flat.len() {
            let len = filled.min(flat.len() - filled);
            scope
                .copy(&flat.narrow(0, 0, len)?)
                .overwrite(&flat.narrow(0, filled, len)?)
                .submit()?;
            filled += len;
        }
        Ok(Self { tensor, period })
    }

    pub fn get(&self, index: &[usize]) -> f64 {
        let offset: usize =
            index.iter().zip(self.tensor.strides()).map(|(i, stride)| i * stride).sum();
        self.period[offset % PERIOD].into()
    }
}

fn upload<T: Element + Into<f32>>(
    scope: &Scope,
    values: &mut [f32],
    to: &Tensor,
    round: fn(f32) -> T,
) -> Result<Tensor, Error> {
    let rounded: Vec<T> = values.iter().map(|&value| round(value)).collect();
    values.iter_mut().zip(&rounded).for_each(|(value, &rounded)| *value = rounded.into());
    scope.prepare_upload(rounded, to.shape()).overwrite(to).submit()
}

/// All elements of a tensor of any dtype, in row-major order.
pub async fn read(tensor: &Tensor) -> Result<Vec<f32>, Error> {
    Ok(match tensor.dtype() {
        DType::F16 => tensor.read::<f16>().await?.into_iter().map(f32::from).collect(),
        DType::BF16 => tensor.read::<bf16>().await?.into_iter().map(f32::from).collect(),
        _ => tensor.read().await?,
    })
}
