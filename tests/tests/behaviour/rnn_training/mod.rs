//! The training of recurrent networks: their gradients, their dropout and their tapes.

mod dropout;
mod gradients;
mod refusals;
mod step;
mod tapes;
