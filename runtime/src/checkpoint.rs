//! Saves named tensors to a safetensors file, and loads them again in place.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::ops::RnnWeights;
use crate::{DType, Error, Scope, Tensor};

const OP: &str = "checkpoint";
/// The entry of a file's metadata that holds the format's version. Other programs' files have none.
const VERSION_KEY: &str = "gpulanes_checkpoint";
const VERSION: &str = "1";
/// A safetensors header keeps this name for the metadata.
const METADATA: &str = "__metadata__";
/// A message names this many tensors.
const MAX_NAMES_SHOWN: usize = 8;

/// The tensors of a model and its optimiser by name, like PyTorch's `state_dict`. They are saved to and
/// loaded from a [safetensors](https://huggingface.co/docs/safetensors) file.
///
/// A checkpoint holds handles and no values. So make it once, and then save or load as often as needed.
///
/// ```
/// use gpulanes::{Checkpoint, Runtime};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let rt = Runtime::builder().build()?;
/// let bias = rt.upload([1f32, 2.0], [2])?;
/// let mut checkpoint = Checkpoint::new();
/// checkpoint.insert("head.bias", &bias)?;
/// checkpoint.save(&rt, &path)?;
///
/// rt.fill(&bias, 0.0).submit()?;
/// checkpoint.load(&rt, &path)?;
/// assert_eq!(bias.read::<f32>().wait()?, [1.0, 2.0]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
}

impl Checkpoint {
    /// A checkpoint without tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, which may be any view. It fails if the name is taken.
    pub fn insert(&mut self, name: impl Into<String>, tensor: &Tensor) -> Result<(), Error> {
        self.insert_all(vec![(name.into(), tensor.clone())])
    }

    /// Adds the weights of a recurrent network under the names that they have in a PyTorch module called
    /// `module`, such as `lstm.weight_ih_l0`. If `module` is empty, the names have no prefix.
    pub fn insert_rnn(&mut self, module: &str, weights: &RnnWeights) -> Result<(), Error> {
        let dot = if module.is_empty() { "" } else { "." };
        let parts = weights.named_parts()?.into_iter();
        self.insert_all(parts.map(|(name, part)| (format!("{module}{dot}{name}"), part)).collect())
    }

    fn insert_all(&mut self, tensors: Vec<(String, Tensor)>) -> Result<(), Error> {
        let mut names = tensors.iter().map(|(name, _)| name);
        if let Some(name) = names.find(|&name| name == METADATA || self.tensors.contains_key(name))
        {
            return Err(Error::setting(OP, format_args!("the name {name:?} is taken")));
        }
        self.tensors.extend(tensors);
        Ok(())
    }

