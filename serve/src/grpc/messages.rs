//! The gRPC messages that have no form in JSON, with the fields that the server uses. They are declared here, so that
//! building needs no `protoc`.

use std::collections::HashMap;

use bytes::Bytes;
use prost::{Message, Oneof};

use crate::descriptions::{ModelConfig, TensorMetadata};

/// The field of [`InferRequest::raw_input_contents`].
pub(super) const RAW_INPUTS_TAG: u32 = 7;

/// The answer to a call that asks whether something is live or ready.
#[derive(Message)]
pub(super) struct Flag {
    #[prost(bool, tag = 1)]
    pub(super) is_set: bool,
}

/// A request about one model.
#[derive(Message)]
pub(super) struct Named {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(string, tag = 2)]
    pub(super) version: String,
}

#[derive(Message)]
pub(super) struct ConfigResponse {
    #[prost(message, required, tag = 1)]
    pub(super) config: ModelConfig,
}

#[derive(Message)]
pub(super) struct IndexRequest {
    #[prost(bool, tag = 2)]
    pub(super) ready: bool,
}

/// A request to load or to unload a model.
#[derive(Message)]
pub(super) struct LoadRequest {
    #[prost(string, tag = 2)]
    pub(super) model_name: String,
    /// These are only counted.
    #[prost(message, repeated, tag = 3)]
    pub(super) parameters: Vec<()>,
}

#[derive(Oneof, PartialEq)]
pub(super) enum Choice {
    #[prost(bool, tag = 1)]
    Bool(bool),
    #[prost(int64, tag = 2)]
    Signed(i64),
    #[prost(string, tag = 3)]
    Text(String),
    #[prost(uint64, tag = 5)]
    Unsigned(u64),
}

#[derive(Message, PartialEq)]
pub(super) struct Parameter {
    #[prost(oneof = "Choice", tags = "1, 2, 3, 5")]
    pub(super) choice: Option<Choice>,
}

/// A tensor's elements, in the list that serves its type.
#[derive(Message)]
pub(super) struct Contents {
    #[prost(bool, repeated, tag = 1)]
    pub(super) bools: Vec<bool>,
    #[prost(int32, repeated, tag = 2)]
    pub(super) ints: Vec<i32>,
    #[prost(int64, repeated, tag = 3)]
    pub(super) long_ints: Vec<i64>,
    #[prost(uint32, repeated, tag = 4)]
    pub(super) uints: Vec<u32>,
    #[prost(uint64, repeated, tag = 5)]
    pub(super) long_uints: Vec<u64>,
    #[prost(float, repeated, tag = 6)]
    pub(super) floats: Vec<f32>,
    #[prost(double, repeated, tag = 7)]
    pub(super) doubles: Vec<f64>,
}

#[derive(Message)]
pub(super) struct Input {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(string, tag = 2)]
    pub(super) datatype: String,
    #[prost(int64, repeated, tag = 3)]
    pub(super) shape: Vec<i64>,
    #[prost(message, optional, tag = 5)]
    pub(super) contents: Option<Contents>,
}

#[derive(Message)]
pub(super) struct RequestedOutput {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    /// These are only counted.
    #[prost(message, repeated, tag = 2)]
    pub(super) parameters: Vec<()>,
}

#[derive(Message)]
pub(super) struct InferRequest {
    #[prost(string, tag = 1)]
    pub(super) model_name: String,
    #[prost(string, tag = 2)]
    pub(super) model_version: String,
    #[prost(string, tag = 3)]
    pub(super) id: String,
    #[prost(map = "string, message", tag = 4)]
    pub(super) parameters: HashMap<String, Parameter>,
    #[prost(message, repeated, tag = 5)]
    pub(super) inputs: Vec<Input>,
    #[prost(message, repeated, tag = 6)]
    pub(super) outputs: Vec<RequestedOutput>,
    #[prost(bytes = "bytes", repeated, tag = 7)]
    pub(super) raw_input_contents: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct InferResponse {
    #[prost(string, tag = 1)]
    pub(super) model_name: String,
    #[prost(string, tag = 2)]
    pub(super) model_version: String,
    #[prost(string, tag = 3)]
    pub(super) id: String,
    #[prost(message, repeated, tag = 5)]
    pub(super) outputs: Vec<TensorMetadata>,
    #[prost(bytes = "bytes", repeated, tag = 6)]
    pub(super) raw_output_contents: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct StreamResponse {
    #[prost(string, tag = 1)]
    pub(super) error_message: String,
    #[prost(message, required, tag = 2)]
    pub(super) infer_response: InferResponse,
}
