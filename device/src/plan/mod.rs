//! Chooses how to run a problem, and remembers the choice.
//!
//! A [`Problem`] is an op with all its shapes and settings, such as one convolution. Each
//! [`Algorithm`] for it says whether it supports the problem, estimates its time, and can build a
//! [`Plan`]. Without tuning, the algorithm with the best estimate is built. The tuner instead times the
//! candidates of the best few, and keeps the winner's name in a file.
//!
//! Making a plan takes from a millisecond to seconds. So it happens on a background thread, before the
//! task is admitted, and each plan has a thread to itself.

mod algorithm;
mod choice;
mod planner;
mod tune;

pub use algorithm::{
    Algorithm, Candidate, KernelChoice, Objective, Plan, Problem, Target, TrialOperand,
};
pub use choice::candidates;
pub(crate) use choice::{best_estimate, by_estimate};
pub(crate) use planner::Planner;
pub use planner::{PlanConfig, PlanSlot};
pub use tune::Tuning;
pub(crate) use tune::comma_separated;
#[cfg(test)]
pub(crate) use tune::describe;
