//! Finds a library's file in the folder that the user named, on the loader's path, or in a pip
//! wheel.

use std::env;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::LoadError;

/// A folder to search. `None` stands for the system loader's own path.
type Place = Option<PathBuf>;

pub(super) struct Search {
    named: Vec<Place>,
    usual: Vec<Place>,
}

/// A file that may be a library.
pub(super) struct Candidate {
    place: Place,
    name: String,
    /// The pip package that has the library.
    package: &'static str,
}

/// A library that was loaded successfully.
#[derive(Clone, Debug)]
pub struct Found {
    /// The library's file.
    pub path: PathBuf,
    /// The version that the library reports.
    pub version: String,
}

/// A library that stays loaded for the life of the process.
pub(super) struct Opened {
    pub(super) library: &'static Library,
    pub(super) name: String,
    pub(super) path: PathBuf,
    package: &'static str,
}

impl Search {
    pub(super) fn new(folder: Option<&Path>) -> Self {
        // The named folder may hold the files, or be a toolkit, a `site-packages` or its `nvidia`.
        let named = folder.into_iter().flat_map(|folder| {
            let direct = [folder.to_owned(), folder.join("lib"), folder.join("lib64")];
            (direct.into_iter().chain(wheel_folders(folder)))
                .chain(wheel_folders(&folder.join("nvidia")))
        });
        let wheels = site_packages().flat_map(|site| wheel_folders(&site.join("nvidia")));
        let toolkits = (variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")))
            .chain(variable("CUDA_HOME").map(|home| home.join("lib64")))
            .chain([PathBuf::from("/usr/local/cuda/lib64")]);
        Self { named: places(named), usual: [vec![None], places(wheels.chain(toolkits))].concat() }
    }

    /// Lists the files that may be one of `names`, best first. If the folder that the user named
    /// has any of them, all other places are left out.
    pub(super) fn candidates(&self, names: &[String], package: &'static str) -> Vec<Candidate> {
        let among = |places: &[Place]| {
            let pairs = names.iter().flat_map(|name| places.iter().map(move |place| (name, place)));
            pairs
                .filter(|(name, place)| {
                    place.as_ref().is_none_or(|folder| folder.join(name).exists())
                })
                .map(|(name, place)| Candidate {
                    place: place.clone(),
                    name: name.clone(),
                    package,
                })
                .collect::<Vec<_>>()
        };
        let named = among(&self.named);
        if named.is_empty() { among(&self.usual) } else { named }
    }

    /// Opens the first of `names` that exists.
    pub(super) fn open(
        &self,
        names: &[String],
        package: &'static str,
    ) -> Result<Opened, LoadError> {
        (self.candidates(names, package).iter())
            .find_map(|candidate| candidate.open().transpose())
            .unwrap_or_else(|| Err(self.missing(names, package)))
    }

    /// Makes the error for a library that was not found.
    pub(super) fn missing(&self, names: &[String], package: &'static str) -> LoadError {
        let describe = |place: &Place| match place {
            Some(folder) => folder.display().to_string(),
            None => "the loader's path".into(),
        };
        let searched: Vec<_> = self.named.iter().chain(&self.usual).map(describe).collect();
        LoadError::Missing { file: names[0].clone(), searched: searched.join(", "), package }
    }
}

impl Candidate {
    /// Opens the file, or returns `None` if it does not exist.
    pub(super) fn open(&self) -> Result<Option<Opened>, LoadError> {
        open_in(self.place.as_deref(), &self.name, self.package)
    }
}

impl Opened {
    /// Opens a file that this library needs, from its own folder if it is there.
    pub(super) fn open_sibling(&self, name: &str) -> Result<Self, LoadError> {
        for place in [self.path.parent(), None] {
            if let Some(opened) = open_in(place, name, self.package)? {
                return Ok(opened);
            }
        }
        Err(self.unusable(format_args!("its part {name} is missing")))
    }

