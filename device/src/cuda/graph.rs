//! Owners of CUDA graphs, and stream capture into them.

use std::ffi::CStr;
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::{
    self, CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamUpdateCaptureDependencies_flags,
};
use parking_lot::ReentrantMutex;

use super::driver::{Context, Stream, driver};
use super::warn_if_not_freed;
use crate::error::{DeviceError, catch_panic};

/// Runs `body` while no thread of this process captures.
///
/// A call that waits for the whole device invalidates every capture in progress. Creating or
/// freeing a library handle may wait in that way, and so may freeing memory or a module.
pub(crate) fn between_captures<T>(body: impl FnOnce() -> T) -> T {
    static CAPTURING: ReentrantMutex<()> = ReentrantMutex::new(());
    let _guard = CAPTURING.lock();
    body()
}

/// Runs `body` on a caller's thread, which may be capturing a stream of its own. The driver would otherwise
/// refuse some of the calls in `body`, and spoil that capture.
pub(crate) fn outside_own_capture(body: impl FnOnce()) -> Result<(), DeviceError> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
    // SAFETY: the call swaps the thread's mode with `mode`, which holds a valid one both times.
    let mut swap = || unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    swap()?;
    body();
    swap()
}

/// A handle on a node, which is valid for as long as its graph lives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Node(pub(super) sys::CUgraphNode);

// SAFETY: a handle does nothing by itself, and every call that takes one needs its graph too.
unsafe impl Send for Node {}

/// A graph under construction. It stays on a thread on which its context is current.
pub(crate) struct Graph {
    /// This becomes null if a capture fails, because the driver does not say whether that destroys
    /// the graph.
    raw: sys::CUgraph,
    context: Arc<Context>,
}

impl Graph {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { driver!(cuGraphCreate(&mut raw, 0)) }?;
        Ok(Self { raw, context: context.clone() })
    }

    /// Adds the work that `body` enqueues on `stream` to the graph.
    ///
    /// Within one capture, a library's internal streams add dependencies between all the calls that
    /// use them. The larger the graph is, the longer the driver takes to start a capture.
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
            // SAFETY: `self` owns the graph, and the capture is ended below whatever happens.
            unsafe {
                driver!(cuStreamBeginCaptureToGraph(stream, self.raw, no_nodes, no_edges, 0, mode))
            }?;
            let outcome = catch_panic(|| body(&capture));
            // SAFETY: the call writes one handle, which is the graph that `self` already owns.
            let ended = unsafe { driver!(cuStreamEndCapture(stream, &mut ptr::null_mut())) };
            if ended.is_err() {
                self.raw = ptr::null_mut();
            }
            outcome.and(ended)
        })
    }

    /// Returns the nodes in the order in which they were added.
    pub(crate) fn nodes(&self) -> Result<Vec<Node>, DeviceError> {
        let mut count = 0;
        // SAFETY: without a list, the call writes only the count.
        unsafe { driver!(cuGraphGetNodes(self.raw, ptr::null_mut(), &mut count)) }?;
        let mut nodes = vec![Node(ptr::null_mut()); count];
        if count > 0 {
            // SAFETY: the call writes at most `count` handles.
            unsafe { driver!(cuGraphGetNodes(self.raw, nodes.as_mut_ptr().cast(), &mut count)) }?;
        }
        Ok(nodes)
    }

    /// Names the work of each node that does any: a kernel's name without its parameters, `memcpy`
    /// or `memset`.
    pub(crate) fn kernel_names(&self) -> Result<Vec<String>, DeviceError> {
        // SAFETY: the nodes are this graph's.
        let name = |node| unsafe { name_of(node) }.transpose();
        self.nodes()?.into_iter().filter_map(name).collect()
    }

    pub(crate) fn instantiate(self) -> Result<Executable, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { driver!(cuGraphInstantiateWithFlags(&mut raw, self.raw, 0)) }?;
        Ok(Executable { raw, context: self.context.clone(), source: Some(self) })
    }
}

/// # Safety
/// The node's graph is alive, and so is the code of its kernels.
unsafe fn name_of(Node(node): Node) -> Result<Option<String>, DeviceError> {
    use sys::CUgraphNodeType as Type;
    let (mut kind, mut name) = (0, ptr::null());
    // SAFETY: the caller meets this function's contract. Each call writes one value, for which all
    // zeros is a valid start. A name lives as long as its kernel's code.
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
    /// Adds the work that `enqueue` puts on the stream, so that it depends on exactly the nodes in
    /// `after`, which must be distinct. Returns the nodes that later work must depend on to follow
    /// it.
    pub(crate) fn add(
        &self,
        after: &mut [Node],
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<Vec<Node>, DeviceError> {
        let (stream, count) = (self.0.raw, after.len());
        let after = if after.is_empty() { ptr::null_mut() } else { after.as_mut_ptr().cast() };
        let replace = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        // SAFETY: the call reads `count` handles, which name nodes of the graph being captured.
        unsafe {
            driver!(cuStreamUpdateCaptureDependencies_v2(
                stream,
                after,
                ptr::null(),
                count,
                replace as u32
            ))
        }?;
        catch_panic(enqueue).and_then(|()| capture_dependencies(stream))
    }
}

/// Returns the nodes that the next work on a capturing stream would depend on.
fn capture_dependencies(stream: sys::CUstream) -> Result<Vec<Node>, DeviceError> {
    let mut status = 0;
    let (mut nodes, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
    // SAFETY: the call points `nodes` at `count` handles, which last until the next call on the
    // stream.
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
            // SAFETY: `self` owns the graph, and no stream is capturing into it.
            warn_if_not_freed(unsafe { driver!(cuGraphDestroy(self.raw)) });
        }
    }
}

/// A graph that can be launched.
pub(crate) struct Executable {
    pub(super) raw: sys::CUgraphExec,
    context: Arc<Context>,
    /// Its nodes name those of this graph. It is `None` only while this is being dropped.
    source: Option<Graph>,
}

// SAFETY: a graph may move between threads as long as only one uses it at a time, and this type is not
// `Sync`. It makes the context current to free its source.
unsafe impl Send for Executable {}

impl Executable {
    /// # Safety
    /// The graph's work may use the memory, code and data that it names until it has finished.
    pub(crate) unsafe fn launch(&self, stream: &Stream) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { driver!(cuGraphLaunch(self.raw, stream.raw)) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let source = self.source.take();
        warn_if_not_freed(self.context.with(|| {
            let _source = source;
            // SAFETY: `self` owns the executable graph, and the driver lets a launch in flight finish.
            unsafe { driver!(cuGraphExecDestroy(self.raw)) }
        }));
    }
}
