//! The models by their names, and their loading and unloading.
//!
//! A request has a handle on its model, so one that is under way outlives an unload. A new copy of a model takes the place of
//! the old one only when it is warm.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use axum::http::StatusCode;
use gpulanes::Scope;
use parking_lot::RwLock;

use crate::descriptions::{Index, IndexEntry};
use crate::error::Error;
use crate::refusal::{Refusal, Result};
use crate::served::{Link, Served, Settings};

/// The version of a model that was given by its file.
const ONLY_VERSION: &str = "1";
const LAYOUT: &str = "a repository holds NAME/VERSION/model.onnx, as in resnet/1/model.onnx";
pub(crate) const NO_PARAMETERS: &str = "a load takes no configuration or files from its client";

/// Where a server's models come from.
#[derive(Debug, Default)]
pub(crate) struct Sources {
    pub(crate) files: Vec<(String, PathBuf)>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) links: BTreeMap<String, Vec<Link>>,
    /// Whether clients may load and unload models.
    pub(crate) allows_control: bool,
}

#[derive(Clone)]
enum State {
    Loading,
    Ready(Arc<Served>),
    Unloaded,
    Failed(String),
}

pub(crate) struct Repository {
    settings: Arc<Settings>,
    sources: Sources,
    models: RwLock<BTreeMap<String, State>>,
    /// One change is made at a time, so the last one that was asked for stands, and loads cannot pile up in memory.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// The names of the folders in `folder`, but for hidden ones.
fn subfolders(folder: &Path) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    let names = entries
        .iter()
        .filter(|it| it.path().is_dir())
        .filter_map(|it| it.file_name().into_string().ok());
    Ok(names.filter(|it| !it.starts_with('.')).collect())
}

impl Repository {
    /// Lists the models, but loads none.
    pub(crate) fn new(settings: Settings, mut sources: Sources) -> Result<Self, Error> {
        let mut names = Vec::from_iter(sources.files.iter().map(|it| it.0.clone()));
        if let Some(folder) = &mut sources.folder {
            let unreadable = |cause| Error::Repository { path: folder.clone(), cause };
            names.extend(subfolders(folder).map_err(unreadable)?);
            *folder = folder.canonicalize().map_err(unreadable)?;
        }
        let (mut models, refuse) = (BTreeMap::new(), |problem| Err(Error::Setting { problem }));
        for name in names {
            if name.is_empty() {
                return refuse("a model's name is empty".into());
            }
            if models.insert(name.clone(), State::Loading).is_some() {
                return refuse(format!("two models are named {name:?}"));
            }
        }
        if let Some(name) = sources.links.keys().find(|it| !models.contains_key(*it)) {
            return refuse(format!(
                "a state is given for {name:?}, but the models are {:?}",
                models.keys()
            ));
        }
        Ok(Self {
            settings: Arc::new(settings),
            sources,
            models: models.into(),
            turn: Arc::default(),
        })
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.settings.scope
    }

    /// Loads all models. One of the folder's that fails is only marked so, unless nothing can ever be served then.
    pub(crate) async fn load_all(self: &Arc<Self>) -> Result<(), Error> {
        let names = Vec::from_iter(self.models.read().keys().cloned());
        for name in names {
            if let Err(Refusal { message: reason, .. }) = self.load_in_turn(name.clone()).await {
                match self.given_file(&name) {
                    Some(_) => return Err(Error::Model { name, reason }),
                    None => {
                        tracing::warn!(model = ?name, ?reason, "a model of the repository cannot be served")
                    }
                }
            }
        }
        match &self.sources.folder {
            Some(folder) if !self.sources.allows_control && self.ready_models().is_empty() => {
                let problem =
                    format!("{} has no model that can be served; {LAYOUT}", folder.display());
                Err(Error::Setting { problem })
            }
            _ => Ok(()),
        }
    }

    /// Loads a model, or loads it again, for a client.
    pub(crate) async fn load(self: &Arc<Self>, name: &str) -> Result<()> {
        self.check_control()?;
        self.load_in_turn(name.into()).await
    }

    pub(crate) async fn unload(&self, name: &str) -> Result<()> {
        self.check_control()?;
        let _turn = self.turn.lock().await;
        let old =
            self.models.write().get_mut(name).map(|it| std::mem::replace(it, State::Unloaded));
        tracing::info!(model = ?name, "a model is unloaded");
        old.map(drop).ok_or_else(|| unknown(name))
    }

    fn check_control(&self) -> Result<()> {
        let off = || {
            Refusal::new(
                StatusCode::FORBIDDEN,
                "this server was not started to load or unload models, which --allow-loading permits",
            )
        };
        self.sources.allows_control.then_some(()).ok_or_else(off)
    }

