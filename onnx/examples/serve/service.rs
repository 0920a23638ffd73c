//! One model behind two routes: `POST /run` and `GET /health`.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use gpulanes::Scope;
use gpulanes_onnx::{Array, ElementType, Error, Model};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout_at};

/// With this header, a client can shorten its deadline.
const DEADLINE_HEADER: &str = "deadline-ms";

pub struct Limits {
    /// From a request's headers to its answer.
    pub deadline: Duration,
    pub body_bytes: usize,
    /// How many requests may be under way. Others are turned away before their bodies are read.
    pub requests: usize,
}

struct Service {
    scope: Scope,
    model: Model,
    deadline: Duration,
    seats: Semaphore,
}

/// An input or an output, with its elements in row-major order.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Values {
    shape: Vec<usize>,
    data: Vec<f64>,
}

type Named = BTreeMap<String, Values>;

/// Serves until `stop` resolves, and then finishes the requests that are under way.
pub async fn serve(
    listener: TcpListener,
    (scope, model): (Scope, Model),
    limits: Limits,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let seats = Semaphore::new(limits.requests.min(Semaphore::MAX_PERMITS));
    let routes = Router::new()
        .route("/run", post(run))
        .route("/health", get(health))
        .layer(DefaultBodyLimit::max(limits.body_bytes))
        .with_state(Arc::new(Service { scope, model, deadline: limits.deadline, seats }));
    let stopping = Arc::new(Notify::new());
    let told_to_stop = stopping.clone().notified_owned();
    // A client that never finishes its headers must not keep the process alive.
    let patience = async {
        stop.await;
        stopping.notify_one();
        sleep(2 * limits.deadline).await;
    };
    tokio::select! {
        outcome = axum::serve(listener, routes).with_graceful_shutdown(told_to_stop) => outcome,
        () = patience => Ok(()),
    }
}

async fn health(State(service): State<Arc<Service>>) -> Result<Response, Refusal> {
    service.scope.device_health().map_err(Error::from)?;
    Ok(Json(json!({"device": service.scope.device_name()})).into_response())
}

async fn run(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Json<Named>, Refusal> {
    let full =
        |_| Refusal(StatusCode::SERVICE_UNAVAILABLE, "too many requests are under way".into());
    let _seat = service.seats.try_acquire().map_err(full)?;
    let deadline = Instant::now() + asked_deadline(&request)?.min(service.deadline);
    let scope = CancelOnDrop(service.scope.with_deadline(deadline));
    let answer = async {
        let body = Json::<Named>::from_request(request, &()).await;
        let Json(named) =
            body.map_err(|rejection| Refusal(rejection.status(), rejection.body_text()))?;
        let inputs = named.into_iter().map(|(name, values)| input(&service.model, name, values));
        let arrays =
            service.model.within(&scope.0).run(inputs.collect::<Result<Vec<_>, _>>()?).await?;
        let output = |(port, array): (&gpulanes_onnx::Port, Array)| {
            let (shape, data) = (array.shape().into(), array.cast(ElementType::F64).to_vec()?);
            Ok((port.name().into(), Values { shape, data }))
        };
        service.model.outputs().iter().zip(arrays).map(output).collect::<Result<_, _>>().map(Json)
    };
    timeout_at(deadline.into(), answer).await.unwrap_or_else(|_| Err(Refusal::late()))
}

fn asked_deadline(request: &Request) -> Result<Duration, Refusal> {
    let Some(value) = request.headers().get(DEADLINE_HEADER) else { return Ok(Duration::MAX) };
    let milliseconds = value.to_str().ok().and_then(|text| text.parse().ok());
    milliseconds.map(Duration::from_millis).ok_or_else(|| {
        Refusal(
            StatusCode::BAD_REQUEST,
            format!("{DEADLINE_HEADER} is {value:?}, which is no count"),
        )
    })
}

/// JSON has one kind of number, so each input takes the type that the model declares.
fn input(model: &Model, name: String, values: Values) -> Result<(String, Array), Refusal> {
    let refuse = |problem| Refusal(StatusCode::BAD_REQUEST, format!("input {name:?}: {problem}"));
    let given = Array::new(values.data, values.shape).map_err(|error| refuse(error.to_string()))?;
    let port = model.inputs().iter().find(|port| port.name() == name);
    let element = port.map_or(ElementType::F64, |port| port.element_type());
    let array = given.cast(element);
    if !element.is_float()
        && array.cast(ElementType::F64).to_vec::<f64>()? != given.to_vec::<f64>()?
    {
        return Err(refuse(format!("not all of its numbers are {element}")));
    }
    Ok((name, array))
}

/// When a request ends early or its client hangs up, its tasks that have not started never do.
struct CancelOnDrop(Scope);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

struct Refusal(StatusCode, String);

impl Refusal {
    fn late() -> Self {
        Self(StatusCode::GATEWAY_TIMEOUT, "the request missed its deadline".into())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use gpulanes::Error::{DeadlineExceeded, DeviceLost, OutOfMemory, ShutDown};
        let status = match error {
            Error::Input { .. } | Error::Node { .. } => StatusCode::BAD_REQUEST,
            Error::Runtime(DeadlineExceeded { .. }) => return Self::late(),
            Error::Runtime(OutOfMemory { .. } | DeviceLost { .. } | ShutDown) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry =
            (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, Json(json!({"error": self.1}))).into_response()
    }
}
