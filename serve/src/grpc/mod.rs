//! The protocol's calls over gRPC.
//!
//! Tonic gives the statuses, but messages are framed here. Its decoder allocates whatever a message declares, and its
//! encoder keeps a stream's largest buffer, both outside the server's budget.

mod inference;
mod messages;
mod reading;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tonic::Status;

use self::messages::{ConfigResponse, Flag, IndexRequest, LoadRequest, Named};
use self::reading::{PREFIX_BYTES, Reader};
use crate::access::Shared;
use crate::descriptions::{ModelConfig, ModelMetadata, ServerMetadata, Statistics};
use crate::refusal::{Refusal, Result};
use crate::repository::NO_PARAMETERS;

const SERVICE: &str = "/inference.GRPCInferenceService/";

pub(crate) fn routes(shared: &Arc<Shared>) -> Router {
    let call = async |State(shared): State<Arc<Shared>>, request: Request| {
        dispatch(shared, request)
            .await
            .unwrap_or_else(|refusal| Status::from(refusal).into_http::<Body>())
    };
    Router::new().fallback(post(call)).with_state(shared.clone())
}

async fn dispatch(shared: Arc<Shared>, request: Request) -> Result<Response> {
    let (uri, repository) = (request.uri().clone(), &shared.repository);
    let method = uri.path().strip_prefix(SERVICE).unwrap_or_default();
    if !matches!(method, "ServerLive" | "ServerReady") {
        shared.authenticate(request.headers())?;
    }
    let mut reader = Reader::new(shared.clone(), request);
    let flag = |outcome: Result<()>| one(Flag { is_set: outcome.is_ok() });
    Ok(match method {
        "ModelInfer" => one(inference::unary(&shared, reader).await?),
        "ModelStreamInfer" => many(inference::streaming(shared, reader)),
        "ServerLive" => reader.empty().await.map(|()| flag(repository.check_live()))?,
        "ServerReady" => reader.empty().await.map(|()| flag(repository.check_ready()))?,
        "ServerMetadata" => reader.empty().await.map(|()| one(ServerMetadata::new()))?,
        "ModelReady" | "ModelMetadata" | "ModelConfig" | "ModelStatistics" => {
            let Named { name, version } = reader.only().await?;
            let served = repository.get(&name, &version);
            match method {
                "ModelReady" => flag(served.and_then(|_| repository.check_live())),
                "ModelMetadata" => one(ModelMetadata::of(&*served?)),
                "ModelConfig" => one(ConfigResponse { config: ModelConfig::of(&*served?) }),
                _ => one(Statistics::of(repository, &name, &version)?),
            }
        }
        "RepositoryIndex" => one(repository.index(reader.only::<IndexRequest>().await?.ready)),
        "RepositoryModelLoad" => {
            let LoadRequest { model_name, parameters } = reader.only().await?;
            if !parameters.is_empty() {
                return Err(Refusal::invalid(NO_PARAMETERS));
            }
            repository.load(&model_name).await.map(one)?
        }
        "RepositoryModelUnload" => {
            repository.unload(&reader.only::<LoadRequest>().await?.model_name).await.map(one)?
        }
        _ => {
            return Err(Refusal::new(
                StatusCode::NOT_IMPLEMENTED,
                format_args!("there is no method {}", uri.path()),
            ));
        }
    })
}

fn one(message: impl Message + 'static) -> Response {
    many(stream::iter([Ok(message)]))
}

/// The messages up to the first refusal, and then the call's status.
fn many<M: Message>(messages: impl Stream<Item = Result<M>> + Send + 'static) -> Response {
    let frames = stream::unfold(Some(Box::pin(messages)), async |messages| {
        let mut messages = messages?;
        let status = match messages.next().await.map(|it| framed(&it?)) {
            Some(Ok(bytes)) => return Some((Ok(Frame::data(bytes)), Some(messages))),
            Some(Err(refusal)) => refusal.into(),
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
    });
    ([(header::CONTENT_TYPE, "application/grpc")], Body::new(StreamBody::new(frames)))
        .into_response()
}

fn framed(message: &impl Message) -> Result<Bytes> {
    let len = message.encoded_len();
    let declared = u32::try_from(len).map_err(|_| {
        Refusal::too_large(format_args!("the answer has {len} bytes, which gRPC cannot send"))
    })?;
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + len);
    bytes.push(0);
    bytes.extend(declared.to_be_bytes());
    message.encode(&mut bytes).map_err(Refusal::internal)?;
    Ok(bytes.into())
}