    pub(super) fn bound<Api>(&self, api: Result<Api, &str>) -> Result<Api, LoadError> {
        api.map_err(|function| self.unusable(format_args!("it lacks {function}")))
    }

    pub(super) fn unusable(&self, problem: impl Display) -> LoadError {
        LoadError::Unusable {
            path: self.path.clone(),
            problem: problem.to_string(),
            package: self.package,
        }
    }

    pub(super) fn found(self, version: String) -> Found {
        let path = self.path;
        Found { path, version }
    }
}

fn open_in(
    folder: Option<&Path>,
    name: &str,
    package: &'static str,
) -> Result<Option<Opened>, LoadError> {
    let path = folder.map_or_else(|| name.into(), |folder| folder.join(name));
    if folder.is_some() && !path.exists() {
        return Ok(None);
    }
    // SAFETY: the file is one of NVIDIA's libraries by its name, and is trusted like the driver.
    match unsafe { libloading::os::unix::Library::new(&path) } {
        Ok(library) => {
            let handle = library.into_raw();
            Ok(Some(Opened {
                path: origin(handle).map_or(path, |folder| folder.join(name)),
                // SAFETY: the handle came from `into_raw` just now.
                library: Box::leak(Box::new(
                    unsafe { libloading::os::unix::Library::from_raw(handle) }.into(),
                )),
                name: name.into(),
                package,
            }))
        }
        Err(_) if folder.is_none() => Ok(None),
        Err(error) => Err(LoadError::Unusable {
            path,
            problem: std::error::Error::source(&error).unwrap_or(&error).to_string(),
            package,
        }),
    }
}

/// The folder that the loader took a library from.
fn origin(handle: *mut std::ffi::c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    let mut folder = vec![0u8; libc::PATH_MAX as usize + 1];
    // SAFETY: the handle is open, and the buffer holds any path.
    let status = unsafe { libc::dlinfo(handle, libc::RTLD_DI_ORIGIN, folder.as_mut_ptr().cast()) };
    let folder = CStr::from_bytes_until_nul(&folder).ok().filter(|_| status == 0)?;
    Some(OsStr::from_bytes(folder.to_bytes()).into())
}

/// Returns those of `folders` that exist, without duplicates.
fn places(folders: impl Iterator<Item = PathBuf>) -> Vec<Place> {
    let mut places = Vec::new();
    for place in folders.filter(|folder| folder.is_dir()).map(Some) {
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

/// The absolute paths in an environment variable. A relative one would load code from wherever the
/// program happens to be run.
fn variable(name: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let paths: Vec<_> = env::split_paths(&env::var_os(name).unwrap_or_default()).collect();
    paths.into_iter().filter(|path| path.is_absolute())
}

/// Lists the folders in which pip may have installed packages, without running Python.
fn site_packages() -> impl Iterator<Item = PathBuf> {
    let pythons = variable("PATH").filter(|folder| folder.join("python3").exists());
    let prefixes = (variable("VIRTUAL_ENV").chain(variable("CONDA_PREFIX")))
        .chain(pythons.filter_map(|folder| Some(folder.parent()?.to_owned())))
        .chain(variable("HOME").map(|home| home.join(".local")))
        .chain([PathBuf::from("/usr/local")]);
    let versions = prefixes.flat_map(|prefix| subfolders(&prefix.join("lib"), "python3"));
    let sites =
        versions.flat_map(|python| ["site-packages", "dist-packages"].map(|s| python.join(s)));
    variable("PYTHONPATH").chain(sites)
}

/// CUDA 13's wheels share `cu13/lib`. cuDNN and each library of CUDA 12 have a folder of their own.
fn wheel_folders(nvidia: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let packages = ["cudnn", "cu13", "cublas", "cuda_nvrtc"];
    packages.map(|package| nvidia.join(package).join("lib")).into_iter()
}

fn subfolders(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
