//! One cuDNN call: its operation graph, and the engines that may run it.

use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{
    self, CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_RELU_FWD,
};
use cudarc::cudnn::sys::{
    cudnnBackendBehaviorNote_t as Behavior, cudnnBackendNumericalNote_t as Note,
    cudnnConvolutionMode_t, cudnnDataType_t::CUDNN_DATA_FLOAT,
};
use smallvec::SmallVec;

use crate::cuda::cudnn::backend::{DescriptorList, DescriptorRef, Engine, Graph, Kind, Name, Plan};
use crate::cuda::cudnn::bindings::IDS;
use crate::cuda::cudnn::{Descriptor, Handle, data_type};
use crate::error::DeviceError;
use crate::ops::Numerics;
use crate::ops::conv::{Pass, Window};
use crate::tensor::{DType, Geometry};

type Numbers = SmallVec<[i64; 5]>;

/// A convolution whose tensors are all aligned and in one layout, and whose padding is even.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) pass: Pass,
    pub(super) dtype: DType,
    pub(super) channels_last: bool,
    pub(super) x: Geometry,
    pub(super) w: Geometry,
    pub(super) bias: bool,
    pub(super) residual: Option<Geometry>,
    pub(super) relu: bool,
    pub(super) y: Geometry,
    pub(super) window: Window,
}

