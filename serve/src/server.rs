//! Puts a server together, and runs it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpulanes::Scope;
use gpulanes_onnx::{Model, ModelBuilder};
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::{interval, sleep};

use crate::access::Shared;
use crate::connections::{Transport, accept};
use crate::error::Error;
use crate::limits::Limits;
use crate::repository::{Repository, Sources};
use crate::served::{Link, Settings, warm_up};
use crate::{grpc, http, plain};

/// How often idle sequences are looked for.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

/// The models and the settings of a server. All models share one runtime.
#[must_use = "it does nothing until it serves"]
pub struct Server {
    settings: Settings,
    sources: Sources,
    token: Option<String>,
    plain: Option<Model>,
}

impl Server {
    /// A server without models, whose work runs in `scope`.
    pub fn new(scope: &Scope) -> Self {
        let settings = Settings {
            scope: scope.clone(),
            builder: Model::builder(),
            max_batch: 64,
            limits: Limits::default(),
        };
        Self { settings, sources: Sources::default(), token: None, plain: None }
    }

    /// Serves the model in `file` under `name`, as version 1.
    pub fn model(mut self, name: impl Into<String>, file: impl Into<PathBuf>) -> Self {
        self.sources.files.push((name.into(), file.into()));
        self
    }

    /// Serves the highest version of each model in `folder`, which has them as `NAME/VERSION/model.onnx`.
    pub fn repository(mut self, folder: impl Into<PathBuf>) -> Self {
        self.sources.folder = Some(folder.into());
        self
    }

    /// Whether clients may load and unload the models. It is off by default.
    pub fn allow_loading(mut self, is_allowed: bool) -> Self {
        self.sources.allows_control = is_allowed;
        self
    }

    /// Makes `model` serve sequences. In each, `input` starts as zeros, and then takes the last request's `output`.
    pub fn state(
        mut self,
        model: impl Into<String>,
        input: impl Into<String>,
        output: impl Into<String>,
    ) -> Self {
        self.sources
            .links
            .entry(model.into())
            .or_default()
            .push(Link { input: input.into(), output: output.into() });
        self
    }

    /// Sets how models are loaded, and how many requests may share a batch, which replaces `builder`'s own limit.
    pub fn loading(mut self, builder: ModelBuilder, max_batch: usize) -> Self {
        (self.settings.builder, self.settings.max_batch) = (builder, max_batch);
        self
    }

    /// Replaces the default limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits.clamped();
        self
    }

    /// Requires the header `Authorization: Bearer TOKEN` on all requests but those for health.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Also serves `model` in plain JSON, at `POST /run` and `GET /health`. It is warmed up before any connection is accepted.
    pub fn plain_routes(mut self, model: Model) -> Self {
        self.plain = Some(model);
        self
    }

    /// Serves on these sockets while it loads the models, and after that. It needs a runtime of Tokio with its timer.
    ///
    /// Once `stop` resolves, it accepts no more requests, and returns when those under way have ended.
    pub async fn serve(
        self,
        http: TcpListener,
        grpc: Option<TcpListener>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let Self { settings, sources, token, plain } = self;
        if token
            .as_ref()
            .is_some_and(|it| it.is_empty() || !it.bytes().all(|it| it.is_ascii_graphic()))
        {
            let problem = "the token must be one word of visible ASCII characters".into();
            return Err(Error::Setting { problem });
        }
        if let Some(model) = plain.clone() {
            let warming = spawn_blocking(move || warm_up(&model).map_err(|it| it.to_string()));
            let outcome = warming.await.unwrap_or_else(|it| Err(it.to_string()));
            outcome.map_err(|reason| Error::Model { name: "/run".into(), reason })?;
        }
        let limits = settings.limits.clone();
        let patience = 2 * limits.transfer_time + limits.run_time;
        let repository = Arc::new(Repository::new(settings, sources)?);
        let shared = Arc::new(Shared::new(limits, token, repository.clone()));
        let routes = plain
            .into_iter()
            .map(|it| plain::routes(&shared, it))
            .fold(http::routes(&shared), axum::Router::merge);
        let calls = async {
            if let Some(listener) = grpc {
                accept(listener, Transport::Grpc, grpc::routes(&shared), &shared).await;
            }
        };
        let upkeep = async {
            let (loading, mut ticks) = (repository.load_all(), interval(EXPIRY_INTERVAL));
            let expiring = async {
                loop {
                    ticks.tick().await;
                    repository
                        .ready_models()
                        .iter()
                        .flat_map(|it| &it.sequences)
                        .for_each(|it| it.expire());
                }
            };
            tokio::select! {
                Err(error) = loading => return Err(error),
                () = stop => {}
                () = expiring => {}
            }
            shared.is_stopping.send_replace(true);
            // Every request has ended by then, so this only bounds what no limit covers.
            sleep(patience).await;
            Ok(())
        };
        tokio::select! {
            outcome = upkeep => outcome,
            _ = async { tokio::join!(accept(http, Transport::Http, routes, &shared), calls) } => Ok(()),
        }
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("sources", &self.sources)
            .field("limits", &self.settings.limits)
            .finish_non_exhaustive()
    }
}
