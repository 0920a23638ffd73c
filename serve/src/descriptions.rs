//! What a server says about itself and its models. Each type is both a JSON object and a gRPC message.

use gpulanes_onnx::{Dimension, Port};
use prost::Message;
use serde::{Serialize, Serializer};

use crate::datatypes;
use crate::refusal::Result;
use crate::repository::Repository;
use crate::served::Served;

const PLATFORM: &str = "onnxruntime_onnx";
const EXTENSIONS: [&str; 6] = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "statistics",
];

#[derive(Message, Serialize)]
pub(crate) struct ServerMetadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    version: String,
    #[prost(string, repeated, tag = 3)]
    extensions: Vec<String>,
}

impl ServerMetadata {
    pub(crate) fn new() -> Self {
        let extensions = EXTENSIONS.map(String::from).into();
        Self { name: "gpulanes".into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
    }
}

#[derive(Message, Serialize)]
pub(crate) struct TensorMetadata {
    #[prost(string, tag = 1)]
    pub(crate) name: String,
    #[prost(string, tag = 2)]
    pub(crate) datatype: String,
    #[prost(int64, repeated, tag = 3)]
    pub(crate) shape: Vec<i64>,
}

/// The port's extents, with -1 for each that is open. The protocol cannot say that a rank is.
fn extents(port: &Port) -> Vec<i64> {
    let extent =
        |it: &Dimension| if let Dimension::Fixed(extent) = it { *extent as i64 } else { -1 };
    port.shape().map_or(vec![-1], |shape| shape.iter().map(extent).collect())
}

#[derive(Message, Serialize)]
pub(crate) struct ModelMetadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, repeated, tag = 2)]
    versions: Vec<String>,
    #[prost(string, tag = 3)]
    platform: String,
    #[prost(message, repeated, tag = 4)]
    inputs: Vec<TensorMetadata>,
    #[prost(message, repeated, tag = 5)]
    outputs: Vec<TensorMetadata>,
}

impl ModelMetadata {
    pub(crate) fn of(served: &Served) -> Self {
        let describe = |port: &Port| TensorMetadata {
            name: port.name().into(),
            datatype: datatypes::name(port.element_type()).into(),
            shape: extents(port),
        };
        Self {
            name: served.name.clone(),
            versions: vec![served.version.clone()],
            platform: PLATFORM.into(),
            inputs: served.inputs.iter().map(describe).collect(),
            outputs: served.outputs.iter().map(describe).collect(),
        }
    }
}

fn by_name<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("TYPE_{}", datatypes::name_of_number(*number)))
}

#[derive(Message, Serialize)]
struct InputConfig {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(int32, tag = 2)]
    #[serde(serialize_with = "by_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = 4)]
    dims: Vec<i64>,
}

#[derive(Message, Serialize)]
struct OutputConfig {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(int32, tag = 2)]
    #[serde(serialize_with = "by_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = 3)]
    dims: Vec<i64>,
}

#[derive(Message, Serialize)]
struct SequenceBatching {
    #[prost(uint64, tag = 1)]
    max_sequence_idle_microseconds: u64,
}

#[derive(Message, Serialize)]
pub(crate) struct ModelConfig {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    platform: String,
    #[prost(int32, tag = 4)]
    max_batch_size: i32,
    #[prost(message, repeated, tag = 5)]
    input: Vec<InputConfig>,
    #[prost(message, repeated, tag = 6)]
    output: Vec<OutputConfig>,
    #[prost(message, optional, tag = 13)]
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence_batching: Option<SequenceBatching>,
}

impl ModelConfig {
    /// The model has a batch axis if that of every port is open. `dims` then leaves it out.
    pub(crate) fn of(served: &Served) -> Self {
        let mut ports = served.inputs.iter().chain(&served.outputs);
        let has_batch = ports.all(|port| matches!(extents(port)[..], [-1, _, ..]));
        let parts = |port: &Port| {
            (
                port.name().to_owned(),
                datatypes::number(port.element_type()),
                extents(port).split_off(has_batch.into()),
            )
        };
        let input = |(name, data_type, dims)| InputConfig { name, data_type, dims };
        let output = |(name, data_type, dims)| OutputConfig { name, data_type, dims };
        Self {
            name: served.name.clone(),
            platform: PLATFORM.into(),
            max_batch_size: if has_batch { served.settings.max_batch as i32 } else { 0 },
            input: served.inputs.iter().map(parts).map(input).collect(),
            output: served.outputs.iter().map(parts).map(output).collect(),
            sequence_batching: (served.sequences.as_ref()).map(|it| SequenceBatching {
                max_sequence_idle_microseconds: it.idle_time.as_micros() as u64,
            }),
        }
    }
}

#[derive(Message, Serialize)]
struct Total {
    #[prost(uint64, tag = 1)]
    count: u64,
    #[prost(uint64, tag = 2)]
    ns: u64,
}

#[derive(Message, Serialize)]
struct Totals {
    #[prost(message, required, tag = 1)]
    success: Total,
    #[prost(message, required, tag = 2)]
    fail: Total,
    #[prost(message, required, tag = 3)]
    queue: Total,
    #[prost(message, required, tag = 4)]
    compute_input: Total,
    #[prost(message, required, tag = 5)]
    compute_infer: Total,
    #[prost(message, required, tag = 6)]
    compute_output: Total,
    #[prost(message, required, tag = 7)]
    cache_hit: Total,
    #[prost(message, required, tag = 8)]
    cache_miss: Total,
}

#[derive(Message, Serialize)]
struct ModelStatistics {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    version: String,
    #[prost(uint64, tag = 4)]
    inference_count: u64,
    #[prost(uint64, tag = 5)]
    execution_count: u64,
    #[prost(message, required, tag = 6)]
    inference_stats: Totals,
}

#[derive(Message, Serialize)]
pub(crate) struct Statistics {
    #[prost(message, repeated, tag = 1)]
    model_stats: Vec<ModelStatistics>,
}

impl Statistics {
    /// Those of one model, or of all that are ready if `name` is empty.
    pub(crate) fn of(repository: &Repository, name: &str, version: &str) -> Result<Self> {
        let models = if name.is_empty() {
            repository.ready_models()
        } else {
            vec![repository.get(name, version)?]
        };
        let describe = |served: &std::sync::Arc<Served>| {
            let counts = served.counts();
            let total = |ns| Total { count: counts.successes, ns };
            ModelStatistics {
                name: served.name.clone(),
                version: served.version.clone(),
                inference_count: counts.successes,
                execution_count: counts.executions,
                inference_stats: Totals {
                    success: total(counts.success_ns),
                    fail: Total { count: counts.failures, ns: counts.failure_ns },
                    queue: total(counts.queue_ns),
                    // A replay includes its copies, so they have no times of their own.
                    compute_input: total(0),
                    compute_infer: total(counts.compute_ns),
                    compute_output: total(0),
                    ..Totals::default()
                },
            }
        };
        Ok(Self { model_stats: models.iter().map(describe).collect() })
    }
}

#[derive(Message, Serialize)]
pub(crate) struct IndexEntry {
    #[prost(string, tag = 1)]
    pub(crate) name: String,
    #[prost(string, tag = 2)]
    pub(crate) version: String,
    #[prost(string, tag = 3)]
    pub(crate) state: String,
    #[prost(string, tag = 4)]
    pub(crate) reason: String,
}

#[derive(Message, Serialize)]
#[serde(transparent)]
pub(crate) struct Index {
    #[prost(message, repeated, tag = 1)]
    pub(crate) models: Vec<IndexEntry>,
}
