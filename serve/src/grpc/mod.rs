//! The protocol's calls over gRPC.
//!
//! Tonic encodes the answers and their statuses. Requests are read here, because its decoder allocates whatever a
//! message declares, outside the server's budget and without a deadline.

mod inference;
mod messages;
mod reading;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::{Stream, StreamExt, stream};
use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, EncodeBody};
use tonic_prost::ProstEncoder;

use self::messages::{ConfigResponse, Flag, IndexRequest, LoadRequest, Named};
use self::reading::Reader;
use crate::access::Shared;
use crate::descriptions::{ModelConfig, ModelMetadata, ServerMetadata, Statistics};
use crate::refusal::{Refusal, Result};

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
        "ServerLive" => reader.only::<()>().await.map(|()| flag(repository.check_live()))?,
        "ServerReady" => reader.only::<()>().await.map(|()| flag(repository.check_ready()))?,
        "ServerMetadata" => reader.only::<()>().await.map(|()| one(ServerMetadata::new()))?,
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
                return Err(Refusal::invalid(
                    "a load takes no configuration or files from its client",
                ));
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

fn many<M: Message + 'static>(
    messages: impl Stream<Item = Result<M>> + Send + 'static,
) -> Response {
    let (encoder, messages) =
        (ProstEncoder::new(BufferSettings::default()), messages.map(|it| it.map_err(Status::from)));
    let body = EncodeBody::new_server(encoder, messages, None, Default::default(), None);
    ([(header::CONTENT_TYPE, "application/grpc")], Body::new(body)).into_response()
}
