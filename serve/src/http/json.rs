//! Tensors as JSON. As Python's library does, it reads and writes the bare words `NaN` and `Infinity`.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Write};
use std::marker::PhantomData;

use gpulanes::{bf16, f16};
use gpulanes_onnx::{Array, ElementType};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::datatypes;
use crate::refusal::{Refusal, Result};

/// Decoding takes up to this many bytes for each byte of JSON, since `0,` may stand for an element of eight.
pub(crate) const DECODING_FACTOR: usize = 4;
const WORDS: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];
/// An answer's elements are converted this many at a time.
const CHUNK: usize = 4096;

pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    serde_json::from_slice(text)
        .map_err(|error| Refusal::invalid(format_args!("the JSON is wrong: {error}")))
}

/// A list of up to `MAX` items. A longer one could take many times the size of its JSON.
pub(crate) struct Short<T, const MAX: usize>(pub(crate) Vec<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for Short<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T, const MAX: usize>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for Items<T, MAX> {
            type Value = Short<T, MAX>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
                let mut list = Vec::new();
                while let Some(item) = items.next_element()? {
                    if list.len() == MAX {
                        return Err(de::Error::custom(format_args!("a list has over {MAX} items")));
                    }
                    list.push(item);
                }
                Ok(Short(list))
            }
        }
        deserializer.deserialize_seq(Items(PhantomData))
    }
}

/// Puts the bare words in quotes, which makes the text standard JSON.
pub(crate) fn quote_words(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut quoted, mut copied, mut at, mut is_in_string) = (Vec::new(), 0, 0, false);
    while let Some(&byte) = text.get(at) {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => at += 1,
            b'N' | b'I' | b'-' if !is_in_string => {
                if let Some((word, _)) =
                    WORDS.iter().find(|it| text[at..].starts_with(it.0.as_bytes()))
                {
                    [&text[copied..at], b"\"", word.as_bytes(), b"\""]
                        .iter()
                        .for_each(|it| quoted.extend(*it));
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    if copied == 0 {
        return text.into();
    }
    quoted.extend(&text[copied..]);
    quoted.into()
}

/// Reads flat or nested `data` as an array of this type and shape.
pub(crate) fn read_elements(data: &RawValue, element: ElementType, shape: &[i64]) -> Result<Array> {
    let mut bytes = Vec::new();
    let elements = Elements { element, bytes: &mut bytes };
    elements
        .deserialize(data)
        .map_err(|error| Refusal::invalid(format_args!("its data is wrong: {error}")))?;
    let found = bytes.len() / element.size();
    let needed = shape.iter().try_fold(1usize, |len, &it| len.checked_mul(it.try_into().ok()?));
    if let Some(needed) = needed.filter(|&it| it != found) {
        let problem = format_args!("{shape:?} takes {needed} numbers, but there are {found}");
        return Err(Refusal::invalid(problem));
    }
    bytes.shrink_to_fit();
    datatypes::array(element, shape, bytes.into())
}

/// Appends each number of a JSON value to `bytes`.
struct Elements<'a> {
    element: ElementType,
    bytes: &'a mut Vec<u8>,
}

impl Elements<'_> {
    fn push_integer<E: de::Error>(self, integer: i128) -> Result<(), E> {
        let (size, element) = (self.element.size(), self.element);
        let range = match element {
            _ if element.is_float() => return self.visit_f64(integer as f64),
            ElementType::Bool => 0..2,
            ElementType::U8 | ElementType::U16 | ElementType::U32 | ElementType::U64 => {
                0..1 << (8 * size)
            }
            _ => -1 << (8 * size - 1)..1 << (8 * size - 1),
        };
        if !range.contains(&integer) {
            return Err(E::custom(format_args!("{integer} is no {element}")));
        }
        self.bytes.extend(&integer.to_le_bytes()[..size]);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Elements<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Elements<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {}", self.element)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items
            .next_element_seed(Elements { element: self.element, bytes: self.bytes })?
            .is_some()
        {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        match self.element {
            ElementType::Bool => self.push_integer(value.into()),
            _ => Err(E::invalid_type(de::Unexpected::Bool(value), &self)),
        }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push_integer(value.into())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push_integer(value.into())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        /// Above this, a float may be the rounding of another integer.
        const MAX_EXACT: f64 = (1u64 << 53) as f64;
        match self.element {
            ElementType::F64 => self.bytes.extend(value.to_le_bytes()),
            ElementType::F32 => self.bytes.extend((value as f32).to_le_bytes()),
            ElementType::F16 => self.bytes.extend(f16::from_f64(value).to_le_bytes()),
            ElementType::BF16 => self.bytes.extend(bf16::from_f64(value).to_le_bytes()),
            _ if value.fract() == 0.0 && value.abs() < MAX_EXACT => {
                return self.push_integer(value as i128);
            }
            element => return Err(E::custom(format_args!("{value} is no {element}"))),
        }
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match WORDS.iter().find(|it| it.0 == text) {
            Some(&(_, value)) => self.visit_f64(value),
            None => Err(E::invalid_type(de::Unexpected::Other("a string"), &self)),
        }
    }
}

/// Writes the array's elements as a flat list, in the digits of the type `like`.
pub(crate) fn write_elements(
    out: &mut impl Write,
    array: &Array,
    like: ElementType,
) -> io::Result<()> {
    let (element, mut separator) = (array.element_type(), "");
    out.write_all(b"[")?;
    for bytes in array.as_bytes().chunks(CHUNK * element.size()) {
        let chunk = Array::from_bytes(element, bytes.to_vec(), [bytes.len() / element.size()])
            .map_err(io::Error::other)?;
        let wide = match like {
            _ if like.is_float() => ElementType::F64,
            ElementType::U64 => like,
            _ => ElementType::I64,
        };
        for &word in chunk.cast(wide).as_bytes().as_chunks::<8>().0 {
            out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            let (integer, float) = (i64::from_le_bytes(word), f64::from_le_bytes(word));
            match like {
                ElementType::Bool => write!(out, "{}", integer != 0)?,
                ElementType::U64 => write!(out, "{}", integer as u64)?,
                _ if !like.is_float() => write!(out, "{integer}")?,
                _ if float.is_nan() => out.write_all(b"NaN")?,
                _ if float.is_infinite() => {
                    write!(out, "{}Infinity", if float < 0.0 { "-" } else { "" })?
                }
                ElementType::F64 => serde_json::to_writer(&mut *out, &float)?,
                _ => serde_json::to_writer(&mut *out, &(float as f32))?,
            }
        }
    }
    out.write_all(b"]")
}
