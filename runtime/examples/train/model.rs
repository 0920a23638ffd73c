//! Two convolutions with batch norm, a bidirectional LSTM of two layers, and a linear classifier.
//!
//! There is no autograd: `step` calls each backward op itself.

use gpulanes::ops::{Cell, Output, Pooling, RnnDropout, RnnSpec, RnnWeights};
use gpulanes::{DType, Error, Layout, Scope, Tensor};

use super::data::{BATCH, CLASSES, FRAMES, PITCHES};

const CHANNELS: [usize; 3] = [1, 16, 32];
const HIDDEN: usize = 64;
/// The size of a spectrogram after pooling.
const STEPS: usize = FRAMES / 2;
const BANDS: usize = PITCHES / 4;
const PADDING: [usize; 2] = [1, 1];
const EPSILON: f64 = 1e-5;

pub fn lstm() -> RnnSpec {
    RnnSpec::new(Cell::Lstm, CHANNELS[2] * BANDS, HIDDEN).layers(2).bidirectional(true)
}

/// A weight with Adam's state.
struct Parameter {
    weight: Tensor,
    moments: [Tensor; 2],
    steps: Tensor,
}

impl Parameter {
    fn new(scope: &Scope, weight: Tensor) -> Result<Self, Error> {
        let zeros = || scope.full(DType::F32, weight.shape(), 0.0).submit();
        Ok(Self {
            moments: [zeros()?, zeros()?],
            steps: scope.full(DType::I64, [], 0).submit()?,
            weight,
        })
    }

    fn update(&self, scope: &Scope, gradient: &Tensor, rate: &Tensor) -> Result<(), Error> {
        let [mean, square] = &self.moments;
        scope.adam(&self.weight, gradient, rate, mean, square, &self.steps).submit().map(drop)
    }
}

/// Convolution, batch norm, ReLU and max pooling.
struct Block {
    filter: Parameter,
    scale: Parameter,
    bias: Parameter,
    running: [Tensor; 2],
    pooling: Pooling,
}

/// What a block's backward pass needs of its forward pass.
struct Activations {
    input: Tensor,
    convolved: Tensor,
    statistics: [Tensor; 2],
    rectified: Tensor,
}

impl Block {
    fn new(
        scope: &Scope,
        index: usize,
        pooling: Pooling,
        generator: &Tensor,
    ) -> Result<Self, Error> {
        let (inputs, outputs) = (CHANNELS[index], CHANNELS[index + 1]);
        let filter = scope.normal(
            DType::F32,
            [outputs, inputs, 3, 3],
            0.0,
            (9.0 * inputs as f64).sqrt().recip(),
            generator,
        );
        let vector = |value| scope.full(DType::F32, [outputs], value).submit();
        Ok(Self {
            filter: Parameter::new(scope, filter.submit()?)?,
            scale: Parameter::new(scope, vector(1.0)?)?,
            bias: Parameter::new(scope, vector(0.0)?)?,
            running: [vector(0.0)?, vector(1.0)?],
            pooling,
        })
    }

    fn infer(&self, scope: &Scope, x: &Tensor) -> Result<Tensor, Error> {
        let ([mean, variance], y) =
            (&self.running, scope.conv(x, &self.filter.weight).padding(PADDING).submit()?);
        scope
            .batch_norm_inference(
                &y,
                &self.scale.weight,
                &self.bias.weight,
                mean,
                variance,
                EPSILON,
            )
            .overwrite(&y)
            .submit()?;
        scope.pool(&scope.relu(&y).overwrite(&y).submit()?, &self.pooling).submit()
    }

    fn forward(&self, scope: &Scope, x: &Tensor) -> Result<(Tensor, Activations), Error> {
        let ([mean, variance], convolved) =
            (&self.running, scope.conv(x, &self.filter.weight).padding(PADDING).submit()?);
        let norm = scope.batch_norm(&convolved, &self.scale.weight, &self.bias.weight);
        let normed = norm.epsilon(EPSILON).running(mean, variance, 0.1).relu().submit()?;
        let rectified = normed.output;
        let statistics = [normed.mean, normed.inverse_deviation].map(wanted);
        Ok((
            scope.pool(&rectified, &self.pooling).submit()?,
            Activations { input: x.clone(), convolved, statistics, rectified },
        ))
    }

    /// Updates the norm's parameters, and returns the gradient of the convolution's output.
    fn backward(
        &self,
        scope: &Scope,
        saved: &Activations,
        gradient: &Tensor,
        rate: &Tensor,
    ) -> Result<Tensor, Error> {
        let ([mean, inverse_deviation], dy) = (
            &saved.statistics,
            scope.pool_backward(&saved.rectified, gradient, &self.pooling).submit()?,
        );
        scope.relu_backward(&saved.rectified, &dy).overwrite(&dy).submit()?;
        let norm = scope.batch_norm_backward(
            &saved.convolved,
            &dy,
            &self.scale.weight,
            mean,
            inverse_deviation,
        );
        let gradients =
            norm.gradients(Output::Overwrite(dy.clone()), Output::New, Output::New).submit()?;
        self.scale.update(scope, &wanted(gradients.scale), rate)?;
        self.bias.update(scope, &wanted(gradients.bias), rate)?;
        Ok(dy)
    }

    fn update_filter(
        &self,
        scope: &Scope,
        saved: &Activations,
        dy: &Tensor,
        rate: &Tensor,
    ) -> Result<(), Error> {
        let gradient = scope
            .conv_backward_filter(&saved.input, dy, self.filter.weight.shape())
            .padding(PADDING);
        self.filter.update(scope, &gradient.submit()?, rate)
    }
}

