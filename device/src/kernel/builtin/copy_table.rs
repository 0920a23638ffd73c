//! The parameter of the kernel that makes several copies in one launch. `copy_table.cu` has the same structs.

use bytemuck::{Pod, Zeroable};

use super::axes::{Axes, BATCH, PACKET, RESIDENT_THREADS, SmallAxes, THREADS};
use crate::tensor::{View, Walk};

/// The driver's time for a launch grows with the size of its parameters, so there is a kernel for a few
/// rows, and one for as many as fit.
pub(super) const CAPACITIES: [usize; 2] = [8, MAX_ROWS];
const MAX_ROWS: usize = 144;
/// The copies of one table that are not flat may have this many different layouts.
pub(super) const LAYOUTS: usize = 3;

/// One copy between views of one shape and dtype.
#[derive(Clone, Copy)]
pub(crate) struct ViewCopy {
    pub(crate) from: View,
    pub(crate) to: View,
    /// The source is in the host's memory, so it is read in order and the writes are scattered.
    pub(crate) is_from_host: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    to: usize,
    from: usize,
    words: u32,
    end_block: u16,
    word_bytes: u8,
    layout: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    row_count: u32,
    layouts: [SmallAxes; LAYOUTS],
    rows: [Row; MAX_ROWS],
}

/// Copies that may run at the same time.
pub(crate) struct CopyTable {
    parameter: Parameter,
    layouts: Vec<Axes<2>>,
    /// How many copies the table is made for, at most.
    copies: usize,
}

impl CopyTable {
    /// An empty table for this many `copies`, or for as many of them as fit. Tables for equal numbers use the
    /// same kernel.
    pub(crate) fn new(copies: usize) -> Self {
        let copies = copies.clamp(1, MAX_ROWS);
        Self { parameter: Parameter::zeroed(), layouts: Vec::new(), copies }
    }

    /// Adds `copy`, and returns false if the table has no room for it. An empty table has room for any copy
    /// whose offsets fit 31 bits.
    pub(crate) fn push(&mut self, ViewCopy { from, to, is_from_host }: &ViewCopy) -> bool {
        let index = self.parameter.row_count as usize;
        if to.geometry.is_empty() || index == self.copies {
            return to.geometry.is_empty();
        }
        let mut axes = match is_from_host {
            true => Axes::new(&Walk::logical([&to.geometry, &from.geometry])),
            false => Axes::new(&Walk::physical([&to.geometry, &from.geometry])),
        };
        let in_packets = axes.pack([to.address, from.address], to.dtype);
        let Some(layout) = self.layout(&axes) else { return false };
        let words = axes.count();
        let threads = words.div_ceil(BATCH).max(words.min(RESIDENT_THREADS / self.copies));
        let blocks = threads.div_ceil(THREADS).min(usize::from(u16::MAX) / self.copies);
        self.parameter.rows[index] = Row {
            to: to.address,
            from: from.address,
            words: words as u32,
            end_block: (self.used_blocks() + blocks) as u16,
            word_bytes: if in_packets { PACKET } else { to.dtype.size() } as u8,
            layout: layout as u8,
        };
        self.parameter.row_count += 1;
        true
    }

    /// Returns a row's number for these `axes`, and adds them if they are new.
    fn layout(&mut self, axes: &Axes<2>) -> Option<usize> {
        if axes.is_flat() {
            return (axes.count() <= i32::MAX as usize).then_some(LAYOUTS);
        }
        self.layouts.iter().position(|known| known == axes).or_else(|| {
            *self.parameter.layouts.get_mut(self.layouts.len())? = SmallAxes::new(axes)?;
            self.layouts.push(axes.clone());
            Some(self.layouts.len() - 1)
        })
    }

    fn used_blocks(&self) -> usize {
        let rows = &self.parameter.rows[..self.parameter.row_count as usize];
        rows.last().map_or(0, |row| row.end_block.into())
    }

    /// Even an empty table has a block, because a graph's node cannot do without.
    pub(super) fn blocks(&self) -> usize {
        self.used_blocks().max(1)
    }

    /// The number of rows that the table's kernel takes.
    pub(super) fn capacity(&self) -> usize {
        CAPACITIES[usize::from(self.copies > CAPACITIES[0])]
    }

    /// The kernel's argument.
    pub(crate) fn bytes(&self) -> &[u8] {
        let unused = (MAX_ROWS - self.capacity()) * size_of::<Row>();
        &bytemuck::bytes_of(&self.parameter)[..size_of::<Parameter>() - unused]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{DType, Geometry};

    fn to_channels_last(dims: &[usize]) -> ViewCopy {
        let view = |geometry| View { address: 256, dtype: DType::F16, geometry };
        let (from, to) = (view(Geometry::contiguous(dims)), view(Geometry::channels_last(dims)));
        ViewCopy { from, to, is_from_host: false }
    }

    #[test]
    fn a_table_takes_copies_until_it_runs_out_of_rows_or_layouts() {
        let mut table = CopyTable::new(6);
        let widths = [2, 3, 4, 5, 2, 0, 1, 1, 1];
        let taken = widths.map(|width| table.push(&to_channels_last(&[1, 3, 1, width])));
        assert_eq!(taken, [true, true, true, false, true, true, true, true, false]);
        assert_eq!((table.blocks(), table.bytes().len()), (6, 688));
    }

    #[test]
    fn the_largest_table_fits_a_launch_and_a_huge_copy_fits_no_table() {
        let mut table = CopyTable::new(1000);
        assert!(!table.push(&to_channels_last(&[1, 3, 1 << 15, 1 << 15])));
        assert!(!table.push(&to_channels_last(&[1, 1, 1 << 17, 1 << 17])));
        assert!((0..MAX_ROWS).all(|_| table.push(&to_channels_last(&[1, 3, 1 << 14, 1 << 15]))));
        assert!(table.bytes().len() <= 4096 && table.blocks() == 65_535 / MAX_ROWS * MAX_ROWS);
    }
}
