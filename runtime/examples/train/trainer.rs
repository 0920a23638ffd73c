//! Feeds a model its batches, task by task or through one graph.

use std::f32::consts::PI;
use std::ops::Range;

use gpulanes::{DType, Error, Graph, Layout, Scope, Tensor};

use super::data::{BATCH, Batch, FRAMES, PITCHES};
use super::model::Model;

pub const STEPS: usize = 300;
const IMAGES: [usize; 4] = [BATCH, 1, PITCHES, FRAMES];
const PEAK_RATE: f32 = 0.005;

pub fn rate(step: usize) -> f32 {
    PEAK_RATE * (1.0 + (PI * step as f32 / STEPS as f32).cos()) / 2.0
}

pub struct Trainer<'a> {
    scope: &'a Scope,
    pub model: Model,
    graph: Option<Graph>,
}

impl<'a> Trainer<'a> {
    pub fn new(scope: &'a Scope, dropout: f64, as_graph: bool) -> Result<Self, Error> {
        let model = Model::new(scope, dropout)?;
        let record = || {
            let recording = scope.record();
            let input = |dtype, shape: &[usize]| recording.input(dtype, shape, Layout::RowMajor);
            let inputs = [
                input(DType::F32, &IMAGES)?,
                input(DType::I64, &[BATCH])?,
                input(DType::F32, &[1])?,
            ];
            let loss = model.step(&recording, &inputs)?;
            recording.finish([&loss]).submit()
        };
        Ok(Self { scope, graph: as_graph.then(record).transpose()?, model })
    }

    /// Submits these steps, and returns their losses. Nothing waits, so each batch is uploaded while
    /// earlier steps run.
    pub fn train(&self, batches: &[Batch], steps: Range<usize>) -> Result<Vec<Tensor>, Error> {
        let step = |step: usize| {
            let (scope, batch) = (self.scope, &batches[step % batches.len()]);
            let inputs = [
                scope.upload(batch.images.clone(), IMAGES)?,
                scope.upload(batch.labels.clone(), [BATCH])?,
                scope.upload([rate(step)], [1])?,
            ];
            match &self.graph {
                Some(graph) => Ok(scope.replay(graph, &inputs).submit()?.remove(0)),
                None => self.model.step(scope, &inputs),
            }
        };
        steps.map(step).collect()
    }

    /// The fraction of the images that the model classifies correctly.
    pub fn accuracy(&self, batches: &[Batch]) -> Result<f64, Error> {
        let mut right = 0;
        for batch in batches {
            let classes = self
                .model
                .classify(self.scope, &self.scope.upload(batch.images.clone(), IMAGES)?)?;
            right += classes
                .read::<i64>()
                .wait()?
                .iter()
                .zip(&*batch.labels)
                .filter(|(a, b)| a == b)
                .count();
        }
        Ok(right as f64 / (batches.len() * BATCH) as f64)
    }
}

/// The elements of each tensor.
pub fn values<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Vec<f32>>, Error> {
    tensors.into_iter().map(|tensor| tensor.read().wait()).collect()
}