fn wanted(output: Option<Tensor>) -> Tensor {
    output.expect("it was not skipped")
}

pub struct Model {
    blocks: [Block; 2],
    lstm: Parameter,
    classifier: [Parameter; 2],
    /// The weight of each step in the mean over time, of shape `[STEPS, 1, 1]`.
    shares: Tensor,
    dropout: f64,
    lstm_dropout: RnnDropout,
    generator: Tensor,
}

impl Model {
    pub fn new(scope: &Scope, dropout: f64) -> Result<Self, Error> {
        let generator = scope.upload([1i64, 0], [2])?;
        let random = |shape: &[usize], deviation| {
            Parameter::new(
                scope,
                scope.normal(DType::F32, shape, 0.0, deviation, &generator).submit()?,
            )
        };
        Ok(Self {
            blocks: [
                Block::new(scope, 0, Pooling::max([2, 2]), &generator)?,
                Block::new(scope, 1, Pooling::max([2, 1]), &generator)?,
            ],
            lstm: random(&[lstm().weight_count()?], 0.07)?,
            classifier: [random(&[CLASSES, 2 * HIDDEN], 0.1)?, random(&[CLASSES], 0.0)?],
            shares: scope.full(DType::F32, [STEPS, 1, 1], 1.0 / STEPS as f64).submit()?,
            dropout,
            lstm_dropout: scope.rnn_dropout(dropout, 2).submit()?,
            generator,
        })
    }

    /// Each block's filter, scale and bias, the LSTM's weights, and the classifier's matrix and bias.
    pub fn weights(&self) -> impl Iterator<Item = &Tensor> {
        let blocks =
            self.blocks.iter().flat_map(|block| [&block.filter, &block.scale, &block.bias]);
        blocks.chain([&self.lstm]).chain(&self.classifier).map(|parameter| &parameter.weight)
    }

    /// The likeliest class of each image.
    pub fn classify(&self, scope: &Scope, images: &Tensor) -> Result<Tensor, Error> {
        let maps =
            self.blocks.iter().try_fold(images.clone(), |x, block| block.infer(scope, &x))?;
        let states = scope
            .rnn(&sequence(scope, &maps)?, &RnnWeights::new(lstm(), &self.lstm.weight)?)
            .submit()?;
        scope.argmax(&self.logits(scope, &summary(scope, &states.output)?)?, [1]).submit()
    }

    /// Trains on one batch, and returns its loss. `rate` has one element.
    pub fn step(
        &self,
        scope: &Scope,
        [images, labels, rate]: &[Tensor; 3],
    ) -> Result<Tensor, Error> {
        let ([first, second], [matrix, bias]) = (&self.blocks, &self.classifier);
        let (maps, of_first) = first.forward(scope, images)?;
        let (maps, of_second) = second.forward(scope, &maps)?;
        let run = scope.rnn(&sequence(scope, &maps)?, &RnnWeights::new(lstm(), &self.lstm.weight)?);
        let states = run.training().dropout(&self.lstm_dropout).submit()?;
        let features = scope
            .dropout(&summary(scope, &wanted(states.output))?, self.dropout, &self.generator)
            .submit()?;
        let logits = self.logits(scope, &features.output)?;

        let d_logits = scope.cross_entropy_backward(&logits, labels, 1.0).submit()?;
        let d_features = scope.gemm(&d_logits, &matrix.weight).submit()?;
        let d_summary =
            scope.dropout_backward(&wanted(features.mask), &d_features, self.dropout).submit()?;
        let d_states = scope.mul(&self.shares, &d_summary).submit()?;
        let of_lstm = scope.rnn_backward_data(states.tape).output_gradient(&d_states).submit()?;
        let d_maps = wanted(of_lstm.input)
            .reshape([STEPS, BATCH, CHANNELS[2], BANDS])?
            .permute([1, 2, 3, 0])?;
        self.lstm.update(scope, &scope.rnn_backward_weights(of_lstm.tape).submit()?, rate)?;

        let dy = second.backward(scope, &of_second, &d_maps, rate)?;
        let d_maps = scope
            .conv_backward_data(&dy, &second.filter.weight, of_second.input.shape())
            .padding(PADDING)
            .submit()?;
        second.update_filter(scope, &of_second, &dy, rate)?;
        first.update_filter(
            scope,
            &of_first,
            &first.backward(scope, &of_first, &d_maps, rate)?,
            rate,
        )?;

        matrix.update(
            scope,
            &scope.gemm(&d_logits, &features.output).transpose_a().submit()?,
            rate,
        )?;
        bias.update(scope, &scope.conv_backward_bias(&d_logits).submit()?, rate)?;
        scope.cross_entropy(&logits, labels).submit()
    }

    fn logits(&self, scope: &Scope, features: &Tensor) -> Result<Tensor, Error> {
        scope.linear(features, &self.classifier[0].weight).bias(&self.classifier[1].weight).submit()
    }
}

/// Turns feature maps into a sequence, with one step for each of their columns.
fn sequence(scope: &Scope, maps: &Tensor) -> Result<Tensor, Error> {
    let columns = scope.copy(&maps.permute([3, 0, 1, 2])?).layout(Layout::RowMajor).submit()?;
    columns.reshape([STEPS, BATCH, CHANNELS[2] * BANDS])
}

fn summary(scope: &Scope, states: &Tensor) -> Result<Tensor, Error> {
    scope.mean(states, [0]).submit()?.reshape([BATCH, 2 * HIDDEN])
}
