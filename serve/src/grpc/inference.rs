//! The calls for inference, alone and in a stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use gpulanes_onnx::{Array, ElementType, Scalar};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use super::messages::{
    Choice, Contents, InferRequest, InferResponse, Input, Parameter, RAW_INPUTS_TAG, StreamResponse,
};
use super::reading::{Reader, decode};
use crate::access::Shared;
use crate::budget::Share;
use crate::descriptions::TensorMetadata;
use crate::metrics::Counting;
use crate::refusal::{Refusal, Result};
use crate::sequences::{Position, SequenceId};
use crate::served::Request;
use crate::{bodies, datatypes};

/// The inputs, outputs and parameters of a request together.
const MAX_FIELDS: usize = 4096;
/// The answer to a request that fails keeps its id outside the budget.
const MAX_ID_BYTES: usize = 1024;
/// One byte of a typed list may stand for an element of eight.
const DECODING_FACTOR: usize = 8;
/// A stream reads no further while this many of its requests are unanswered.
const MAX_PIPELINED: usize = 128;
/// A stream without a request for this long is ended, so that it does not keep its connection for ever.
const STREAM_IDLE_TIME: Duration = Duration::from_secs(600);

/// A request, with the room that it was decoded in.
type Decoded = (InferRequest, Share);

/// Decodes a request once there is room for all that it could become. Raw contents stay in the message.
async fn decode_in_budget(shared: &Shared, message: Bytes) -> Result<Decoded> {
    let (mut rest, mut fields, mut typed_bytes) = (&message[..], 0, 0);
    while !rest.is_empty() {
        let before = rest.len();
        let (tag, wire_type) = decode_key(&mut rest).map_err(Refusal::invalid)?;
        skip_field(wire_type, tag, &mut rest, DecodeContext::default())
            .map_err(Refusal::invalid)?;
        typed_bytes += if tag == RAW_INPUTS_TAG { 0 } else { before - rest.len() };
        fields += 1;
        if fields > MAX_FIELDS {
            return Err(Refusal::too_large(format_args!(
                "the request has over {MAX_FIELDS} tensors and parameters"
            )));
        }
    }
    let room = shared.budget.take(DECODING_FACTOR * typed_bytes + fields * size_of::<Input>())?;
    let decoded: Decoded =
        bodies::offload(typed_bytes, move || Ok((decode(message)?, room))).await?;
    match decoded.0.id.len() {
        ..=MAX_ID_BYTES => Ok(decoded),
        len => Err(Refusal::too_large(format_args!(
            "the id has {len} bytes, and the limit is {MAX_ID_BYTES}"
        ))),
    }
}

pub(super) async fn unary(shared: &Arc<Shared>, mut reader: Reader) -> Result<InferResponse> {
    let permit = shared.admit()?;
    start(
        shared,
        decode_in_budget(shared, reader.next(shared.limits.body_bytes).await?).await?,
        permit,
    )?
    .await
}

/// Answers in the order of the requests. One that fails gets a message of its own, but one that cannot be read ends the stream.
pub(super) fn streaming(
    shared: Arc<Shared>,
    reader: Reader,
) -> impl Stream<Item = Result<StreamResponse>> {
    let next = move |reader: Option<Reader>| {
        let shared = shared.clone();
        async move {
            let mut reader = reader?;
            let has_more = tokio::select! {
                biased;
                () = shared.stopping() => Err(Refusal::unavailable("the server is stopping")),
                has_more = reader.has_more() => has_more,
                () = sleep(STREAM_IDLE_TIME) => Err(Refusal::unavailable(format_args!("the stream was idle for {STREAM_IDLE_TIME:?}"))),
            };
            let decoded = match has_more {
                Ok(false) => return None,
                Ok(true) => {
                    async {
                        decode_in_budget(&shared, reader.next(shared.limits.body_bytes).await?)
                            .await
                    }
                    .await
                }
                Err(refusal) => Err(refusal),
            };
            let started = decoded.map(|it| {
                (it.0.id.clone(), shared.admit().and_then(|permit| start(&shared, it, permit)))
            });
            let reader = started.is_ok().then_some(reader);
            Some((started, reader))
        }
    };
    let answer = async |started: Result<_>| {
        let (id, started): (String, Result<_>) = started?;
        let outcome: Result<InferResponse> = async { started?.await }.await;
        Ok(match outcome {
            Ok(infer_response) => StreamResponse { error_message: String::new(), infer_response },
            Err(refusal) => StreamResponse {
                error_message: refusal.message,
                infer_response: InferResponse { id, ..InferResponse::default() },
            },
        })
    };
    stream::unfold(Some(reader), next).map(answer).buffered(MAX_PIPELINED)
}

