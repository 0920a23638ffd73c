//! Reads the attributes of a node.

use std::collections::HashMap;

use super::graph::Attribute;
use super::proto;
use super::tensors::ExternalData;
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, invalid, unsupported};

impl ExternalData {
    pub(super) fn attributes(
        &mut self,
        stored: Vec<proto::Attribute>,
    ) -> Result<HashMap<String, Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let read = |stored: proto::Attribute| {
            let attribute = match (stored.kind, stored.tensor) {
                (_, Some(tensor)) => Attribute::Tensor(self.array(*tensor)?),
                (proto::Attribute::FLOAT, _) => Attribute::Floats(vec![stored.float]),
                (proto::Attribute::INT, _) => Attribute::Ints(vec![stored.int]),
                (proto::Attribute::STRING, _) => Attribute::Strings(vec![text(&stored.string)]),
                (proto::Attribute::FLOATS, _) => Attribute::Floats(stored.floats),
                (proto::Attribute::INTS, _) => Attribute::Ints(stored.ints),
                (proto::Attribute::STRINGS, _) => {
                    Attribute::Strings(stored.strings.iter().map(|bytes| text(bytes)).collect())
                }
                _ => {
                    return Err(unsupported!(
                        "the attribute {} has an unsupported type",
                        stored.name
                    ));
                }
            };
            Ok((stored.name, attribute))
        };
        stored.into_iter().map(read).collect()
    }

    /// The value of a `Constant` node with these attributes.
    pub(super) fn constant_of(&mut self, stored: Vec<proto::Attribute>) -> Result<Array> {
        let Ok([(name, value)]) = <[_; 1]>::try_from(Vec::from_iter(self.attributes(stored)?))
        else {
            return Err(invalid!("it needs exactly one attribute"));
        };
        let list = |element, bytes: &[u8], len| {
            let shape = if name.ends_with('s') { &[len][..] } else { &[] };
            Array::checked(element, bytes.to_vec().into(), shape)
        };
        match value {
            Attribute::Tensor(array) => Ok(array),
            Attribute::Ints(all) => list(ElementType::I64, bytemuck::cast_slice(&all), all.len()),
            Attribute::Floats(all) => list(ElementType::F32, bytemuck::cast_slice(&all), all.len()),
            Attribute::Strings(_) => Err(unsupported!("the type string is not supported")),
        }
    }
}