    /// Writes the values that the tensors have after all tasks submitted so far, and blocks until they are
    /// on disk. An earlier file is replaced in one step, so it stays whole if this fails or is interrupted.
    #[track_caller]
    pub fn save(&self, scope: &Scope, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, mut readings, mut values) = (path.as_ref(), Vec::new(), Vec::new());
        for tensor in self.tensors.values() {
            readings.push(scope.read_bytes(tensor));
        }
        for reading in readings {
            values.push(reading.wait()?);
        }
        let mut views = Vec::new();
        for ((name, tensor), bytes) in self.tensors.iter().zip(&values) {
            let view = TensorView::new(stored_type(tensor.dtype()), tensor.shape().into(), bytes);
            views.push((name, view.map_err(|error| failure(path, error))?));
        }
        // Hugging Face's libraries ask for the format, which says that the shapes are PyTorch's.
        let metadata = [("format", "pt"), (VERSION_KEY, VERSION)]
            .map(|(key, value)| (key.into(), value.into()));
        replace_file(path, |temporary| {
            Ok(safetensors::serialize_to_file(views, Some(metadata.into()), temporary)?)
        })
        .map_err(|error| failure(path, format_args!("cannot be written: {error}")))
    }

    /// Overwrites each tensor with the one of its name in a file, so graphs that use the tensors stay
    /// valid. It blocks while the file is read, and returns once the uploads are submitted.
    ///
    /// The file must have just these names, with the same shapes and dtypes. If not, no tensor is changed.
    #[track_caller]
    pub fn load(&self, scope: &Scope, path: impl AsRef<Path>) -> Result<(), Error> {
        self.load_from(scope, path.as_ref(), false)
    }

    /// Like [`Checkpoint::load`], but the file may have further tensors, such as those of an optimiser.
    #[track_caller]
    pub fn load_subset(&self, scope: &Scope, path: impl AsRef<Path>) -> Result<(), Error> {
        self.load_from(scope, path.as_ref(), true)
    }

    #[track_caller]
    fn load_from(&self, scope: &Scope, path: &Path, allows_others: bool) -> Result<(), Error> {
        if scope.recorder.is_some() {
            return Err(Error::recording(
                OP,
                "each replay would load it again; load it outside the recording",
            ));
        }
        let bytes = fs::read(path)
            .map_err(|error| failure(path, format_args!("cannot be read: {error}")))?;
        let values = self
            .values_in(&bytes.into(), allows_others)
            .map_err(|problem| failure(path, problem))?;
        for (tensor, values) in self.tensors.values().zip(values) {
            let own = tensor.device().map_or_else(|| scope.on_host(), |device| scope.on(device))?;
            own.prepare_upload_bytes(values, tensor.dtype(), tensor.shape())
                .overwrite(tensor)
                .submit()?;
        }
        Ok(())
    }

    /// Returns the bytes of each tensor in a `file`, or what is wrong with it.
    fn values_in(&self, file: &Bytes, allows_others: bool) -> Result<Vec<Bytes>, String> {
        let damaged = |error| format!("is not a whole safetensors file: {error}");
        let (_, header) = SafeTensors::read_metadata(file).map_err(damaged)?;
        let version = header.metadata().as_ref().and_then(|entries| entries.get(VERSION_KEY));
        if let Some(version) = version.filter(|&version| version != VERSION) {
            return Err(format!(
                "has version {version:?}, and this release reads version {VERSION}"
            ));
        }
        let stored = SafeTensors::deserialize(file).map_err(damaged)?;
        let names = self.tensors.keys().map(String::as_str);
        check_none("lacks", names.filter(|name| header.info(name).is_none()))?;
        let others = stored.names().into_iter().filter(|&name| !self.tensors.contains_key(name));
        check_none("has the unexpected", others.filter(|_| !allows_others))?;
        let values = |(name, tensor): (&String, &Tensor)| {
            let (view, dtype) =
                (stored.tensor(name).map_err(damaged)?, stored_type(tensor.dtype()));
            if (view.dtype(), view.shape()) != (dtype, tensor.shape()) {
                let (found, shape) = (view.dtype(), view.shape());
                return Err(format!(
                    "has {name:?} as {found} {shape:?}, but {dtype} {:?} is needed",
                    tensor.shape()
                ));
            }
            Ok(file.slice_ref(view.data()))
        };
        self.tensors.iter().map(values).collect()
    }
}

fn failure(path: &Path, problem: impl Display) -> Error {
    Error::Checkpoint { path: path.into(), problem: problem.to_string() }
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        _ => unreachable!("{dtype} has no stored type"),
    }
}

/// Fails with a message that lists the `names`, if there are any.
fn check_none<'a>(verb: &str, names: impl Iterator<Item = &'a str>) -> Result<(), String> {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    match names.len().checked_sub(MAX_NAMES_SHOWN) {
        _ if names.is_empty() => Ok(()),
        None | Some(0) => Err(format!("{verb} {names:?}")),
        Some(more) => Err(format!("{verb} {:?} and {more} more", &names[..MAX_NAMES_SHOWN])),
    }
}

/// Lets `write` make a file beside `path`, and gives it that name once it is on disk.
fn replace_file(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<(), Box<dyn std::error::Error>>,
) -> Result<(), Box<dyn std::error::Error>> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    // A temporary file is private by default. This mode leaves the choice to the umask, as for any file.
    let temporary =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    let permissions =
        fs::metadata(&path).or_else(|_| temporary.as_file().metadata())?.permissions();
    write(temporary.path())?;
    let written = File::open(temporary.path())?;
    written.set_permissions(permissions)?;
    written.sync_all()?;
    temporary.into_temp_path().persist(&path)?;
    Ok(File::open(folder)?.sync_all()?)
}
