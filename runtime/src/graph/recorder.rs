//! Collects a recording's tasks, their edges, and the memory that they use.
#![allow(unsafe_code, reason = "guarantees that recorded tasks' operands and edges are right")]

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpulanes_device::graph::{
    Argument, InstancePolicy, MAX_STEPS, OperandCopy, Program, Region, ReplayerFamily, Script, Step,
};
use gpulanes_device::plan::KernelChoice;
use gpulanes_device::{Access, DType, Geometry};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::{Graph, Inner, replay};
use crate::devices::Core;
use crate::error::check_at_most;
use crate::order::RecordedHistory;
use crate::submit::{Body, Given, Slot};
use crate::tensor::Memory;
use crate::{Error, Layout, Scope, Tensor};

/// What the recorded tasks do with one buffer.
struct Usage {
    /// The first view of the buffer that was used.
    tensor: Tensor,
    history: RecordedHistory,
    writes: u64,
    /// Whether the buffer is bound or an input, and so may hold data before the first task.
    comes_from_outside: bool,
}

impl Usage {
    /// What the tasks together do with `tensor`, which is the whole buffer.
    fn access_to_all(&mut self) -> Access {
        match self.writes > 0 {
            false => Access::Read,
            true => {
                if self.history.overwrites_all() {
                    Access::Overwrite
                } else {
                    Access::Update
                }
            }
        }
    }
}

#[derive(Default)]
struct State {
    script: Script,
    inputs: Vec<Tensor>,
    is_one_chain: bool,
    kernel_choice: KernelChoice,
    family: Arc<ReplayerFamily>,
    usages: Vec<Usage>,
    /// The index of each buffer's usage, by the address of the buffer that the usage keeps alive.
    by_buffer: HashMap<usize, usize>,
}

impl State {
    fn usage(&mut self, tensor: &Tensor) -> &mut Usage {
        let index = *self
            .by_buffer
            .entry(Arc::as_ptr(&tensor.0.buffer).addr())
            .or_insert(self.usages.len());
        if index == self.usages.len() {
            self.usages.push(Usage {
                tensor: tensor.clone(),
                history: RecordedHistory::new(tensor.0.buffer.len),
                writes: 0,
                comes_from_outside: !tensor.is_recorded(),
            });
        }
        &mut self.usages[index]
    }

    /// Fails if the access reads elements that are certain to be unwritten. For a buffer from
    /// outside the recording, that can be checked only at a replay.
    fn find_edges(
        &mut self,
        tensor: &Tensor,
        access: Access,
        after: &mut Vec<usize>,
    ) -> Result<(), ()> {
        let (usage, footprint) = (self.usage(tensor), &tensor.0.footprint);
        usage.history.find_edges(footprint, access, after);
        let needs_writer = access != Access::Overwrite && !usage.comes_from_outside;
        if needs_writer && !usage.history.is_written(footprint) { Err(()) } else { Ok(()) }
    }

    fn add_access(&mut self, tensor: &Tensor, access: Access, step: usize) {
        let usage = self.usage(tensor);
        usage.history.add(&tensor.0.footprint, access, step);
        if access != Access::Read {
            usage.writes += 1;
            // A bound tensor keeps its version, because nothing writes it until a replay.
            tensor.0.buffer.version.fetch_add(tensor.is_recorded().into(), Ordering::Release);
        }
    }
}

pub(crate) struct Recorder {
    pub(crate) id: u64,
    /// Its tasks have placeholders for plans, so it must never become a graph.
    pub(crate) is_dry_run: bool,
    core: Arc<Core>,
    /// `None` once the recording has ended.
    state: Mutex<Option<State>>,
}

