//! Serves ONNX models by the Open Inference Protocol of KServe and Triton, over HTTP and gRPC.
//!
//! ```no_run
//! use gpulanes::Runtime;
//! use gpulanes_serve::Server;
//! use tokio::net::TcpListener;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let rt = Runtime::builder().build()?;
//! let http = TcpListener::bind("127.0.0.1:8000").await?;
//! let stop = std::future::pending();
//! Server::new(&rt).model("resnet", "resnet18.onnx").serve(http, None, stop).await?;
//! # Ok(()) }
//! ```
//!
//! Whatever a client can make the server hold is counted against its [`Limits`], and has a deadline.

// A request passes through these modules:
//
//   connections  accepts sockets, and closes those that are idle or do not take their answers
//   access       checks the token, and counts requests
//   bodies       reads and inflates a body within the budget of bytes
//   http, grpc   decode the request and encode its answer; `plain` does so for the example's routes
//   repository   finds the model, and loads and unloads models
//   served       runs the request, in one of its `sequences` if it has state, and counts it for `metrics`

mod access;
mod bodies;
mod budget;
mod connections;
mod datatypes;
mod descriptions;
mod error;
mod grpc;
mod http;
mod limits;
mod metrics;
mod plain;
mod refusal;
mod repository;
mod sequences;
mod served;
mod server;

pub use error::Error;
pub use limits::Limits;
pub use server::Server;
