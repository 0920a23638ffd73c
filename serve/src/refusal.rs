//! The answer to a request that fails, on either transport.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use gpulanes_onnx::Error;
use serde_json::json;
use tonic::{Code, Status};

/// A message may quote a client's text, which can have any length.
const MAX_MESSAGE_CHARS: usize = 1000;

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{:.MAX_MESSAGE_CHARS$}", message.to_string()) }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    /// The refusal of a request that may succeed later.
    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn late() -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "the request missed its deadline")
    }

    pub(crate) fn internal(error: impl Display) -> Self {
        tracing::error!(%error, "a request failed");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }

    /// The same refusal, as one of the input with this name.
    pub(crate) fn of_input(self, name: &str) -> Self {
        Self::new(self.status, format_args!("input {name:?}: {}", self.message))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use gpulanes::Error::{DeadlineExceeded, DeviceLost, OutOfMemory, ShutDown};
        match error {
            Error::Input { .. }
            | Error::Node { .. }
            | Error::Argument { .. }
            | Error::Unsupported { .. } => Self::invalid(error),
            Error::TooManyStreams { limit, .. } => Self::new(
                StatusCode::TOO_MANY_REQUESTS,
                format_args!("{limit} sequence(s) are open, which is the limit"),
            ),
            Error::Runtime(DeadlineExceeded { .. }) => Self::late(),
            Error::Runtime(OutOfMemory { .. } | DeviceLost { .. } | ShutDown) => {
                Self::unavailable(error)
            }
            _ => Self::internal(error),
        }
    }
}

impl From<gpulanes::Error> for Refusal {
    fn from(error: gpulanes::Error) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        tracing::debug!(status = %self.status, reason = ?self.message, "a request was refused");
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                Some([(header::RETRY_AFTER, "1")])
            }
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, Json(json!({"error": self.message}))).into_response()
    }
}

impl From<Refusal> for Status {
    fn from(Refusal { status, message }: Refusal) -> Self {
        tracing::debug!(%status, reason = ?message, "a call was refused");
        let code = match status {
            StatusCode::BAD_REQUEST => Code::InvalidArgument,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => Code::DeadlineExceeded,
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS => {
                Code::ResourceExhausted
            }
            StatusCode::UNSUPPORTED_MEDIA_TYPE | StatusCode::NOT_IMPLEMENTED => Code::Unimplemented,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ => Code::Internal,
        };
        Self::new(code, message)
    }
}
