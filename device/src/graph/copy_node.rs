//! The first and the last node of an instance's graph, which copy a replay's operands in and out.
//!
//! Each replay sets the addresses in these nodes, which takes a quarter of the time of a launch. Copies that
//! do not fit a node are launched beside the graph.

use super::capture::ExecutableGraph;
use crate::backend::{GpuLane, Op, Progress};
use crate::cpu::Host;
use crate::cuda::graph::Node;
use crate::error::DeviceError;
use crate::kernel::builtin::{CopyTable, ViewCopy};
use crate::tensor::Operand;

/// The op that is captured as a node for this many copies. It makes none until it is given them.
pub(super) struct Placeholder(pub(super) usize);

impl Op for Placeholder {
    fn name(&self) -> &str {
        "copy"
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        _: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: an empty table touches no memory.
        unsafe { lane.builtins().copy_all((&*lane).into(), &CopyTable::new(self.0)) }?;
        Ok(Progress::Issued)
    }

    fn is_single_stream(&self) -> bool {
        true
    }
}

pub(super) struct CopyNode {
    node: Node,
    copies: usize,
    /// The node's argument, or nothing if that is not known.
    current: Vec<u8>,
}

impl CopyNode {
    /// `nodes` are those that `placeholder` was captured as.
    pub(super) fn new(placeholder: &Placeholder, nodes: &[Node]) -> Result<Self, DeviceError> {
        let &[node] = nodes else {
            let problem = format!("the driver captured a kernel as {} nodes", nodes.len());
            return Err(DeviceError::Unsupported(problem));
        };
        Ok(Self { node, copies: placeholder.0, current: Vec::new() })
    }

    /// Has the next launch of `graph` make `copies`, and returns those that do not fit.
    ///
    /// # Safety
    /// This is a node of `graph`, and the lane's context is current.
    pub(super) unsafe fn set(
        &mut self,
        graph: &mut ExecutableGraph,
        lane: &GpuLane,
        copies: impl Iterator<Item = ViewCopy>,
    ) -> Result<Vec<ViewCopy>, DeviceError> {
        let mut table = CopyTable::new(self.copies);
        let rest = copies.filter(|copy| !table.push(copy)).collect();
        if table.bytes() != self.current {
            self.current.clear();
            // SAFETY: the caller meets this function's contract, and the table is like the placeholder's.
            unsafe { lane.builtins().set_copies(&mut graph.executable, self.node, &table) }?;
            self.current.extend(table.bytes());
        }
        Ok(rest)
    }
}

/// Launches `copies` on the lane's stream, several at a time.
///
/// # Safety
/// As for [`GpuLane::copy`], for each. No copy writes what another uses.
pub(super) unsafe fn enqueue(lane: &GpuLane, mut copies: &[ViewCopy]) -> Result<(), DeviceError> {
    while let [first, ..] = copies {
        let mut table = CopyTable::new(copies.len());
        let taken = copies.iter().take_while(|copy| table.push(copy)).count();
        // SAFETY: the caller meets this function's contract.
        unsafe {
            match taken {
                0 => lane.copy(&first.from, &first.to),
                _ => lane.builtins().copy_all(lane.into(), &table),
            }
        }?;
        copies = &copies[taken.max(1)..];
    }
    Ok(())
}
