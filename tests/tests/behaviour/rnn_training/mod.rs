//! Recurrent networks train: their gradients, their dropout and their tapes.

mod dropout;
mod gradients;
mod refusals;
mod step;
mod tapes;
