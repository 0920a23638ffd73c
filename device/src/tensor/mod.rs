//! Element types, the layout of elements in memory, and walks over their indices.

mod dtype;
mod view;
mod walk;

pub use dtype::DType;
pub use view::{Access, Dims, Geometry, MAX_RANK, Operand, TensorDesc, View, dims_of};
pub(crate) use walk::Walk;
