//! Works out which task must follow which, from the memory that each reads and writes.
//!
//! A view's [`Footprint`] is exactly the elements that it reaches, as an *area*: a first offset with
//! extents and strides. So two slices that interleave in memory, such as two channels of an NHWC
//! image, do not conflict, and a slice costs the same however many gaps it has. A buffer's
//! [`History`] says which task last wrote each element, and which tasks may still be reading it. A
//! recording keeps a [`RecordedHistory`] instead.
//!
//! There are two kinds of edge between tasks. An edge from a write to its reader passes errors on.
//! All other edges only set the order.

mod area;
mod footprint;
mod history;
mod home;
mod index;
mod map;
mod outcome;
mod reads;
mod recorded;
#[cfg(test)]
mod tests;
mod union;
mod writer;
mod writes;

pub(crate) use footprint::Footprint;
pub(crate) use history::{EdgeError, History};
pub(crate) use recorded::RecordedHistory;
pub(crate) use writer::Writer;
