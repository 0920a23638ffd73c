//! The scope that records, and the step from its tasks to a graph.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use gpulanes_device::graph::{Replayer, ReplayerFamily};

use super::{Graph, Recorder};
use crate::devices::Core;
use crate::error::check_at_most;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{DType, Error, Layout, Scope, Tensor};

const MAX_JOINED_INPUTS: usize = 1 << 16;

/// A [`Scope`] whose tasks are recorded instead of run. See [`Scope::record`].
///
/// Dropping the recording discards its tasks.
#[derive(Debug)]
pub struct Recording(Scope);

/// Memory that several graphs take turns in using, such as those of one model for different shapes. See
/// [`Recording::share_arenas`]. Its clones are the same.
#[derive(Clone)]
pub struct SharedArenas {
    core: Arc<Core>,
    family: Arc<ReplayerFamily>,
}

impl fmt::Debug for SharedArenas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedArenas").finish_non_exhaustive()
    }
}

impl Scope {
    /// Returns arenas for graphs on this scope's device to share. They take no memory until a graph does.
    #[must_use]
    pub fn shared_arenas(&self) -> SharedArenas {
        SharedArenas { core: self.core.clone(), family: Arc::default() }
    }

    /// Starts a recording. Code that submits tasks to a scope records them when given this one.
    ///
    /// ```
    /// use gpulanes::{DType, Layout, Runtime};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let weights = rt.upload([1f32, 2.0, 3.0, 4.0], [2, 2])?;
    ///
    /// let recording = rt.record();
    /// let x = recording.input(DType::F32, [1, 2], Layout::RowMajor)?;
    /// let y = recording.gemm(&x, &weights).submit()?;
    /// let graph = recording.finish([&y]).submit()?;
    ///
    /// let outputs = rt.replay(&graph, [&rt.upload([1f32, 1.0], [1, 2])?]).submit()?;
    /// assert_eq!(outputs[0].read::<f32>().wait()?, [4.0, 6.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// A tensor that is made while recording exists only inside that recording. Any other tensor is
    /// *bound* by its address: each replay reads what it holds at that time, and writes it if a
    /// recorded task does. Calls of a bound tensor's own `read` and `ready` are not recorded, and
    /// see nothing of what recorded tasks write.
    ///
    /// An upload sends its data once, and each replay starts from that data. A read, a wait, a
    /// replay and a custom op that is not [`recordable`](crate::ops::CustomOp::recordable) are
    /// refused, and so are more than 16,384 tasks. After a refusal, the recording continues without
    /// that task.
    #[must_use]
    pub fn record(&self) -> Recording {
        Recording(Self {
            recorder: Some(Arc::new(Recorder::new(&self.core, false))),
            ..self.scope()
        })
    }

    /// Starts a recording that makes no graph, and only starts what its tasks will need: their plans,
    /// their tuning and the compilation of their kernels.
    ///
    /// A submit otherwise waits for its own plan, so a model's plans would be made one after another. Give
    /// the same code a dry run first, and they are all made at once on background threads.
    ///
    /// ```
    /// use gpulanes::{DType, Error, Layout, Recording, Runtime};
    ///
    /// # fn main() -> Result<(), Error> {
    /// let rt = Runtime::builder().build()?;
    /// let filter = rt.upload([1f32; 9], [1, 1, 3, 3])?;
    /// let network = |recording: &Recording| {
    ///     let x = recording.input(DType::F32, [1, 1, 8, 8], Layout::RowMajor)?;
    ///     recording.conv(&recording.conv(&x, &filter).submit()?, &filter).submit()
    /// };
    /// network(&rt.dry_run())?; // Returns at once.
    /// let recording = rt.record();
    /// let y = network(&recording)?;
    /// let graph = recording.finish([&y]).submit()?;
    /// # Ok(()) }
    /// ```
    ///
    /// Its tasks are checked as in any recording, but no submit waits and no upload sends anything.
    /// [`Recording::finish`] is refused.
    #[must_use]
    pub fn dry_run(&self) -> Recording {
        Recording(Self {
            recorder: Some(Arc::new(Recorder::new(&self.core, true))),
            ..self.scope()
        })
    }
}

