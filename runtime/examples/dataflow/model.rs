//! A small convolutional classifier with fixed weights, and images for it.

use gpulanes::{Error, Scope, Tensor};

pub const CLASSES: usize = 4;
const BATCH: usize = 16;
const SIDE: usize = 12;
const FEATURES: usize = 8;

#[derive(Clone)]
pub struct Model {
    scope: Scope,
    pub filter: Tensor,
    head: Tensor,
}

impl Model {
    /// Uploads the weights. This may block, so call it before the dataflow starts.
    pub fn new(scope: &Scope) -> Result<Self, Error> {
        Ok(Self {
            scope: scope.clone(),
            filter: scope.upload(noise(1, FEATURES * 9), [FEATURES, 1, 3, 3])?,
            head: scope.upload(noise(2, CLASSES * FEATURES), [CLASSES, FEATURES])?,
        })
    }

    /// Each image's score for each class. Every submit is awaited, so a full queue, a new shape or
    /// the pool's growth never blocks the caller's thread.
    pub async fn scores(self, images: Vec<f32>) -> Result<Vec<f32>, Error> {
        let Self { scope, filter, head } = self;
        let x = scope.prepare_upload(images, [BATCH, 1, SIDE, SIDE]).submit_async().await?;
        let maps = scope.conv(&x, &filter).stride([4, 4]).submit_async().await?;
        let features = scope.mean(&maps, [2, 3]).submit_async().await?;
        let features = features.reshape([BATCH, FEATURES])?;
        let scores = scope.linear(&features, &head).submit_async().await?;
        scope.prepare_read(&scores).submit_async().await?.await
    }
}

/// The images of a batch, which are the same on every worker.
pub fn images(batch: u64) -> Vec<f32> {
    noise(3 + batch, BATCH * SIDE * SIDE)
}

/// Pseudo-random values from -1 to 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    std::iter::repeat_with(next).take(len).collect()
}
