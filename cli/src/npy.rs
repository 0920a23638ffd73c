//! NumPy's `.npy` files.

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use gpulanes_onnx::{Array, ElementType};
use npyz::{DType, Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};

/// NumPy's own reader also refuses a longer header.
const MAX_HEADER_BYTES: usize = 10_000;
/// A plain array's header has only a dictionary and a tuple. Brackets are limited because the parser
/// takes time that is exponential in their depth.
const MAX_BRACKETS: usize = 6;

const TYPES: [(&str, ElementType); 12] = [
    ("f2", ElementType::F16),
    ("f4", ElementType::F32),
    ("f8", ElementType::F64),
    ("i1", ElementType::I8),
    ("i2", ElementType::I16),
    ("i4", ElementType::I32),
    ("i8", ElementType::I64),
    ("u1", ElementType::U8),
    ("u2", ElementType::U16),
    ("u4", ElementType::U32),
    ("u8", ElementType::U64),
    ("b1", ElementType::Bool),
];

pub fn decode(mut bytes: Vec<u8>) -> Result<Array> {
    let (header, len) = header(&bytes)?;
    let DType::Plain(kind) = header.dtype() else { bail!("it holds records, not numbers") };
    let name = kind.to_string();
    let element = TYPES.iter().find(|(code, _)| *code == &name[1..]).map(|&(_, element)| element);
    let element = element.with_context(|| format!("NumPy's type {name} is not supported"))?;
    bytes.drain(..len);
    if kind.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(element.size()).for_each(<[u8]>::reverse);
    }
    let shape = Vec::from_iter(header.shape().iter().map(|&extent| extent as usize));
    let stored = Array::from_bytes(element, bytes, &shape)?;
    if header.order() == Order::C {
        return Ok(stored);
    }
    let stored_at = |mut index: usize| {
        let mut along = |offset: usize, extent: &usize| {
            let position = index % extent;
            index /= extent;
            offset * extent + position
        };
        shape.iter().rev().fold(0, &mut along)
    };
    let (size, count) = (element.size(), shape.iter().product());
    let elements =
        (0..count).flat_map(|index| &stored.as_bytes()[stored_at(index) * size..][..size]);
    Ok(Array::from_bytes(element, Vec::from_iter(elements.copied()), &shape)?)
}

/// Returns the header and its length in bytes. The parser trusts its input, so the limits are checked
/// first.
fn header(bytes: &[u8]) -> Result<(NpyHeader, usize)> {
    ensure!(!bytes.starts_with(b"PK"), "it is an archive; save one array with numpy.save");
    let (start, len) = match *bytes.strip_prefix(b"\x93NUMPY").context("it is not a .npy file")? {
        [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]) as usize),
        [_, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => bail!("it is truncated"),
    };
    ensure!(len <= MAX_HEADER_BYTES, "its header of {len} bytes is too long");
    let text = String::from_utf8_lossy(bytes.get(start..start + len).context("it is truncated")?);
    ensure!(text.matches(['(', '[', '{']).count() <= MAX_BRACKETS, "it holds records, not numbers");
    let shape = text.split("shape").nth(1).and_then(|rest| rest.split(')').next()).unwrap_or("");
    let extents =
        shape.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse::<f64>().ok());
    ensure!(extents.map(|it| it.max(1.0)).product::<f64>() < 1e15, "its shape is too large");
    Ok((NpyHeader::from_reader(bytes).context("its header is damaged")?, start + len))
}

/// Writes `array` as a `.npy` file. NumPy has no `bfloat16`, so that is written as `float32`.
pub fn write(array: &Array, out: impl Write) -> io::Result<()> {
    let Some((code, _)) = TYPES.iter().find(|(_, element)| *element == array.element_type()) else {
        return write(&array.cast(ElementType::F32), out);
    };
    let order = if array.element_type().size() == 1 { '|' } else { '<' };
    let dtype = DType::Plain(format!("{order}{code}").parse().map_err(io::Error::other)?);
    let shape = Vec::from_iter(array.shape().iter().map(|&extent| extent as u64));
    let options = WriteOptions::new_header_only().dtype(dtype).shape(&shape);
    options.writer(out).write_header_only()?.write_all(array.as_bytes())
}