impl Recorder {
    pub(super) fn new(core: &Arc<Core>, is_dry_run: bool) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            is_dry_run,
            core: core.clone(),
            state: Mutex::new(Some(State {
                is_one_chain: core.device.config().serial,
                ..State::default()
            })),
        }
    }

    pub(super) fn keep_to_one_chain(&self) {
        self.state.lock().iter_mut().for_each(|state| state.is_one_chain = true);
    }

    /// Which kernels are loaded depends on the past, so deterministic mode takes no notice of them.
    pub(super) fn prefer_loaded_kernels(&self) {
        if let Some(state) =
            self.state.lock().as_mut().filter(|_| !self.core.numerics.deterministic)
        {
            state.kernel_choice = KernelChoice::Loaded;
        }
    }

    pub(crate) fn kernel_choice(&self) -> KernelChoice {
        self.state.lock().as_ref().map(|state| state.kernel_choice).unwrap_or_default()
    }

    /// `family` must be on the recording's device.
    pub(super) fn join(&self, family: &Arc<ReplayerFamily>) {
        self.state.lock().iter_mut().for_each(|state| state.family = family.clone());
    }

    pub(super) fn tasks(&self) -> usize {
        self.state.lock().as_ref().map_or(0, |state| state.script.steps.len())
    }

    pub(crate) fn empty(&self, dtype: DType, geometry: &Geometry) -> Result<Tensor, Error> {
        Ok(self.new_tensor(&mut *self.open("empty")?, dtype, geometry))
    }

    /// Makes a tensor whose `parts`, which cover it, are the next inputs.
    pub(super) fn input(
        &self,
        dtype: DType,
        geometry: &Geometry,
        parts: impl FnOnce(&Tensor) -> Result<Vec<Tensor>, Error>,
    ) -> Result<Tensor, Error> {
        let state = &mut *self.open("input")?;
        let tensor = self.new_tensor(state, dtype, geometry);
        state.inputs.extend(parts(&tensor)?);
        state.usage(&tensor).comes_from_outside = true;
        Ok(tensor)
    }

    /// How many of the tasks so far write `tensor`'s buffer.
    pub(crate) fn writes(&self, tensor: &Tensor) -> u64 {
        let state = self.state.lock();
        let usage = state.as_ref().and_then(|state| {
            Some(&state.usages[*state.by_buffer.get(&Arc::as_ptr(&tensor.0.buffer).addr())?])
        });
        usage.map_or(0, |usage| usage.writes)
    }

    /// Adds a task whose operands have been checked and returns its new tensors, or changes nothing.
    pub(crate) fn record(
        &self,
        op: &str,
        slots: &[Slot<'_>],
        body: Body,
        location: &'static Location<'static>,
    ) -> Result<SmallVec<[Tensor; 3]>, Error> {
        if let Some(remedy) = body.unrecordable {
            return Err(Error::recording(op, format_args!("it cannot be recorded; {remedy}")));
        }
        let state = &mut *self.open(op)?;
        let step = state.script.steps.len();
        check_at_most(op, "the number of recorded tasks", step as u128 + 1, MAX_STEPS)?;
        let mut after = Vec::from_iter(step.checked_sub(1).filter(|_| state.is_one_chain));
        for slot in slots {
            if let Slot::Given(Given { name, tensor, access, .. }) = slot {
                state
                    .find_edges(tensor, *access, &mut after)
                    .map_err(|()| Error::never_written(op, name))?;
            }
        }

        let (mut arguments, mut new_tensors) = (Vec::new(), SmallVec::new());
        for slot in slots {
            let (tensor, access, fresh) = match *slot {
                Slot::Given(Given { tensor, access, .. }) => (tensor.clone(), access, false),
                Slot::New(dtype, geometry) => {
                    (self.new_tensor(state, dtype, geometry), Access::Overwrite, true)
                }
            };
            state.add_access(&tensor, access, step);
            arguments.push(Argument { region: region_of(&tensor), access, fresh });
            new_tensors.extend(fresh.then_some(tensor));
        }
        arguments.extend(state.script.add_scratch(body.scratch));
        let Body { op, cost, exclusive, .. } = body;
        state.script.steps.push(Step { op, arguments, after, cost, exclusive, location });
        Ok(new_tensors)
    }

    /// Ends the recording and makes its graph. `scope` must be the recording's scope.
    pub(super) fn finish(&self, scope: &Scope, outputs: &[&Tensor]) -> Result<Graph, Error> {
        const OP: &str = "finish";
        let mut state = self.state.lock().take().expect("only a recording's end takes it");
        if self.is_dry_run {
            return Err(Error::recording(OP, "a dry run makes no graph; record its tasks again"));
        }
        let mut inputs = Vec::new();
        for (operand, input) in std::mem::take(&mut state.inputs).iter().enumerate() {
            let (copy, access) = (
                OperandCopy { operand, region: region_of(input) },
                state.usage(input).access_to_all(),
            );
            state.script.inputs.extend((access != Access::Overwrite).then_some(copy));
            state.script.outputs.extend((access != Access::Read).then_some(copy));
            inputs.push((input.dtype(), *input.geometry(), access));
        }
        for (index, &output) in outputs.iter().enumerate() {
            let name = format_args!("output {index}");
            scope.check_usable(OP, name, output)?;
            state
                .find_edges(output, Access::Read, &mut Vec::new())
                .map_err(|()| Error::never_written(OP, name))?;
            state.add_access(output, Access::Read, state.script.steps.len());
            state
                .script
                .outputs
                .push(OperandCopy { operand: inputs.len() + index, region: region_of(output) });
        }

        let mut bound = Vec::new();
        for Usage { tensor, history, .. } in
            state.usages.into_iter().filter(|usage| !usage.tensor.is_recorded())
        {
            for (views, access) in
                [(history.inherited(), Access::Read), (history.written(), Access::Overwrite)]
            {
                let bind = |(offset, geometry)| (tensor.view_of_buffer(offset, geometry), access);
                bound.extend(views.into_iter().map(bind));
            }
        }
        // Replays that write the same memory run one after another, so one instance is enough.
        let overlap =
            if bound.iter().all(|(_, access)| *access == Access::Read) { usize::MAX } else { 1 };
        // SAFETY: each step's builder checked its operands, and every use of a buffer went through
        // that buffer's history. A replay declares `bound`, which covers all that has a real address.
        let replayer = unsafe {
            self.core.device.replayers().add(
                &self.core.device,
                state.family,
                replay::OP,
                Program::new(state.script),
                InstancePolicy::Required,
                overlap,
            )
        };
        let outputs = outputs
            .iter()
            .map(|output| (output.dtype(), without_gaps(output.geometry())))
            .collect();
        Ok(Graph(Arc::new(Inner { core: self.core.clone(), replayer, inputs, outputs, bound })))
    }

    pub(super) fn discard(&self) {
        // The ops' destructors run after the lock is released.
        let state = self.state.lock().take();
        drop(state);
    }

    fn open(&self, op: &str) -> Result<MappedMutexGuard<'_, State>, Error> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| Error::recording(op, "this scope's recording has ended"))
    }

    fn new_tensor(&self, state: &mut State, dtype: DType, geometry: &Geometry) -> Tensor {
        let index = state.script.add_buffer(geometry.len() * dtype.size());
        Tensor::new(
            &self.core,
            Memory::Recorded { recording: self.id, index },
            dtype,
            geometry,
            None,
        )
    }
}

fn region_of(tensor: &Tensor) -> Region {
    let buffer = match tensor.0.buffer.memory {
        Memory::Pool(_) | Memory::Imported { .. } => None,
        Memory::Recorded { index, .. } => Some(index),
    };
    Region { buffer, view: tensor.0.view }
}

fn without_gaps(geometry: &Geometry) -> Geometry {
    match geometry.is_dense() {
        true => *geometry,
        false => {
            Geometry::packed_as(&geometry.dims, Layout::following(geometry) == Layout::ChannelsLast)
        }
    }
}