impl Recording {
    /// Makes each task that is recorded from now on follow the one before. The graph then has no
    /// branches that overlap, needs less memory, and is cheaper to launch.
    #[must_use]
    pub fn single_chain(self) -> Self {
        self.recorder().keep_to_one_chain();
        self
    }

    /// Has each task from now on use a kernel that is loaded already, even if a faster one could be compiled. A
    /// model's graph for one more shape is then made without the compiler, unless no loaded kernel suits a task.
    ///
    /// It has no effect in deterministic mode, nor on a task that is tuned.
    #[must_use]
    pub fn prefer_loaded_kernels(self) -> Self {
        self.recorder().prefer_loaded_kernels();
        self
    }

    /// Has the graph keep its intermediates in `arenas`. The graphs that share those need one arena for each of
    /// their replays that overlap, and no arena is over half larger than the largest graph has needed.
    ///
    /// Until a graph has enough instances, its replays may wait on the device for those of the others.
    pub fn share_arenas(&self, arenas: &SharedArenas) -> Result<(), Error> {
        self.check_owns("share_arenas", "the memory", &arenas.core)?;
        self.recorder().join(&arenas.family);
        Ok(())
    }

    /// Declares the graph's next input. Each replay copies a tensor of this dtype and shape into it,
    /// and back again if a task writes it.
    pub fn input(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        layout: Layout,
    ) -> Result<Tensor, Error> {
        let geometry = layout.arrange("input", shape.as_ref())?;
        self.recorder().input(dtype, &geometry, |whole| Ok(vec![whole.clone()]))
    }

    /// Declares the graph's next `count` inputs as equal parts of one tensor of this `shape`, along its
    /// first axis. A replay copies each input straight into its part, so joining them takes no task.
    pub fn joined_inputs(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        layout: Layout,
        count: usize,
    ) -> Result<Tensor, Error> {
        const OP: &str = "joined_inputs";
        let shape = shape.as_ref();
        check_at_most(OP, "the number of inputs", count as u128, MAX_JOINED_INPUTS)?;
        let Some(extent) = shape.first().filter(|it| count > 0 && it.is_multiple_of(count)) else {
            let problem = format_args!("{shape:?} has no {count} equal parts along a first axis");
            return Err(Error::setting(OP, problem));
        };
        let parts = |whole: &Tensor| whole.split(0, vec![extent / count; count]);
        self.recorder().input(dtype, &layout.arrange(OP, shape)?, parts)
    }

    /// How many tasks it has so far, which is the index that the next gets in a
    /// [profile](Scope::profile).
    pub fn tasks(&self) -> usize {
        self.recorder().tasks()
    }

    /// Ends the recording. Each replay copies `outputs` to new tensors after its last task.
    pub fn finish<'a>(self, outputs: impl IntoIterator<Item = &'a Tensor>) -> Finish {
        let outputs: Vec<_> = outputs.into_iter().collect();
        Finish { graph: self.recorder().finish(&self.0, &outputs), scope: self.0.clone() }
    }

    fn recorder(&self) -> &Recorder {
        self.0.recorder.as_ref().expect("a recording's scope has one")
    }
}

impl Deref for Recording {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.0
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.recorder().discard();
    }
}

/// A recorded graph that has no instance yet. See [`Recording::finish`].
#[derive(Clone, Debug)]
#[must_use = "there is no graph until it is submitted"]
pub struct Finish {
    scope: Scope,
    graph: Result<Graph, Error>,
}

impl Finish {
    submit_methods!(Graph);
}

impl Work for Finish {
    type Output = Graph;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn replayer(&self) -> Option<&Replayer> {
        Some(&self.graph.as_ref().ok()?.0.replayer)
    }

    fn attempt(&mut self, caller: Caller) -> Result<Graph, AttemptError> {
        let graph = self.graph.clone()?;
        graph.0.replayer.replay_body(caller.requester(&self.scope), None)?;
        Ok(graph)
    }
}
