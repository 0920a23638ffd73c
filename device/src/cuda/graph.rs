//! Owners of CUDA graphs, and stream capture into them.

use std::ffi::CStr;
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::{
    self, CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamUpdateCaptureDependencies_flags,
};
use parking_lot::ReentrantMutex;

use super::driver::{Context, Stream, driver};
use super::freed;
use crate::error::{DeviceError, guarded};

/// Runs `body` while no thread of this process captures.
///
/// A call that waits for the whole device breaks every capture in progress. Making or freeing a
/// library handle may, and so may freeing memory or a module.
pub(crate) fn between_captures<T>(body: impl FnOnce() -> T) -> T {
    static CAPTURING: ReentrantMutex<()> = ReentrantMutex::new(());
    let _alone = CAPTURING.lock();
    body()
}

/// Names a node for as long as its graph lives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Node(sys::CUgraphNode);

/// A graph under construction, on the thread on which its context is current.
pub(crate) struct Graph {
    /// Null once a capture has broken: the driver does not say whether that destroys the graph.
    raw: sys::CUgraph,
    context: Arc<Context>,
}

impl Graph {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: writes one handle.
        unsafe { driver!(cuGraphCreate(&mut raw, 0)) }?;
        Ok(Self { raw, context: context.clone() })
    }

    /// Adds what `body` enqueues on `stream`.
    ///
    /// A library's internal streams link all that they serve within one capture. Starting a capture
    /// takes the driver longer the larger the graph is.
    pub(crate) fn capture(
        &mut self,
        stream: &Stream,
        body: impl FnOnce(&Capture<'_>) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let (capture, stream) = (Capture(stream), stream.raw);
        // The libraries allocate and load kernels at a plan's first use, which other modes forbid.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        between_captures(|| {
            let (no_nodes, no_edges) = (ptr::null(), ptr::null());
            // SAFETY: the graph is ours, and the capture ends below whatever happens.
            unsafe {
                driver!(cuStreamBeginCaptureToGraph(stream, self.raw, no_nodes, no_edges, 0, mode))
            }?;
            let outcome = guarded(|| body(&capture));
            // SAFETY: the handle that it writes is the one that we hold.
            let ended = unsafe { driver!(cuStreamEndCapture(stream, &mut ptr::null_mut())) };
            if ended.is_err() {
                self.raw = ptr::null_mut();
            }
            outcome.and(ended)
        })
    }

    /// Its nodes, in the order in which they were added.
    pub(crate) fn nodes(&self) -> Result<Vec<Node>, DeviceError> {
        let mut count = 0;
        // SAFETY: without a list, it writes only the count.
        unsafe { driver!(cuGraphGetNodes(self.raw, ptr::null_mut(), &mut count)) }?;
        let mut nodes = vec![Node(ptr::null_mut()); count];
        if count > 0 {
            // SAFETY: it writes at most `count` handles.
            unsafe { driver!(cuGraphGetNodes(self.raw, nodes.as_mut_ptr().cast(), &mut count)) }?;
        }
        Ok(nodes)
    }

    /// What each node that does work runs: a kernel's name without its parameters, `memcpy` or `memset`.
    pub(crate) fn kernel_names(&self) -> Result<Vec<String>, DeviceError> {
        // SAFETY: the nodes are this graph's.
        let name = |node| unsafe { name_of(node) }.transpose();
        self.nodes()?.into_iter().filter_map(name).collect()
    }

    pub(crate) fn instantiate(self) -> Result<Executable, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: writes one handle, which does not need the graph afterwards.
        unsafe { driver!(cuGraphInstantiateWithFlags(&mut raw, self.raw, 0)) }?;
        Ok(Executable { raw, context: self.context.clone() })
    }
}

/// # Safety
/// The node's graph is alive, and so is the code of its kernels.
unsafe fn name_of(Node(node): Node) -> Result<Option<String>, DeviceError> {
    use sys::CUgraphNodeType as Type;
    let (mut kind, mut name) = (0, ptr::null());
    // SAFETY: the caller's promise. Each call writes one value, for which all zeros is a valid start.
    // A name lives as long as its kernel's code.
    let mangled = unsafe {
        driver!(cuGraphNodeGetType(node, &mut kind))?;
        match kind {
            _ if kind == Type::CU_GRAPH_NODE_TYPE_KERNEL as u32 => {}
            _ if kind == Type::CU_GRAPH_NODE_TYPE_MEMCPY as u32 => {
                return Ok(Some("memcpy".into()));
            }
            _ if kind == Type::CU_GRAPH_NODE_TYPE_MEMSET as u32 => {
                return Ok(Some("memset".into()));
            }
            _ => return Ok(None),
        }
        let mut parameters = std::mem::zeroed();
        driver!(cuGraphKernelNodeGetParams_v2(node, &mut parameters))?;
        match parameters.func.is_null() {
            true => driver!(cuKernelGetName(&mut name, parameters.kern)),
            false => driver!(cuFuncGetName(&mut name, parameters.func)),
        }?;
        CStr::from_ptr(name).to_string_lossy()
    };
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = cpp_demangle::Symbol::new(mangled.as_bytes()).ok();
    let demangled = symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok());
    Ok(Some(demangled.unwrap_or_else(|| mangled.to_string())))
}

/// A stream that is capturing.
pub(crate) struct Capture<'a>(&'a Stream);

impl Capture<'_> {
    /// Adds what `enqueue` puts on the stream, behind the graph's distinct nodes `after` and no
    /// others. Returns the nodes that follow all of that.
    pub(crate) fn add(
        &self,
        after: &mut [Node],
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<Vec<Node>, DeviceError> {
        let (stream, count) = (self.0.raw, after.len());
        let after = if after.is_empty() { ptr::null_mut() } else { after.as_mut_ptr().cast() };
        let replace = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        // SAFETY: it reads `count` handles, which name nodes of the graph being captured.
        unsafe {
            driver!(cuStreamUpdateCaptureDependencies_v2(
                stream,
                after,
                ptr::null(),
                count,
                replace as u32
            ))
        }?;
        guarded(enqueue).and_then(|()| ends_of(stream))
    }
}

/// What the next work on a capturing stream would follow.
fn ends_of(stream: sys::CUstream) -> Result<Vec<Node>, DeviceError> {
    let mut status = 0;
    let (mut nodes, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
    // SAFETY: it points `nodes` at `count` handles, which last until the next call on the stream.
    unsafe {
        driver!(cuStreamGetCaptureInfo_v3(
            stream,
            &mut status,
            ptr::null_mut(),
            ptr::null_mut(),
            &mut nodes,
            &mut edges,
            &mut count
        ))?;
        let active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
        Ok(match active && count > 0 {
            true => slice::from_raw_parts(nodes.cast(), count).to_vec(),
            false => Vec::new(),
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it is ours, and no stream captures into it.
            freed(unsafe { driver!(cuGraphDestroy(self.raw)) });
        }
    }
}

/// A graph that can be launched.
pub(crate) struct Executable {
    raw: sys::CUgraphExec,
    context: Arc<Context>,
}

// SAFETY: it may change threads as long as one uses it at a time, and it is not `Sync`.
unsafe impl Send for Executable {}

impl Executable {
    /// # Safety
    /// The graph's work may use the memory, code and data that it names until it has finished.
    pub(crate) unsafe fn launch(&self, stream: &Stream) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuGraphLaunch(self.raw, stream.raw)) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets a launch in flight finish.
        freed(self.context.with(|| unsafe { driver!(cuGraphExecDestroy(self.raw)) }));
    }
}