impl Call {
    /// Finds the first acceptable engine that builds within `max_workspace`. Returns it, followed
    /// by the later acceptable engines, and the size of its workspace.
    pub(super) fn choose(
        &self,
        handle: &Handle,
        numerics: Numerics,
        max_workspace: usize,
        may_compile: bool,
    ) -> Result<(Vec<Engine>, usize), DeviceError> {
        let mut refusal = DeviceError::Unsupported(format!(
            "cuDNN has no engine within {max_workspace} bytes of workspace for {self:?}"
        ));
        let graph = self.graph(handle)?;
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let mut engines = graph.engines(handle, mode).unwrap_or_else(|error| {
                refusal = error;
                Vec::new()
            });
            engines.retain(|e| self.accepts(e, numerics) && (may_compile || !is_compiled(e)));
            // Engines that cuDNN compiles at run time go last, because each lane would compile them
            // again and stall meanwhile.
            engines.sort_by_key(is_compiled);
            if let Ok((first, plan)) = self.build(handle, &engines, max_workspace) {
                tracing::debug!(call = ?self, engine = ?engines[first], plan.workspace, "planned");
                return Ok((engines.split_off(first), plan.workspace));
            }
        }
        Err(refusal)
    }

    /// Builds a plan for the first of `engines` that builds within `max_workspace`, and returns it
    /// with that engine's index.
    pub(super) fn build(
        &self,
        handle: &Handle,
        engines: &[Engine],
        max_workspace: usize,
    ) -> Result<(usize, Plan), DeviceError> {
        let mut refusal = DeviceError::Unsupported(format!("no cuDNN engine runs {self:?}"));
        for (index, engine) in engines.iter().enumerate() {
            match self.graph(handle)?.into_plan(handle, engine) {
                Ok(plan) if plan.workspace <= max_workspace => return Ok((index, plan)),
                Ok(_) => {}
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// Returns the bytes from one image to the next in each tensor, in the order of their
    /// addresses. A filter and a bias serve every image.
    pub(super) fn image_steps(&self) -> impl Iterator<Item = usize> {
        let step = |geometry: &Geometry| geometry.strides[0] * self.dtype.size();
        let [first, second, result] = self.pass.task_order([step(&self.x), 0, step(&self.y)]);
        let terms = self.bias.then_some(0).into_iter().chain(self.residual.as_ref().map(step));
        [first, second].into_iter().chain(terms).chain([result])
    }

    fn accepts(&self, engine: &Engine, numerics: Numerics) -> bool {
        let has = |note: Note| engine.numerics.iter().any(|known| known.0 == note as u32);
        let strict = self.dtype == DType::F32 && !numerics.tf32;
        // FFT and Winograd transforms lose several bits, and spread one NaN over its whole tile.
        !(has(Note::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)
            || has(Note::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)
            || has(Note::CUDNN_NUMERICAL_NOTE_FFT)
            || has(Note::CUDNN_NUMERICAL_NOTE_WINOGRAD)
            || has(Note::CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4)
            || has(Note::CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6)
            || has(Note::CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13)
            || has(Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE) && strict
            || has(Note::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) && numerics.deterministic)
    }

    fn graph(&self, handle: &Handle) -> Result<Graph, DeviceError> {
        let mut builder = Builder {
            call: self,
            handle,
            descriptors: DescriptorList::default(),
            operations: Vec::new(),
            real: 0,
            steps_left: usize::from(self.bias)
                + self.residual.iter().len()
                + usize::from(self.relu),
        };
        let [first, second, _] = self.pass.task_order([&self.x, &self.w, &self.y]);
        let (first, second) = (builder.real(first)?, builder.real(second)?);
        let mut bias_dims = vec![1; self.y.dims.len()];
        bias_dims[1] = self.y.dims[1];
        let bias = self.bias.then(|| Geometry::packed_as(&bias_dims, self.channels_last));
        let bias = bias.map(|bias| builder.real(&bias)).transpose()?;
        let residual = self.residual.as_ref().map(|z| builder.real(z)).transpose()?;

        let mut result = builder.convolve(first, second)?;
        for term in [residual, bias].into_iter().flatten() {
            result = builder.pointwise(CUDNN_POINTWISE_ADD, result, Some(term))?;
        }
        if self.relu {
            builder.pointwise(CUDNN_POINTWISE_RELU_FWD, result, None)?;
        }
        Graph::new(handle, &builder.operations, builder.descriptors)
    }

    /// Returns extents and strides as cuDNN wants them: at least two spatial axes, and strides that
    /// show the layout even along axes of extent one.
    fn cudnn_layout(&self, geometry: &Geometry) -> (Numbers, Numbers) {
        let Geometry { mut dims, mut strides } = *geometry;
        if dims.len() == 3 {
            dims.insert(2, 1);
            strides.insert(2, 0);
        }
        let packed = Geometry::packed_as(&dims, self.channels_last);
        let mut inner_to_outer: Vec<_> = (0..dims.len()).rev().collect();
        if self.channels_last {
            inner_to_outer[..dims.len() - 1].rotate_right(1);
        }
        let mut reach = 1;
        for axis in inner_to_outer {
            if dims[axis] == 1 {
                strides[axis] = reach.max(packed.strides[axis]);
            }
            reach = strides[axis] * dims[axis];
        }
        let numbers = |values: &[usize]| values.iter().map(|&value| value as i64).collect();
        (numbers(&dims), numbers(&strides))
    }

    fn spatial(&self, values: [usize; 3], neutral: i64) -> Numbers {
        let rank = self.x.dims.len() - 2;
        let lift = (rank == 1).then_some(neutral);
        lift.into_iter().chain(values[..rank].iter().map(|&value| value as i64)).collect()
    }
}

pub(super) fn is_compiled(engine: &Engine) -> bool {
    let compiled = Behavior::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32;
    engine.behavior.iter().any(|note| note.0 == compiled)
}

/// Returns cuDNN's operation for a pass, and its attributes for `x`, `w`, `y`, the settings, alpha
/// and beta.
fn attribute_names(pass: Pass) -> (Kind, [Name; 6]) {
    match pass {
        Pass::Forward => (
            Kind::CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Pass::BackwardData | Pass::Transposed => (
            Kind::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Pass::BackwardFilter => (
            Kind::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                Name::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}

struct Builder<'a> {
    call: &'a Call,
    handle: &'a Handle,
    descriptors: DescriptorList,
    operations: Vec<DescriptorRef>,
    /// The number of tensors so far that are in memory, as opposed to virtual.
    real: usize,
    /// How many pointwise operations are still to come.
    steps_left: usize,
}

impl Builder<'_> {
    fn create(&self, kind: Kind) -> Result<Descriptor, DeviceError> {
        Descriptor::backend(self.handle.api, kind)
    }

    fn tensor(&self, geometry: &Geometry, id: i64) -> Result<Descriptor, DeviceError> {
        let (dims, strides) = self.call.cudnn_layout(geometry);
        self.create(Kind::CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_TENSOR_DIMENSIONS, &dims)?
            .set(Name::CUDNN_ATTR_TENSOR_STRIDES, &strides)?
            .set(Name::CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .set(Name::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[16i64])
    }

    fn real(&mut self, geometry: &Geometry) -> Result<DescriptorRef, DeviceError> {
        let tensor = (self.tensor(geometry, IDS[self.real])?)
            .set(Name::CUDNN_ATTR_TENSOR_DATA_TYPE, &[data_type(self.call.dtype)])?;
        self.real += 1;
        self.descriptors.add(tensor)
    }

    /// Creates the next operation's output: the result for the last operation, and otherwise a
    /// value in registers.
    fn output(&mut self) -> Result<DescriptorRef, DeviceError> {
        let call = self.call;
        if self.steps_left == 0 {
            let [.., result] = call.pass.task_order([&call.x, &call.w, &call.y]);
            return self.real(result);
        }
        let tensor = (self.tensor(&call.y, (IDS.len() + self.steps_left) as i64)?)
            .set(Name::CUDNN_ATTR_TENSOR_DATA_TYPE, &[CUDNN_DATA_FLOAT])?
            .set(Name::CUDNN_ATTR_TENSOR_IS_VIRTUAL, &[true])?;
        self.steps_left -= 1;
        self.descriptors.add(tensor)
    }

    fn convolve(
        &mut self,
        first: DescriptorRef,
        second: DescriptorRef,
    ) -> Result<DescriptorRef, DeviceError> {
        let (call, window) = (self.call, self.call.window);
        let padding = call.spatial(window.before, 0);
        let mode = match window.flipped {
            true => cudnnConvolutionMode_t::CUDNN_CONVOLUTION,
            false => cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
        };
        let sums = if call.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let settings = (self.create(Kind::CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?)
            .set(Name::CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[data_type(sums)])?
            .set(Name::CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[mode])?
            .set(Name::CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[padding.len() as i64])?
            .set(Name::CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &padding)?
            .set(Name::CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &padding)?
            .set(Name::CUDNN_ATTR_CONVOLUTION_DILATIONS, &call.spatial(window.dilation, 1))?
            .set(Name::CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &call.spatial(window.stride, 1))?;
        let (settings, result) = (self.descriptors.add(settings)?, self.output()?);
        let (kind, [x_name, w_name, y_name, settings_name, alpha, beta]) =
            attribute_names(call.pass);
        let [x, w, y] = call.pass.conv_order([first, second, result]);
        let operation = (self.create(kind)?)
            .set(x_name, &[x])?
            .set(w_name, &[w])?
            .set(y_name, &[y])?
            .set(settings_name, &[settings])?;
        let operation = match sums {
            DType::F64 => operation.set(alpha, &[1f64])?.set(beta, &[0f64])?,
            _ => operation.set(alpha, &[1f32])?.set(beta, &[0f32])?,
        };
        self.operations.push(self.descriptors.add(operation)?);
        Ok(result)
    }

    fn pointwise(
        &mut self,
        mode: cudnnPointwiseMode_t,
        x: DescriptorRef,
        term: Option<DescriptorRef>,
    ) -> Result<DescriptorRef, DeviceError> {
        let settings = (self.create(Kind::CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?)
            .set(Name::CUDNN_ATTR_POINTWISE_MODE, &[mode])?
            .set(Name::CUDNN_ATTR_POINTWISE_MATH_PREC, &[CUDNN_DATA_FLOAT])?;
        let (settings, y) = (self.descriptors.add(settings)?, self.output()?);
        let mut operation = (self.create(Kind::CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?)
            .set(Name::CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &[settings])?
            .set(Name::CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &[x])?
            .set(Name::CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &[y])?;
        if let Some(term) = term {
            operation = operation.set(Name::CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &[term])?;
        }
        self.operations.push(self.descriptors.add(operation)?);
        Ok(y)
    }
}
