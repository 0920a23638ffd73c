//! The body of a request for inference and that of its answer: JSON, which binary tensors may follow.

use std::io::Write;

use axum::http::HeaderValue;
use bytes::Bytes;
use gpulanes_onnx::Array;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use super::json::{self, Short};
use crate::budget::Buffer;
use crate::datatypes;
use crate::refusal::{Refusal, Result};
use crate::sequences::{Position, SequenceId};
use crate::served::Request;

const MAX_TENSORS: usize = 4096;
const MAX_AXES: usize = 64;

#[derive(Deserialize)]
struct Header<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Short<Input<'a>, MAX_TENSORS>,
    outputs: Option<Short<Output, MAX_TENSORS>>,
}

/// Other parameters are ignored, as the protocol asks.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    binary_data_output: bool,
    priority: u64,
    timeout: u64,
    sequence_id: Option<SequenceId>,
    sequence_start: bool,
    sequence_end: bool,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    shape: Short<i64, MAX_AXES>,
    datatype: String,
    parameters: Option<InputParameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct InputParameters {
    binary_data_size: Option<usize>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<OutputParameters>,
}

#[derive(Default, Deserialize)]
struct OutputParameters {
    binary_data: Option<bool>,
    classification: Option<IgnoredAny>,
    shared_memory_region: Option<IgnoredAny>,
}

/// What a request says about its answer.
pub(super) struct Reply {
    id: Option<String>,
    /// For each output that was named, whether it is to be binary. The others follow `is_binary`.
    choices: Vec<Option<bool>>,
    is_binary: bool,
}

/// How many of a body's `len` bytes are JSON, by the header that says so.
pub(super) fn json_length(header: Option<&HeaderValue>, len: usize) -> Result<usize> {
    let Some(header) = header else { return Ok(len) };
    header.to_str().ok().and_then(|it| it.parse().ok()).filter(|&it| it <= len).ok_or_else(|| {
        Refusal::invalid(format_args!(
            "Inference-Header-Content-Length is {header:?}, but the body has {len} bytes"
        ))
    })
}

pub(super) fn decode(body: &Bytes, json_len: usize) -> Result<(Request, Reply)> {
    let text = json::quote_words(&body[..json_len]);
    let (Header { id, parameters, inputs, outputs }, mut rest) =
        (json::parse(&text)?, body.slice(json_len..));
    let parameters = parameters.unwrap_or_default();
    let position = Position {
        id: parameters.sequence_id,
        is_start: parameters.sequence_start,
        is_end: parameters.sequence_end,
    };
    let mut request = Request {
        priority: parameters.priority,
        timeout_us: parameters.timeout,
        position,
        ..Request::default()
    };
    for input in inputs.0 {
        let array = array_of(&input, &mut rest).map_err(|it| it.of_input(&input.name))?;
        request.inputs.push((input.name, array));
    }
    if !rest.is_empty() {
        return Err(Refusal::invalid(format_args!(
            "{} bytes follow the last binary input",
            rest.len()
        )));
    }
    let mut reply = Reply { id, choices: Vec::new(), is_binary: parameters.binary_data_output };
    for Output { name, parameters } in outputs.into_iter().flat_map(|it| it.0) {
        let parameters = parameters.unwrap_or_default();
        if parameters.classification.is_some() || parameters.shared_memory_region.is_some() {
            return Err(Refusal::invalid(format_args!(
                "output {name:?}: classification and shared memory are not supported"
            )));
        }
        request.outputs.push(name);
        reply.choices.push(parameters.binary_data);
    }
    Ok((request, reply))
}

/// The input's array, from its JSON or from the start of `rest`.
fn array_of(input: &Input<'_>, rest: &mut Bytes) -> Result<Array> {
    let element = datatypes::parse(&input.datatype)?;
    match (input.data, input.parameters.as_ref().and_then(|it| it.binary_data_size)) {
        (Some(data), None) => json::read_elements(data, element, &input.shape.0),
        (None, Some(size)) if size <= rest.len() => {
            datatypes::array(element, &input.shape.0, rest.split_to(size))
        }
        (None, Some(size)) => Err(Refusal::invalid(format_args!(
            "binary_data_size is {size}, but {} bytes are left",
            rest.len()
        ))),
        _ => Err(Refusal::invalid("it needs either data or binary_data_size")),
    }
}

