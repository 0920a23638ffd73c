//! Dropout between the layers of a recurrent network, and its seed.

use crate::ops::Upload;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{Error, Scope, Tensor};

/// A chance of dropping values between layers, and the state from which the masks are drawn.
///
/// Each run that uses it writes the state, so such runs keep their order, and each replay of a graph
/// draws new masks. The same seed gives the same masks on every device. A clone shares the state.
#[derive(Clone, Debug)]
pub struct RnnDropout {
    pub(super) chance: f64,
    /// The seed and the runs since. `None` if nothing is ever dropped.
    pub(super) state: Option<Tensor>,
}

impl Scope {
    /// Makes the dropout for [`RnnTraining::dropout`](super::RnnTraining::dropout). It zeroes a value
    /// with this `probability`, and scales the others by `1 / (1 - probability)`. With a probability
    /// of zero it takes no memory and submits no task.
    ///
    /// Make it before a recording: seeding that is recorded is repeated by each replay.
    pub fn rnn_dropout(&self, probability: f64, seed: u64) -> SeedRnnDropout {
        let upload = self.prepare_upload([seed.cast_signed(), 0], [2]);
        SeedRnnDropout { chance: probability, upload }
    }

    /// Starts the masks of `dropout` afresh, for the runs that are submitted after this.
    pub fn reseed_rnn_dropout(&self, dropout: &RnnDropout, seed: u64) -> SeedRnnDropout {
        let SeedRnnDropout { chance, upload } = self.rnn_dropout(dropout.chance, seed);
        SeedRnnDropout { chance, upload: dropout.state.iter().fold(upload, Upload::overwrite) }
    }
}

/// The seeding of an [`RnnDropout`]. See [`Scope::rnn_dropout`] and [`Scope::reseed_rnn_dropout`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct SeedRnnDropout {
    chance: f64,
    upload: Upload,
}

impl SeedRnnDropout {
    submit_methods!(RnnDropout);
}

impl Work for SeedRnnDropout {
    type Output = RnnDropout;

    fn scope(&self) -> &Scope {
        self.upload.scope()
    }

    fn attempt(&mut self, caller: Caller) -> Result<RnnDropout, AttemptError> {
        let chance = self.chance;
        if !(0.0..=1.0).contains(&chance) {
            let problem = format_args!("the probability is {chance}, not between 0 and 1");
            return Err(Error::setting("rnn dropout", problem).into());
        }
        let state = (chance > 0.0).then(|| self.upload.attempt(caller)).transpose()?;
        Ok(RnnDropout { chance, state })
    }
}
