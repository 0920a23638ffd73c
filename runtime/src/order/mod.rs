//! Works out which task must follow which, from the memory that each reads and writes.
//!
//! A buffer's *frame* is the shape that it was made with, with the axes in memory order. A *box* is
//! a range of indices along each axis of the frame. A view's [`Footprint`] is a few boxes, so two
//! slices that interleave in memory, such as two channels of an NHWC image, do not conflict. A
//! buffer's [`History`] says which task last wrote each box, and which tasks may still be reading
//! it.
//!
//! There are two kinds of edge between tasks. An edge from a write to its reader passes errors on.
//! All other edges only set the order.

mod area;
mod footprint;
mod history;

pub(crate) use footprint::{Footprint, Frame};
pub(crate) use history::History;
