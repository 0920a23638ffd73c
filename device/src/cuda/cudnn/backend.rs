//! cuDNN's backend API: descriptors that are created, given attributes, and finalised.
//!
//! Enumerations are read as plain integers, because a newer cuDNN has values that no binding knows.

use std::{fmt, ptr};

pub(crate) use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind,
};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeType_t as Type, cudnnBackendHeurMode_t, cudnnConvolutionMode_t,
    cudnnDataType_t, cudnnHandle_t, cudnnPointwiseMode_t,
};

use super::{Api, Descriptor, Handle, Raw, cudnn};
use crate::error::DeviceError;

/// No list of values that is read here is longer than this.
const MAX_VALUES: usize = 64;

/// A type that an attribute can hold.
///
/// # Safety
/// The type must have the layout of the C type that `TYPE` stands for.
pub(crate) unsafe trait Value: Copy {
    const TYPE: Type;
}

/// An address on the device.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Address(pub(super) usize);

/// A reference to a backend descriptor, which must outlive any descriptor that it is set on.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct DescriptorRef(Raw);

macro_rules! enumerations {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(crate) u32);
    )*};
}
enumerations!(NumericalNote, BehaviorNote, KnobType);

macro_rules! values {
    ($($rust:ty => $c:ident,)*) => {$(
        // SAFETY: the pairs below are those of cuDNN's header.
        unsafe impl Value for $rust {
            const TYPE: Type = Type::$c;
        }
    )*};
}
values! {
    bool => CUDNN_TYPE_BOOLEAN,
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    f64 => CUDNN_TYPE_DOUBLE,
    Address => CUDNN_TYPE_VOID_PTR,
    DescriptorRef => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    NumericalNote => CUDNN_TYPE_NUMERICAL_NOTE,
    BehaviorNote => CUDNN_TYPE_BEHAVIOR_NOTE,
    KnobType => CUDNN_TYPE_KNOB_TYPE,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

impl Descriptor {
    pub(crate) fn backend(api: &'static Api, kind: Kind) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one descriptor.
        unsafe { cudnn!(api, cudnnBackendCreateDescriptor(kind, &mut raw)) }?;
        let destroy = api.cudnnBackendDestroyDescriptor;
        Ok(Self { raw, api, destroy })
    }

    pub(crate) fn reference(&self) -> DescriptorRef {
        DescriptorRef(self.raw)
    }

    pub(crate) fn set<T: Value>(self, name: Name, values: &[T]) -> Result<Self, DeviceError> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: cuDNN checks the type against the attribute, and copies `count` values.
        unsafe {
            cudnn!(self.api, cudnnBackendSetAttribute(self.raw, name, T::TYPE, count, values))
        }?;
        Ok(self)
    }

    pub(crate) fn finalize(self) -> Result<Self, DeviceError> {
        // SAFETY: the descriptor is alive, and so are those that it refers to.
        unsafe { cudnn!(self.api, cudnnBackendFinalize(self.raw)) }?;
        Ok(self)
    }

    fn get<T: Value + Default>(&self, name: Name) -> Result<T, DeviceError> {
        let mut value = [T::default()];
        self.fill(name, &mut value)?;
        Ok(value[0])
    }

    fn list<T: Value + Default>(&self, name: Name) -> Result<Vec<T>, DeviceError> {
        let mut values = vec![T::default(); MAX_VALUES];
        let count = self.fill(name, &mut values)?;
        values.truncate(count);
        Ok(values)
    }

    /// Reads an attribute that holds up to `max` descriptors. cuDNN requires the caller to create
    /// them first.
    fn children(&self, name: Name, kind: Kind, max: usize) -> Result<Vec<Self>, DeviceError> {
        let children = (0..max).map(|_| Self::backend(self.api, kind));
        let mut children = children.collect::<Result<Vec<_>, _>>()?;
        let mut raw: Vec<_> = children.iter().map(Self::reference).collect();
        children.truncate(self.fill(name, &mut raw)?);
        Ok(children)
    }

    fn fill<T: Value>(&self, name: Name, values: &mut [T]) -> Result<usize, DeviceError> {
        let (api, capacity, mut count) = (self.api, values.len() as i64, 0);
        let start = values.as_mut_ptr().cast();
        // SAFETY: cuDNN checks the type against the attribute, and writes at most `capacity` values.
        unsafe {
            cudnn!(
                api,
                cudnnBackendGetAttribute(self.raw, name, T::TYPE, capacity, &mut count, start)
            )
        }?;
        Ok(count.clamp(0, capacity) as usize)
    }
}

/// Owns descriptors that refer to each other. It frees them in reverse order, so each is freed
/// before those that it refers to.
#[derive(Default)]
pub(crate) struct DescriptorList(Vec<Descriptor>);

