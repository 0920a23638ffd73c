//! Element types, the layout of elements in memory, and walks over their indices.

mod view;
mod walk;

pub use view::{Access, DType, Dims, Geometry, MAX_RANK, Operand, TensorDesc, View, dims_of};
pub(crate) use walk::Walk;
