//! Turns a stored tensor into an array. Its elements are in the model or in a file beside it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::disk::read_file;
use super::proto;
use crate::array::{Array, element_count};
use crate::element::ElementType;
use crate::error::{Result, invalid, require};

const MAX_EXTERNAL_BYTES: u64 = 16 << 30;

/// The files beside a model. Each is read once, however many tensors lie in it.
#[derive(Default)]
pub(super) struct ExternalData {
    /// The model's path, or `None` for a model that came from memory.
    model: Option<PathBuf>,
    files: HashMap<PathBuf, Bytes>,
}

impl ExternalData {
    pub(super) fn of(model: &Path) -> Self {
        Self { model: Some(model.into()), files: HashMap::new() }
    }

    pub(super) fn array(&mut self, tensor: proto::Tensor) -> Result<Array> {
        let element = ElementType::from_code(tensor.data_type.into())?;
        let shape: Result<Vec<_>, _> = tensor.dims.iter().map(|&dim| dim.try_into()).collect();
        let shape =
            shape.map_err(|_| invalid!("an extent of its shape {:?} is negative", tensor.dims))?;
        let bytes = match tensor.is_external {
            true => {
                let len = element_count(&shape)? * element.size();
                self.external(&tensor.external, len)?
            }
            false if tensor.raw.is_empty() => typed_field(&tensor, element).into(),
            false => tensor.raw,
        };
        Array::checked(element, bytes, &shape)
    }

    fn external(&mut self, entries: &[proto::Entry], default_len: usize) -> Result<Bytes> {
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key, default| match entry(key) {
            Some(text) => text
                .parse()
                .map_err(|_| invalid!("its {key} {text:?} is not a non-negative integer")),
            None => Ok(default),
        };
        let location = entry("location").ok_or_else(|| invalid!("it names no external file"))?;
        let (offset, len): (usize, _) = (number("offset", 0)?, number("length", default_len)?);
        let file = self.file(location)?;
        let size = file.len();
        require!(
            offset.checked_add(len).is_some_and(|end| end <= size),
            "it takes {len} bytes from {offset} on, but {location} has only {size}"
        );
        Ok(file.slice(offset..offset + len))
    }

    fn file(&mut self, location: &str) -> Result<Bytes> {
        let Some(model) = &self.model else {
            return Err(invalid!("it is in {location}, so the model must be loaded from a path"));
        };
        let unreadable = |error| invalid!("cannot read its file {location}: {error}");
        let named_folder = fs::canonicalize(Path::new(".").join(model).with_file_name("."));
        let named_folder = named_folder.map_err(unreadable)?;
        // A download cache makes the model and its weights symbolic links into one folder of blobs, so
        // the folder of the model's target is allowed too.
        let real_folder = fs::canonicalize(model).map_err(unreadable)?.with_file_name("");
        let path = fs::canonicalize(named_folder.join(location)).map_err(unreadable)?;
        require!(
            path.starts_with(named_folder) || path.starts_with(real_folder),
            "its file {location} is outside the model's folder"
        );
        if !self.files.contains_key(&path) {
            require!(path.is_file(), "{location} is not a regular file");
            let so_far: usize = self.files.values().map(Bytes::len).sum();
            let bytes = read_file(&path, MAX_EXTERNAL_BYTES - so_far as u64).map_err(unreadable)?;
            self.files.insert(path.clone(), bytes);
        }
        Ok(self.files[&path].clone())
    }
}

/// Types of under 32 bits are stored as their bits, one to each 32-bit integer.
fn typed_field(tensor: &proto::Tensor, element: ElementType) -> Vec<u8> {
    fn low_bytes<T: bytemuck::Pod>(values: &[T], size: usize) -> Vec<u8> {
        if size == size_of::<T>() {
            return bytemuck::cast_slice(values).to_vec();
        }
        values.iter().flat_map(|value| &bytemuck::bytes_of(value)[..size]).copied().collect()
    }
    let size = element.size();
    match element {
        ElementType::F32 => low_bytes(&tensor.floats, size),
        ElementType::F64 => low_bytes(&tensor.doubles, size),
        ElementType::I64 => low_bytes(&tensor.int64s, size),
        ElementType::U32 | ElementType::U64 => low_bytes(&tensor.uint64s, size),
        _ => low_bytes(&tensor.int32s, size),
    }
}
