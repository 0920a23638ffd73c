//! Checked access to a node's attributes.

use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, invalid, require, unsupported};
use crate::file::{Attribute, Node};

/// The limit on a list of axes, extents or scales. Only `Split` can come near it.
pub(crate) const MAX_LIST_LEN: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Attributes<'a> {
    pub(super) node: &'a Node,
    pub(super) opset: i64,
}

impl<'a> Attributes<'a> {
    pub(super) fn of(node: &'a Node) -> Self {
        Self { node, opset: node.opset }
    }

    /// The type that an attribute names by its code, unless that is absent or zero.
    pub(super) fn element(&self, name: &str) -> Result<Option<ElementType>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(ElementType::from_code).transpose()
    }

    pub(super) fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        self.attribute(name, |it| if let Attribute::Ints(all) = it { Some(all) } else { None })
    }

    pub(super) fn floats(&self, name: &str) -> Result<Option<&'a [f32]>> {
        self.attribute(name, |it| if let Attribute::Floats(all) = it { Some(all) } else { None })
    }

    pub(super) fn strings(&self, name: &str) -> Result<Option<&'a [String]>> {
        self.attribute(name, |it| if let Attribute::Strings(all) = it { Some(all) } else { None })
    }

    pub(super) fn tensor(&self, name: &str) -> Option<&'a Array> {
        match self.node.attributes.get(name)? {
            Attribute::Tensor(array) => Some(array),
            _ => None,
        }
    }

    pub(super) fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(single(name, self.ints(name)?)?.copied())
    }

    pub(super) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    /// An integer that must be there unless it has a default, and is at least one.
    pub(super) fn count(&self, name: &str, default: impl Into<Option<i64>>) -> Result<usize> {
        match self.optional_int(name)?.or(default.into()) {
            Some(count @ 1..=0x7fff_ffff) => Ok(count as usize),
            Some(other) => Err(invalid!("its {name} is {other}, but must be at least 1")),
            None => Err(invalid!("it has no {name}")),
        }
    }

    /// Whether an integer attribute is present and not zero.
    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    pub(super) fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(single(name, self.floats(name)?)?.map_or(default, |value| *value).into())
    }

    /// The value that a string attribute names among `choices`, of which the first is the default.
    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = single(name, self.strings(name)?)?.map_or(choices[0].0, |word| word);
        let found = choices.iter().find(|choice| choice.0 == word);
        found
            .map(|choice| choice.1)
            .ok_or_else(|| unsupported!("the {name} {word:?} is not supported"))
    }

    fn attribute<T>(
        &self,
        name: &str,
        pick: fn(&'a Attribute) -> Option<&'a Vec<T>>,
    ) -> Result<Option<&'a [T]>> {
        let Some(attribute) = self.node.attributes.get(name) else { return Ok(None) };
        let list = pick(attribute).ok_or_else(|| invalid!("its {name} has the wrong type"))?;
        require!(
            list.len() <= MAX_LIST_LEN,
            "its {name} has {} elements, and the limit is {MAX_LIST_LEN}",
            list.len()
        );
        Ok(Some(list))
    }
}

fn single<'a, T>(name: &str, list: Option<&'a [T]>) -> Result<Option<&'a T>> {
    require!(list.is_none_or(|list| list.len() == 1), "its {name} must be a single value");
    Ok(list.and_then(<[T]>::first))
}
