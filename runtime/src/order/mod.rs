//! Works out which task must follow which, from the memory that each reads and writes.
//!
//! A buffer's *frame* is the shape that it was made with, in the order of memory. A view's
//! [`Footprint`] is a few boxes in that frame, so slices that interleave in memory are still apart.
//! A buffer's [`History`] says who last wrote each box, and who may still be reading.
//!
//! There are two kinds of edge. One from a write to its reader carries errors. All others only order.

mod area;
mod footprint;
mod history;

pub(crate) use footprint::{Footprint, Frame};
pub(crate) use history::History;