impl Reply {
    /// Returns the answer's body, with the length of its JSON if binary tensors follow that.
    pub(super) fn encode(
        &self,
        [model, version]: [&str; 2],
        outputs: &[(String, Array)],
        mut body: Buffer,
    ) -> Result<(Vec<u8>, Option<usize>)> {
        let is_binary =
            |index: usize| self.choices.get(index).copied().flatten().unwrap_or(self.is_binary);
        body.reserve(256)?;
        body.write_with(|out| {
            write!(out, r#"{{"model_name":{},"model_version":{}"#, json!(model), json!(version))?;
            self.id.iter().try_for_each(|id| write!(out, r#","id":{}"#, json!(id)))?;
            out.write_all(br#","outputs":["#)?;
            for (index, (name, array)) in outputs.iter().enumerate() {
                let (element, shape) = (array.element_type(), array.shape());
                let (separator, datatype) =
                    (if index == 0 { "" } else { "," }, datatypes::name(element));
                write!(
                    out,
                    r#"{separator}{{"name":{},"datatype":"{datatype}","shape":{shape:?},"#,
                    json!(name)
                )?;
                if is_binary(index) {
                    write!(
                        out,
                        r#""parameters":{{"binary_data_size":{}}}"#,
                        array.as_bytes().len()
                    )?;
                } else {
                    out.write_all(br#""data":"#)?;
                    json::write_elements(out, array, element)?;
                }
                out.write_all(b"}")?;
            }
            out.write_all(b"]}")
        })?;
        let binary =
            || outputs.iter().enumerate().filter(|it| is_binary(it.0)).map(|it| it.1.1.as_bytes());
        let json_len = binary().next().map(|_| body.len());
        body.reserve(binary().map(<[u8]>::len).sum())?;
        binary().try_for_each(|bytes| body.extend(bytes))?;
        Ok((body.into_vec(), json_len))
    }
}

#[cfg(test)]
mod tests {
    use gpulanes_onnx::ElementType;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::budget::Budget;

    /// An answer has the form of a request, so it serves as one.
    fn request_with(tensors: &[(String, Array)], choices: Vec<Option<bool>>) -> (Vec<u8>, usize) {
        let reply = Reply { id: Some("\"NaN\\".into()), choices, is_binary: false };
        let (mut body, json_len) =
            reply.encode(["m", "1"], tensors, Budget::new(1 << 20).buffer(1 << 20)).unwrap();
        let (json_len, at) = (
            json_len.unwrap_or(body.len()),
            body.windows(9).position(|it| it == br#""outputs""#).unwrap(),
        );
        body[at..][..9].copy_from_slice(br#" "inputs""#);
        (body, json_len)
    }

    fn random_request(rng: &mut StdRng) -> (Vec<(String, Array)>, Vec<u8>, usize) {
        let names =
            "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 BF16 FP32 FP64".split(' ');
        let elements = Vec::from_iter(names.map(|it| datatypes::parse(it).unwrap()));
        let tensors = Vec::from_iter((0..rng.random_range(0..4)).map(|index| {
            let element = elements[rng.random_range(0..elements.len())];
            let shape =
                Vec::from_iter((0..rng.random_range(0..3)).map(|_| rng.random_range(0..4usize)));
            let most = if element == ElementType::Bool { 1 } else { 255 };
            let len = shape.iter().product::<usize>() * element.size();
            let bytes = Vec::from_iter(
                (0..len)
                    .map(|_| [most, 0, rng.random_range(0..=most)][rng.random_range(0..3usize)]),
            );
            (format!("Infinity {index}"), Array::from_bytes(element, bytes, shape).unwrap())
        }));
        let (body, json_len) =
            request_with(&tensors, tensors.iter().map(|_| Some(rng.random())).collect());
        (tensors, body, json_len)
    }

    #[test]
    fn every_tensor_survives_both_forms() {
        for seed in 0..2000 {
            let (tensors, body, json_len) = random_request(&mut StdRng::seed_from_u64(seed));
            let (request, reply) = decode(&body.into(), json_len).unwrap();
            assert_eq!(
                (reply.id.as_deref(), request.inputs.len()),
                (Some("\"NaN\\"), tensors.len())
            );
            // This tells apart all values but NaNs.
            let show = |(name, it): &(String, Array)| match it.element_type().is_float() {
                true => format!("{name} {it:?} {:?}", it.cast(ElementType::F64).to_vec::<f64>()),
                false => format!("{name} {it:?} {:?}", it.as_bytes()),
            };
            tensors
                .iter()
                .zip(&request.inputs)
                .for_each(|(a, b)| assert_eq!(show(a), show(b), "seed {seed}"));
        }
    }

    #[test]
    fn a_damaged_body_is_a_bad_request_or_takes_no_more_than_its_room() {
        let pieces = [
            "-",
            "99999999999999999999",
            "4294967296",
            "[",
            "\"",
            "\\",
            "NaN",
            "null",
            "1e999",
            "0,",
        ];
        let mut refused = 0;
        for seed in 0..30_000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (_, mut body, mut json_len) = random_request(rng);
            let at = rng.random_range(0..json_len);
            match rng.random_range(0..5) {
                0 => body[at] = rng.random(),
                1 => body.truncate(rng.random_range(0..body.len())),
                2 => json_len = rng.random_range(0..=body.len() + 1),
                _ => {
                    let piece = pieces[rng.random_range(0..pieces.len())];
                    json_len += piece.len();
                    body.splice(at..at, piece.bytes());
                }
            }
            let len = body.len();
            match json_length(Some(&json_len.into()), len).and_then(|it| decode(&body.into(), it)) {
                Ok((request, _)) => {
                    let bytes: usize = request.inputs.iter().map(|it| it.1.as_bytes().len()).sum();
                    assert!(bytes <= json::DECODING_FACTOR * len, "seed {seed}");
                }
                Err(refusal) => {
                    assert_eq!(refusal.status, 400, "seed {seed}");
                    refused += 1;
                }
            }
        }
        assert!((10_000..30_000).contains(&refused), "{refused}");
    }
}
