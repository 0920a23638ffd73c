//! What all connections of a server share, and the checks that let a request in.

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::budget::Budget;
use crate::limits::Limits;
use crate::refusal::{Refusal, Result};
use crate::repository::Repository;

pub(crate) struct Shared {
    pub(crate) limits: Limits,
    pub(crate) budget: Budget,
    pub(crate) repository: Arc<Repository>,
    /// This becomes true when the server is to stop.
    pub(crate) is_stopping: watch::Sender<bool>,
    token: Option<String>,
    requests: Arc<Semaphore>,
}

impl Shared {
    pub(crate) fn new(limits: Limits, token: Option<String>, repository: Arc<Repository>) -> Self {
        Self {
            budget: Budget::new(limits.held_bytes),
            requests: Arc::new(Semaphore::new(limits.requests)),
            is_stopping: watch::Sender::new(false),
            limits,
            token,
            repository,
        }
    }

    /// Refuses a request without the server's token, if that has one.
    pub(crate) fn authenticate(&self, headers: &HeaderMap) -> Result<()> {
        let Some(token) = &self.token else { return Ok(()) };
        let given =
            headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
        let problem = match given.filter(|it| it.0.eq_ignore_ascii_case("bearer")) {
            Some((_, given)) if given.trim().as_bytes().ct_eq(token.as_bytes()).into() => {
                return Ok(());
            }
            Some(_) => "the bearer token is wrong",
            None => "the header `Authorization: Bearer TOKEN` is needed",
        };
        Err(Refusal::new(StatusCode::UNAUTHORIZED, problem))
    }

    /// Counts a request for inference until the permit is dropped, or refuses it at once.
    pub(crate) fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.requests.clone().try_acquire_owned().map_err(|_| {
            let limit = self.limits.requests;
            Refusal::unavailable(format_args!(
                "too many requests are under way; the limit is {limit}"
            ))
        })
    }

    /// How many requests are being read or run.
    pub(crate) fn requests(&self) -> usize {
        self.limits.requests - self.requests.available_permits()
    }

    /// Resolves once the server is to stop.
    pub(crate) async fn stopping(&self) {
        // This fails only without a sender, and `self` has that.
        _ = self.is_stopping.subscribe().wait_for(|&it| it).await;
    }
}
