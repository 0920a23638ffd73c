//! One model in plain JSON: `POST /run` and `GET /health`.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use gpulanes_onnx::{Array, ElementType, Model};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout_at;

use crate::access::Shared;
use crate::http::json;
use crate::refusal::{Refusal, Result};
use crate::served::CancelOnDrop;
use crate::{bodies, datatypes};

/// With this header, a client can shorten its deadline.
const DEADLINE_HEADER: &str = "deadline-ms";

/// An input, with its elements in row-major order.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Values {
    shape: Vec<usize>,
    data: Vec<f64>,
}

type Service = State<(Arc<Shared>, Model)>;

pub(crate) fn routes(shared: &Arc<Shared>, model: Model) -> Router {
    // The body has been read within the server's own limit before it is parsed.
    let run = post(run).layer(DefaultBodyLimit::disable());
    Router::new()
        .route("/run", run)
        .route("/health", get(health))
        .with_state((shared.clone(), model))
}

async fn health(State((shared, _)): Service) -> Result<Response> {
    shared.repository.check_live()?;
    Ok(Json(json!({"device": shared.repository.scope().device_name()})).into_response())
}

async fn run(State((shared, model)): Service, request: Request) -> Result<Response> {
    let _permit = match shared.authenticate(request.headers()).and_then(|()| shared.admit()) {
        Ok(permit) => permit,
        Err(refusal) => return Err(bodies::discard(request.into_body(), refusal).await),
    };
    let deadline = Instant::now() + asked_deadline(request.headers())?.min(shared.limits.run_time);
    let scope = shared.repository.scope().with_deadline(deadline);
    let _work = CancelOnDrop(Some(scope.clone()));
    let answer = async {
        let (parts, body) = request.into_parts();
        let body = bodies::read(&shared, body).await?;
        let _room = shared.budget.take(json::DECODING_FACTOR * body.len())?;
        let named = Json::<BTreeMap<String, Values>>::from_request(
            Request::from_parts(parts, body.into()),
            &(),
        )
        .await;
        let Json(named) = named.map_err(|it| Refusal::new(it.status(), it.body_text()))?;
        let input = |(name, values): (String, _)| match array_of(&model, &name, values) {
            Ok(array) => Ok((name, array)),
            Err(refusal) => Err(refusal.of_input(&name)),
        };
        let arrays = model
            .within(&scope)
            .run(named.into_iter().map(input).collect::<Result<Vec<_>>>()?)
            .await?;
        let bytes = arrays.iter().map(|it| it.as_bytes().len()).sum();
        let (_outputs, mut text, model) =
            (shared.budget.take(bytes)?, shared.budget.buffer(usize::MAX), model.clone());
        let encode = move || {
            text.write_with(|out| {
                for (index, (port, array)) in model.outputs().iter().zip(&arrays).enumerate() {
                    let (start, name, shape) =
                        (if index == 0 { '{' } else { ',' }, json!(port.name()), array.shape());
                    write!(out, r#"{start}{name}:{{"shape":{shape:?},"data":"#)?;
                    json::write_elements(out, array, ElementType::F64)?;
                    out.write_all(b"}")?;
                }
                out.write_all(b"}")
            })?;
            Ok(([(header::CONTENT_TYPE, "application/json")], text.into_vec()).into_response())
        };
        bodies::offload(bytes, encode).await
    };
    timeout_at(deadline.into(), answer).await.unwrap_or_else(|_| Err(Refusal::late()))
}

fn asked_deadline(headers: &HeaderMap) -> Result<Duration> {
    let Some(value) = headers.get(DEADLINE_HEADER) else { return Ok(Duration::MAX) };
    let milliseconds = value.to_str().ok().and_then(|text| text.parse().ok());
    milliseconds.map(Duration::from_millis).ok_or_else(|| {
        Refusal::invalid(format_args!("{DEADLINE_HEADER} is {value:?}, which is no count"))
    })
}

/// JSON has one kind of number, so each input takes the type that the model declares.
fn array_of(model: &Model, name: &str, Values { shape, mut data }: Values) -> Result<Array> {
    let port = model.inputs().iter().find(|port| port.name() == name);
    let element = port.map_or(ElementType::F64, |port| port.element_type());
    if !element.is_float() {
        // This turns -0 into 0, which is an integer.
        data.iter_mut().for_each(|it| *it += 0.0);
    }
    datatypes::narrowed(&Array::new(data, shape)?, element)
}
