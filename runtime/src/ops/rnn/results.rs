//! The three results of a pass: the sequences, a hidden state and a cell state.

use gpulanes_device::ops::rnn::{Rnn, Role};
use gpulanes_device::{Access, DType, Geometry};

use crate::ops::target::Target;
use crate::submit::TaskSpec;
use crate::{Error, Tensor};

#[derive(Clone, Debug)]
pub(super) struct Results {
    /// The target of each result, or `None` if it is skipped.
    pub(super) targets: [Option<Target>; 3],
    /// The role whose shape each result has.
    roles: [Role; 3],
    /// The names for error messages, indexed by role.
    names: &'static [&'static str; 7],
}

/// The dtype and geometries that new tensors for the results would have.
pub(super) struct Shapes(DType, [Geometry; 3]);

impl Results {
    /// The default targets: a new tensor for the sequences, and no states.
    pub(super) fn new(roles: [Role; 3], names: &'static [&'static str; 7]) -> Self {
        Self { targets: [Some(Target::default()), None, None], roles, names }
    }

    /// Checks the given tensors.
    pub(super) fn resolve(&self, op: &str, rnn: &Rnn) -> Result<Shapes, Error> {
        for (target, role) in self.targets.iter().zip(self.roles) {
            if let Some(Target { given: Some(given), .. }) = target {
                given.expect(op, self.names[role as usize], rnn.dtype, &rnn.dims(role))?;
            }
        }
        Ok(Shapes(rnn.dtype, self.roles.map(|role| Geometry::contiguous(&rnn.dims(role)))))
    }

    pub(super) fn declare<'a>(&'a self, spec: &mut TaskSpec<'a>, shapes: &'a Shapes) {
        for ((target, role), geometry) in self.targets.iter().zip(self.roles).zip(&shapes.1) {
            match target {
                Some(Target { given: Some(given), accumulate, .. }) => {
                    let access = if *accumulate { Access::Update } else { Access::Overwrite };
                    spec.uses(self.names[role as usize], given, access);
                }
                Some(_) => spec.creates(shapes.0, geometry),
                None => {}
            }
        }
    }

    /// Each result that is not skipped: the given tensor, or the next of the task's `new` ones.
    pub(super) fn collect(&self, new: &mut impl Iterator<Item = Tensor>) -> [Option<Tensor>; 3] {
        self.targets.each_ref().map(|target| target.as_ref()?.given.clone().or_else(|| new.next()))
    }
}