    /// A load that has started goes on if its client leaves.
    async fn load_in_turn(self: &Arc<Self>, name: String) -> Result<()> {
        let (turn, this) = (self.turn.clone().lock_owned().await, self.clone());
        let load = move || {
            let (_turn, links) = (turn, this.sources.links.get(&name).map_or(&[][..], |it| it));
            let loaded = this.locate(&name)?.and_then(|(version, file)| {
                Served::load(this.settings.clone(), &name, &version, &file, links).map(Arc::new)
            });
            let state = loaded.clone().map_or_else(State::Failed, State::Ready);
            let mut models = this.models.write();
            // A copy that works is kept if the new one does not.
            let old = (loaded.is_ok() || !matches!(models.get(&name), Some(State::Ready(_))))
                .then(|| models.insert(name.clone(), state));
            drop((models, old));
            loaded
                .map(|it| tracing::info!(model = ?name, version = it.version, "a model is ready"))
                .map_err(Refusal::invalid)
        };
        tokio::task::spawn_blocking(load).await.map_err(Refusal::internal)?
    }

    fn given_file(&self, name: &str) -> Option<&PathBuf> {
        self.sources.files.iter().find(|it| it.0 == name).map(|it| &it.1)
    }

    /// The version and the file of a known model, or why it has none.
    fn locate(&self, name: &str) -> Result<Result<(String, PathBuf), String>> {
        if let Some(file) = self.given_file(name) {
            return Ok(Ok((ONLY_VERSION.into(), file.clone())));
        }
        // A client's text becomes part of a path only if the folder has an entry of exactly that name.
        let has_it =
            |folder: &&PathBuf| subfolders(folder).is_ok_and(|all| all.iter().any(|it| it == name));
        let folder = self.sources.folder.as_ref().filter(has_it).ok_or_else(|| unknown(name))?;
        let newest = || {
            let versions = subfolders(&folder.join(name))
                .map_err(|it| format!("its folder cannot be read: {it}"))?;
            let numbered =
                versions.into_iter().filter_map(|it| Some((it.parse::<u64>().ok()?, it)));
            let (_, version) = numbered
                .max()
                .ok_or_else(|| format!("it has no folder for a version; {LAYOUT}"))?;
            if folder.join(name).join("config.pbtxt").exists() {
                tracing::warn!(model = ?name, "config.pbtxt is not read: the highest version's model.onnx is served, with the server's own settings");
            }
            match folder.join(name).join(&version).join("model.onnx").canonicalize() {
                Ok(file) if file.starts_with(folder) => Ok((version, file)),
                Ok(_) => Err(format!("{version}/model.onnx is a link that leaves the repository")),
                Err(error) => Err(format!("{version}/model.onnx cannot be read: {error}")),
            }
        };
        Ok(newest())
    }

    /// The model that is ready under this name. An empty `version` means any.
    pub(crate) fn get(&self, name: &str, version: &str) -> Result<Arc<Served>> {
        let missing = |problem| {
            Refusal::new(StatusCode::NOT_FOUND, format_args!("the model {name:?} {problem}"))
        };
        match self.models.read().get(name).ok_or_else(|| unknown(name))? {
            State::Ready(served) if version.is_empty() || version == served.version => {
                Ok(served.clone())
            }
            State::Ready(served) => {
                Err(missing(format!("is served in version {}, not {version:?}", served.version)))
            }
            State::Loading => {
                Err(Refusal::unavailable(format_args!("the model {name:?} is still loading")))
            }
            State::Unloaded => Err(missing("is unloaded".into())),
            State::Failed(reason) => Err(missing(format!("cannot be served: {reason}"))),
        }
    }

    pub(crate) fn ready_models(&self) -> Vec<Arc<Served>> {
        let ready =
            |state: &State| if let State::Ready(it) = state { Some(it.clone()) } else { None };
        self.models.read().values().filter_map(ready).collect()
    }

    /// Fails if the device takes no more work.
    pub(crate) fn check_live(&self) -> Result<()> {
        Ok(self.scope().device_health()?)
    }

    /// Fails until the models that the server started with have all been tried.
    pub(crate) fn check_ready(&self) -> Result<()> {
        self.check_live()?;
        match self.models.read().iter().find(|it| matches!(it.1, State::Loading)) {
            Some((name, _)) => {
                Err(Refusal::unavailable(format_args!("the model {name:?} is still loading")))
            }
            None => Ok(()),
        }
    }

    /// Lists all models, also those that have appeared in the folder since the start.
    pub(crate) fn index(&self, only_ready: bool) -> Index {
        let mut models = self.models.read().clone();
        for name in self.sources.folder.iter().flat_map(|it| subfolders(it).unwrap_or_default()) {
            models.entry(name).or_insert(State::Unloaded);
        }
        let entry = |(name, state)| {
            let (version, state, reason) = match state {
                State::Ready(served) => (served.version.clone(), "READY", String::new()),
                State::Loading => (String::new(), "LOADING", String::new()),
                State::Unloaded => (String::new(), "UNAVAILABLE", "unloaded".into()),
                State::Failed(reason) => (String::new(), "UNAVAILABLE", reason),
            };
            IndexEntry { name, version, state: state.into(), reason }
        };
        Index {
            models: models
                .into_iter()
                .map(entry)
                .filter(|it| !only_ready || it.state == "READY")
                .collect(),
        }
    }
}

fn unknown(name: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format_args!("there is no model named {name:?}"))
}
