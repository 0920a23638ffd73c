//! The protocol's routes over HTTP.

mod framing;
pub(crate) mod json;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::access::Shared;
use crate::bodies;
use crate::descriptions::{Index, ModelConfig, ModelMetadata, ServerMetadata, Statistics};
use crate::metrics::{self, Counting};
use crate::refusal::{Refusal, Result};
use crate::repository::NO_PARAMETERS;

/// The header with the length of the JSON that binary tensors follow.
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

pub(crate) fn routes(shared: &Arc<Shared>) -> Router {
    type Open = State<Arc<Shared>>;
    let mut routes = Router::new()
        .route("/v2", get(async |_: Allowed| Json(ServerMetadata::new())))
        .route("/v2/health/live", get(async |State(it): Open| it.repository.check_live()))
        .route("/v2/health/ready", get(async |State(it): Open| it.repository.check_ready()))
        .route(
            "/v2/models/stats",
            get(async |Allowed(it)| Statistics::of(&it.repository, "", "").map(Json)),
        )
        .route("/v2/repository/index", post(index))
        .route("/v2/repository/models/{name}/load", post(load))
        .route("/v2/repository/models/{name}/unload", post(unload))
        .route("/metrics", get(scrape));
    for model in ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"] {
        routes = routes
            .route(model, get(metadata))
            .route(&format!("{model}/ready"), get(ready))
            .route(&format!("{model}/config"), get(config))
            .route(&format!("{model}/stats"), get(statistics))
            .route(&format!("{model}/infer"), post(infer));
    }
    let refuse = |status| {
        async move |method: Method, uri: Uri| {
            Refusal::new(status, format_args!("there is no route {method} {}", uri.path()))
        }
    };
    (routes.fallback(refuse(StatusCode::NOT_FOUND)))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(shared.clone())
}

/// The server, for a request that has its token.
struct Allowed(Arc<Shared>);

impl FromRequestParts<Arc<Shared>> for Allowed {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        shared.authenticate(&parts.headers).map(|()| Self(shared.clone()))
    }
}

/// The model in a request's path.
#[derive(Deserialize)]
struct Named {
    name: String,
    #[serde(default)]
    version: String,
}

impl FromRequestParts<Arc<Shared>> for Named {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        let path = Path::from_request_parts(parts, shared).await;
        path.map(|Path(it)| it).map_err(|it| Refusal::invalid(it.body_text()))
    }
}

async fn metadata(
    Allowed(shared): Allowed,
    Named { name, version }: Named,
) -> Result<Json<ModelMetadata>> {
    Ok(Json(ModelMetadata::of(&*shared.repository.get(&name, &version)?)))
}

async fn ready(Allowed(shared): Allowed, Named { name, version }: Named) -> Result<()> {
    shared.repository.get(&name, &version)?;
    shared.repository.check_live()
}

async fn config(
    Allowed(shared): Allowed,
    Named { name, version }: Named,
) -> Result<Json<ModelConfig>> {
    Ok(Json(ModelConfig::of(&*shared.repository.get(&name, &version)?)))
}

async fn statistics(
    Allowed(shared): Allowed,
    Named { name, version }: Named,
) -> Result<Json<Statistics>> {
    Statistics::of(&shared.repository, &name, &version).map(Json)
}

async fn scrape(Allowed(shared): Allowed) -> Result<Response> {
    let text = metrics::scrape(&shared).map_err(Refusal::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

/// Parses a body of settings, which may be empty.
fn options<'a, T: Deserialize<'a> + Default>(body: &'a [u8]) -> Result<T> {
    if body.is_empty() { Ok(T::default()) } else { json::parse(body) }
}

async fn index(Allowed(shared): Allowed, body: Body) -> Result<Json<Index>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Options {
        ready: bool,
    }
    let Options { ready } = options(&bodies::read(&shared, body).await?)?;
    Ok(Json(shared.repository.index(ready)))
}

async fn load(Allowed(shared): Allowed, Named { name, .. }: Named, body: Body) -> Result<()> {
    #[derive(Default, Deserialize)]
    struct Options<'a> {
        /// A client could give a model's configuration or its files here.
        #[serde(borrow)]
        parameters: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct NoParameters {}
    if let Options { parameters: Some(given) } = options(&bodies::read(&shared, body).await?)? {
        let NoParameters {} =
            json::parse(given.get().as_bytes()).map_err(|_| Refusal::invalid(NO_PARAMETERS))?;
    }
    shared.repository.load(&name).await
}

async fn unload(Allowed(shared): Allowed, Named { name, .. }: Named, body: Body) -> Result<()> {
    options::<IgnoredAny>(&bodies::read(&shared, body).await?)?;
    shared.repository.unload(&name).await
}

async fn infer(
    State(shared): State<Arc<Shared>>,
    Named { name, version }: Named,
    request: Request,
) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let find = |()| Ok((shared.repository.get(&name, &version)?, shared.admit()?));
    let (served, _permit) = match shared.authenticate(&parts.headers).and_then(find) {
        Ok(admitted) => admitted,
        Err(refusal) => return Err(bodies::discard(body, refusal).await),
    };
    let body = bodies::read(&shared, body).await?;
    let counting = Counting::new(served);
    let body = bodies::inflate(
        &shared,
        body,
        parts.headers.get(header::CONTENT_ENCODING),
        shared.limits.body_bytes,
    )
    .await?;
    let json_len = framing::json_length(parts.headers.get(JSON_LENGTH), body.len())?;
    // Binary tensors stay in the body, and this room is for those that are decoded.
    let room = shared.budget.take(json::DECODING_FACTOR * json_len)?;
    let (request, reply, _room) = bodies::offload(json_len, move || {
        framing::decode(&body, json_len).map(|it| (it.0, it.1, room))
    })
    .await?;

    let outputs = counting.served.start(request)?.await?;
    let bytes = outputs.iter().map(|it| it.1.as_bytes().len()).sum();
    let (share, buffer, served) =
        (shared.budget.take(bytes)?, shared.budget.buffer(usize::MAX), counting.served.clone());
    let encode = move || {
        reply.encode([&served.name, &served.version], &outputs, buffer).inspect(|_| drop(share))
    };
    let (body, json_len) = bodies::offload(bytes, encode).await?;
    counting.succeed();
    let kind = if json_len.is_some() { "application/octet-stream" } else { "application/json" };
    Ok(([(header::CONTENT_TYPE, kind)], json_len.map(|it| [(JSON_LENGTH, it)]), body)
        .into_response())
}