impl DescriptorList {
    /// Finalises `descriptor` and adds it to the list.
    pub(crate) fn add(&mut self, descriptor: Descriptor) -> Result<DescriptorRef, DeviceError> {
        let reference = descriptor.reference();
        self.0.push(descriptor.finalize()?);
        Ok(reference)
    }
}

impl Drop for DescriptorList {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// An engine with its settings. It is plain data, so every handle can build a plan from it.
#[derive(Clone, Debug)]
pub(crate) struct Engine {
    index: i64,
    knobs: Vec<(KnobType, i64)>,
    pub(crate) numerics: Vec<NumericalNote>,
    pub(crate) behavior: Vec<BehaviorNote>,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut knobs: Vec<_> = self.knobs.iter().map(|(knob, value)| (knob.0, value)).collect();
        knobs.sort_unstable();
        write!(f, "engine {}", self.index)?;
        knobs.iter().try_for_each(|(knob, value)| write!(f, " {knob}={value}"))
    }
}

/// A finalised operation graph.
pub(crate) struct Graph {
    graph: DescriptorRef,
    descriptors: DescriptorList,
}

impl Graph {
    pub(crate) fn new(
        handle: &Handle,
        operations: &[DescriptorRef],
        mut descriptors: DescriptorList,
    ) -> Result<Self, DeviceError> {
        let graph = Descriptor::backend(handle.api, Kind::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)?
            .set(Name::CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[handle.raw])?;
        let graph = descriptors.add(graph)?;
        Ok(Self { graph, descriptors })
    }

    /// Returns the engines that cuDNN's heuristics suggest, best first.
    pub(crate) fn engines(
        &self,
        handle: &Handle,
        mode: cudnnBackendHeurMode_t,
    ) -> Result<Vec<Engine>, DeviceError> {
        let heuristics =
            Descriptor::backend(handle.api, Kind::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .set(Name::CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[self.graph])?
                .set(Name::CUDNN_ATTR_ENGINEHEUR_MODE, &[mode])?
                .finalize()?;
        let kind = Kind::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR;
        let configs = heuristics.children(Name::CUDNN_ATTR_ENGINEHEUR_RESULTS, kind, MAX_VALUES)?;
        configs.iter().filter_map(|config| describe(config).transpose()).collect()
    }

    pub(crate) fn into_plan(self, handle: &Handle, engine: &Engine) -> Result<Plan, DeviceError> {
        let Self { graph, mut descriptors } = self;
        let new = |kind| Descriptor::backend(handle.api, kind);
        let mut knobs = Vec::new();
        for &(knob, value) in &engine.knobs {
            let choice = new(Kind::CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)?
                .set(Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, &[knob])?
                .set(Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, &[value])?;
            knobs.push(descriptors.add(choice)?);
        }
        let chosen = new(Kind::CUDNN_BACKEND_ENGINE_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_ENGINE_OPERATION_GRAPH, &[graph])?
            .set(Name::CUDNN_ATTR_ENGINE_GLOBAL_INDEX, &[engine.index])?;
        let mut config = new(Kind::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_ENGINECFG_ENGINE, &[descriptors.add(chosen)?])?;
        if !knobs.is_empty() {
            config = config.set(Name::CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, &knobs)?;
        }
        let plan = new(Kind::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[handle.raw])?
            .set(Name::CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[descriptors.add(config)?])?
            .finalize()?;
        let workspace: i64 = plan.get(Name::CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
        Ok(Plan {
            plan,
            _descriptors: descriptors,
            owner: Address(handle.raw.addr()),
            workspace: workspace as usize,
        })
    }
}

fn describe(config: &Descriptor) -> Result<Option<Engine>, DeviceError> {
    let kind = Kind::CUDNN_BACKEND_ENGINE_DESCRIPTOR;
    let Some(engine) = config.children(Name::CUDNN_ATTR_ENGINECFG_ENGINE, kind, 1)?.pop() else {
        return Ok(None);
    };
    let kind = Kind::CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR;
    let choices = config.children(Name::CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, kind, MAX_VALUES)?;
    let knob = |choice: &Descriptor| {
        Ok((
            choice.get(Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)?,
            choice.get(Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE)?,
        ))
    };
    Ok(Some(Engine {
        index: engine.get(Name::CUDNN_ATTR_ENGINE_GLOBAL_INDEX)?,
        knobs: choices.iter().map(knob).collect::<Result<_, DeviceError>>()?,
        numerics: engine.list(Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)?,
        behavior: engine.list(Name::CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE)?,
    }))
}

/// An execution plan. It may run only on the handle that built it.
pub(crate) struct Plan {
    pub(super) plan: Descriptor,
    _descriptors: DescriptorList,
    pub(super) owner: Address,
    /// The bytes of workspace that the plan needs.
    pub(crate) workspace: usize,
}
