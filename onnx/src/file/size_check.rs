//! Counts a file's fields before it is decoded. Two bytes of protobuf can decode to a struct of two
//! hundred bytes, so a file of modest size could otherwise exhaust memory.

use crate::error::{Result, invalid, require};

const MAX_PARTS: usize = 1 << 22;
/// This depth of messages allows for graphs that are nested ten deep.
const MAX_DEPTH: usize = 40;

#[derive(Clone, Copy)]
pub(super) enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

impl Message {
    /// What the field with this number in `proto.rs` holds, if that has parts of its own.
    fn field(self, number: usize) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Graph | Self::Attribute, 5) | (Self::SparseTensor, 1) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::Graph, 15) => Self::SparseTensor,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            _ => return None,
        })
    }
}

pub(super) fn check(bytes: &[u8], message: Message) -> Result<()> {
    visit(bytes, message, 0, &mut 0)
}

fn visit(mut bytes: &[u8], message: Message, depth: usize, parts: &mut usize) -> Result<()> {
    require!(depth <= MAX_DEPTH, "its graphs are nested more than ten deep");
    let number = |bytes: &mut &[u8]| {
        prost::decode_length_delimiter(bytes).map_err(|_| invalid!("it is truncated or damaged"))
    };
    while !bytes.is_empty() {
        let key = number(&mut bytes)?;
        let len = match key & 7 {
            _ if key >> 3 == 0 => return Err(invalid!("it is damaged, or in another format")),
            0 => number(&mut bytes).map(|_| 0)?,
            1 => 8,
            2 => number(&mut bytes)?,
            5 => 4,
            _ => return Err(invalid!("it is damaged, or in another format")),
        };
        let left = bytes.len();
        let body = bytes.split_off(..len).ok_or_else(|| {
            invalid!("it is truncated or damaged: a field takes {len} bytes, but {left} are left")
        })?;
        if key & 7 == 2 {
            *parts += 1;
            require!(*parts <= MAX_PARTS, "it has more than {MAX_PARTS} names, nodes and lists");
            if let Some(inner) = message.field(key >> 3) {
                visit(body, inner, depth + 1, parts)?;
            }
        }
    }
    Ok(())
}
