//! The protocol's types of elements, and its shapes.

use bytes::Bytes;
use gpulanes_onnx::{Array, ElementType};

use crate::refusal::{Refusal, Result};

/// Each type with its name, and its number in a model's configuration.
const DATATYPES: [(ElementType, &str, i32); 13] = [
    (ElementType::Bool, "BOOL", 1),
    (ElementType::U8, "UINT8", 2),
    (ElementType::U16, "UINT16", 3),
    (ElementType::U32, "UINT32", 4),
    (ElementType::U64, "UINT64", 5),
    (ElementType::I8, "INT8", 6),
    (ElementType::I16, "INT16", 7),
    (ElementType::I32, "INT32", 8),
    (ElementType::I64, "INT64", 9),
    (ElementType::F16, "FP16", 10),
    (ElementType::F32, "FP32", 11),
    (ElementType::F64, "FP64", 12),
    (ElementType::BF16, "BF16", 14),
];

pub(crate) fn name(element: ElementType) -> &'static str {
    name_of_number(number(element))
}

pub(crate) fn number(element: ElementType) -> i32 {
    DATATYPES.iter().find(|it| it.0 == element).map_or(0, |it| it.2)
}

pub(crate) fn name_of_number(number: i32) -> &'static str {
    DATATYPES.iter().find(|it| it.2 == number).map_or("INVALID", |it| it.1)
}

pub(crate) fn parse(name: &str) -> Result<ElementType> {
    DATATYPES.iter().find(|it| it.1 == name).map(|it| it.0).ok_or_else(|| {
        let names = DATATYPES.map(|it| it.1).join(", ");
        Refusal::invalid(format_args!("the datatype {name:?} is none of {names}"))
    })
}

/// Makes an array of little-endian `bytes`, which must be as many as the shape needs.
pub(crate) fn array(element: ElementType, shape: &[i64], bytes: Bytes) -> Result<Array> {
    let extent = |&it| {
        usize::try_from(it)
            .map_err(|_| Refusal::invalid(format_args!("the extent {it} is negative")))
    };
    Ok(Array::from_bytes(element, bytes, shape.iter().map(extent).collect::<Result<Vec<_>>>()?)?)
}

/// Converts `wide` to the type that was declared for its numbers. An integer must fit that.
pub(crate) fn narrowed(wide: &Array, element: ElementType) -> Result<Array> {
    let array = wide.cast(element);
    if !element.is_float() && array.cast(wide.element_type()).as_bytes() != wide.as_bytes() {
        return Err(Refusal::invalid(format_args!("not all of its numbers are {element}")));
    }
    Ok(array)
}

pub(crate) fn shape_of(array: &Array) -> Vec<i64> {
    array.shape().iter().map(|&it| it as i64).collect()
}