/// Starts a request, which gives it its place in its sequence.
fn start(
    shared: &Arc<Shared>,
    (mut message, room): Decoded,
    permit: OwnedSemaphorePermit,
) -> Result<impl Future<Output = Result<InferResponse>> + Send + use<>> {
    let counting =
        Counting::new(shared.repository.get(&message.model_name, &message.model_version)?);
    let (id, budget) = (std::mem::take(&mut message.id), shared.budget.clone());
    let run = counting.served.start(request_of(message)?)?;
    Ok(async move {
        let outputs = run.await?;
        let (model_name, model_version) =
            (counting.served.name.clone(), counting.served.version.clone());
        let mut response =
            InferResponse { model_name, model_version, id, ..InferResponse::default() };
        for (name, array) in outputs {
            let (datatype, shape) =
                (datatypes::name(array.element_type()).into(), datatypes::shape_of(&array));
            response.outputs.push(TensorMetadata { name, datatype, shape });
            let _share = budget.take(array.as_bytes().len())?;
            response.raw_output_contents.push(Bytes::from_owner(RawOutput { array, _share }));
        }
        counting.succeed();
        drop((room, permit));
        Ok(response)
    })
}

struct RawOutput {
    array: Array,
    _share: Share,
}

impl AsRef<[u8]> for RawOutput {
    fn as_ref(&self) -> &[u8] {
        self.array.as_bytes()
    }
}

fn request_of(message: InferRequest) -> Result<Request> {
    let InferRequest { parameters, inputs, outputs, raw_input_contents: raw, .. } = message;
    if !raw.is_empty() && raw.len() != inputs.len() {
        let problem =
            format_args!("there are {} inputs, but {} raw contents", inputs.len(), raw.len());
        return Err(Refusal::invalid(problem));
    }
    let (parameters, mut raw) = (Parameters(parameters), raw.into_iter());
    let id = match parameters.get("sequence_id") {
        Some(Choice::Text(text)) => SequenceId::Text(text.clone()),
        _ => SequenceId::Number(parameters.count("sequence_id")?),
    };
    let position = Position {
        id: Some(id),
        is_start: parameters.flag("sequence_start")?,
        is_end: parameters.flag("sequence_end")?,
    };
    let (priority, timeout_us) = (parameters.count("priority")?, parameters.count("timeout")?);
    let mut request = Request { priority, timeout_us, position, ..Request::default() };
    for Input { name, datatype, shape, contents } in inputs {
        let array = datatypes::parse(&datatype).and_then(|element| match (raw.next(), contents) {
            (Some(_), Some(contents)) if prost::Message::encoded_len(&contents) > 0 => {
                Err(Refusal::invalid("it has both raw and typed contents"))
            }
            (Some(bytes), _) => datatypes::array(element, &shape, bytes),
            (None, contents) => typed(contents.unwrap_or_default(), element, &shape),
        });
        let array = array.map_err(|it| it.of_input(&name))?;
        request.inputs.push((name, array));
    }
    for output in outputs {
        if !output.parameters.is_empty() {
            let problem = format_args!(
                "output {:?}: classification and shared memory are not supported",
                output.name
            );
            return Err(Refusal::invalid(problem));
        }
        request.outputs.push(output.name);
    }
    Ok(request)
}

/// The array of an input whose elements are in one of the typed lists.
fn typed(contents: Contents, element: ElementType, shape: &[i64]) -> Result<Array> {
    fn of<T: Scalar + bytemuck::NoUninit>(list: &[T], shape: &[i64]) -> Result<Array> {
        datatypes::array(T::ELEMENT, shape, Bytes::copy_from_slice(bytemuck::cast_slice(list)))
    }
    let wide = match element {
        ElementType::Bool => of(&contents.bools, shape),
        ElementType::I8 | ElementType::I16 | ElementType::I32 => of(&contents.ints, shape),
        ElementType::I64 => of(&contents.long_ints, shape),
        ElementType::U8 | ElementType::U16 | ElementType::U32 => of(&contents.uints, shape),
        ElementType::U64 => of(&contents.long_uints, shape),
        ElementType::F32 => of(&contents.floats, shape),
        ElementType::F64 => of(&contents.doubles, shape),
        _ => Err(Refusal::invalid(format_args!("{element} can only be sent as raw contents"))),
    };
    datatypes::narrowed(&wide?, element)
}

struct Parameters(HashMap<String, Parameter>);

impl Parameters {
    fn get(&self, name: &str) -> Option<&Choice> {
        self.0.get(name)?.choice.as_ref()
    }

    /// Clients send a count as either kind of integer.
    fn count(&self, name: &str) -> Result<u64> {
        match self.get(name) {
            None => Ok(0),
            Some(&Choice::Unsigned(count)) => Ok(count),
            Some(&Choice::Signed(count @ 0..)) => Ok(count as u64),
            Some(other) => Err(Refusal::invalid(format_args!(
                "{name} is {other:?}, but must be an integer from zero"
            ))),
        }
    }

    fn flag(&self, name: &str) -> Result<bool> {
        match self.get(name) {
            None => Ok(false),
            Some(&Choice::Bool(flag)) => Ok(flag),
            Some(other) => {
                Err(Refusal::invalid(format_args!("{name} is {other:?}, but must be a boolean")))
            }
        }
    }
}
