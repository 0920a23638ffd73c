//! Behaviour that the simulated, CPU and CUDA devices share.

mod asynchrony;
mod conv;
mod custom;
mod dispatch;
mod ends;
mod failures;
mod faulty_device;
mod graph_memory;
mod graphs;
mod kernels;
mod layer_edges;
mod layers;
mod memory;
mod numerics;
mod op_edges;
mod placements;
mod processes;
mod programs;
mod pytorch;
mod refusals;
mod rnn_graphs;
mod rnn_training;
mod traces;
mod training;
mod tuning;
