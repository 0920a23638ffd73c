//! cuDNN's descriptors for one network, shape and algorithm.

use std::ptr;

use cudarc::cudnn::sys::cudnnRNNClipMode_t::CUDNN_RNN_CLIP_MINMAX;
use cudarc::cudnn::sys::cudnnWgradMode_t::CUDNN_WGRAD_MODE_ADD;
use cudarc::cudnn::sys::{
    cudnnDirectionMode_t, cudnnForwardMode_t, cudnnMathType_t, cudnnRNNAlgo_t, cudnnRNNBiasMode_t,
    cudnnRNNDataLayout_t, cudnnRNNInputMode_t, cudnnRNNMode_t,
};

use crate::cuda::cudnn::{Descriptor, Handle, Version, cudnn, data_type};
use crate::cuda::pointer;
use crate::error::DeviceError;
use crate::ops::rnn::{Cell, Part, Purpose, Rnn, Role};
use crate::tensor::DType;

/// The value of the output past a sequence's end. These bits are zero in every dtype.
static PADDING: u64 = 0;
/// The first cuDNN whose RNNs take `bf16`.
const BF16_SINCE: Version = Version::new(9, 11);
/// The address of the weights when cuDNN is only asked where each one lies. It is never read. cuDNN 9.0
/// refuses a null address here.
const NOMINAL_WEIGHTS: usize = 1 << 20;

/// The addresses of a call's workspace and, in training, of its reserve space.
#[derive(Clone, Copy)]
pub(super) struct Spaces {
    pub(super) work: usize,
    pub(super) reserve: usize,
}

pub(super) struct Setup {
    rnn: Descriptor,
    _dropout: Descriptor,
    input: Descriptor,
    output: Descriptor,
    hidden: Descriptor,
    cell: Descriptor,
    mode: cudnnForwardMode_t,
    weight_bytes: usize,
    pub(super) workspace: usize,
    pub(super) reserve: usize,
}

impl Setup {
    /// Creates the descriptors. Every number in `rnn` must fit an `i32`, and it must have at least
    /// one step and one sequence.
    pub(super) fn new(
        handle: &Handle,
        rnn: &Rnn,
        algorithm: cudnnRNNAlgo_t,
    ) -> Result<Self, DeviceError> {
        if rnn.dtype == DType::BF16 {
            handle.api.require(BF16_SINCE, "bf16 RNNs")?;
        }
        let (api, dropout) = (handle.api, Descriptor::dropout(handle.api)?);
        // SAFETY: without dropout there is no state to give.
        unsafe {
            cudnn!(
                api,
                cudnnSetDropoutDescriptor(dropout.raw, handle.raw, 0.0, ptr::null_mut(), 0, 0)
            )
        }?;
        let mut setup = Self {
            rnn: describe_network(handle, rnn, algorithm, &dropout)?,
            _dropout: dropout,
            input: describe_sequences(handle, rnn, Role::Input)?,
            output: describe_sequences(handle, rnn, Role::Output)?,
            hidden: describe_state(handle, rnn, Role::InitialHidden)?,
            cell: describe_state(handle, rnn, Role::InitialCell)?,
            mode: match rnn.purpose {
                Purpose::Inference => cudnnForwardMode_t::CUDNN_FWD_MODE_INFERENCE,
                Purpose::Training { .. } => cudnnForwardMode_t::CUDNN_FWD_MODE_TRAINING,
            },
            weight_bytes: 0,
            workspace: 0,
            reserve: 0,
        };
        let (network, input, mode) = (setup.rnn.raw, setup.input.raw, setup.mode);
        // SAFETY: both calls only write sizes.
        unsafe {
            cudnn!(api, cudnnGetRNNWeightSpaceSize(handle.raw, network, &mut setup.weight_bytes))?;
            cudnn!(
                api,
                cudnnGetRNNTempSpaceSizes(
                    handle.raw,
                    network,
                    mode,
                    input,
                    &mut setup.workspace,
                    &mut setup.reserve
                )
            )?;
        }
        Ok(setup)
    }

    /// Checks that cuDNN looks for each weight where [`Network`](crate::ops::rnn::Network) puts it.
    /// cuDNN does not document its layout.
    pub(super) fn check_weights(&self, handle: &Handle, rnn: &Rnn) -> Result<(), DeviceError> {
        let (api, network, size) = (handle.api, &rnn.network, rnn.dtype.size());
        let gates = network.cell.gates();
        let shapes = [Descriptor::tensor(api)?, Descriptor::tensor(api)?];
        let halves =
            [[Part::InputMatrix, Part::InputBias], [Part::RecurrentMatrix, Part::RecurrentBias]];
        let unknown = |detail: String| {
            DeviceError::Unsupported(format!(
                "this cuDNN has an unknown layout for the weights of {network:?}: {detail}"
            ))
        };
        if self.weight_bytes != network.weights() * size {
            return Err(unknown(format!("they take {} bytes", self.weight_bytes)));
        }
        let matrices = 2 * gates + usize::from(network.projection.is_some());
        for (pass, id) in
            (0..network.passes()).flat_map(|pass| (0..matrices).map(move |id| (pass, id)))
        {
            let (mut matrix, mut bias) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the call writes two descriptors, and two addresses that it computes without
            // reading them.
            #[rustfmt::skip]
            unsafe {
                cudnn!(api, cudnnGetRNNWeightParams(
                    handle.raw, self.rnn.raw, pass as i32, self.weight_bytes,
                    pointer(NOMINAL_WEIGHTS), id as i32,
                    shapes[0].raw, &mut matrix, shapes[1].raw, &mut bias,
                ))?;
            };
            let ours = match halves.get(id / gates) {
                Some(parts) => parts.map(|part| {
                    let range = network.range(pass, part);
                    (range.start + id % gates * range.len() / gates) * size
                }),
                None => [network.range(pass, Part::ProjectionMatrix).start * size, 0],
            };
            // The projection has no bias, so that address is null.
            let theirs = [matrix, bias].map(|part| part.addr().saturating_sub(NOMINAL_WEIGHTS));
            if ours != theirs {
                return Err(unknown(format!("pair {id} of pass {pass} is at {theirs:?}")));
            }
        }
        Ok(())
    }

    /// Enqueues the forward pass. `values` has an address for each [`Role`], which is zero for an
    /// absent state.
    ///
    /// # Safety
    /// The addresses hold contiguous tensors as described, and both spaces are large enough. The
    /// work may use them all until it has finished.
    pub(super) unsafe fn forward(
        &self,
        handle: &Handle,
        values: [usize; 7],
        spaces: Spaces,
    ) -> Result<(), DeviceError> {
        let [x, weights, h0, c0, y, hn, cn] = values.map(pointer);
        // SAFETY: the caller meets this function's contract. cuDNN uploads the lengths.
        #[rustfmt::skip]
        unsafe {
            cudnn!(handle.api, cudnnRNNForward(
                handle.raw, self.rnn.raw, self.mode, ptr::null(),
                self.input.raw, x, self.output.raw, y,
                self.hidden.raw, h0, hn, self.cell.raw, c0, cn, self.weight_bytes, weights,
                self.workspace, pointer(spaces.work), self.reserve, pointer(spaces.reserve),
            ))?;
        };
        Ok(())
    }

    /// Enqueues the backward pass for data. `gradients` has an address for each [`Role`], and those
    /// of the input and the output are required.
    ///
    /// # Safety
    /// As for [`Setup::forward`], which has filled the reserve space from these `values`.
    pub(super) unsafe fn backward_data(
        &self,
        handle: &Handle,
        values: [usize; 7],
        gradients: [usize; 7],
        spaces: Spaces,
    ) -> Result<(), DeviceError> {
        let [_, weights, h0, c0, y, ..] = values.map(pointer);
        let [dx, _, dh0, dc0, dy, dhn, dcn] = gradients.map(pointer);
        // SAFETY: the caller meets this function's contract.
        #[rustfmt::skip]
        unsafe {
            cudnn!(handle.api, cudnnRNNBackwardData_v8(
                handle.raw, self.rnn.raw, ptr::null(), self.output.raw, y, dy, self.input.raw, dx,
                self.hidden.raw, h0, dhn, dh0, self.cell.raw, c0, dcn, dc0,
                self.weight_bytes, weights,
                self.workspace, pointer(spaces.work), self.reserve, pointer(spaces.reserve),
            ))?;
        };
        Ok(())
    }

    /// Adds the weights' gradient to what is at `sum`.
    ///
    /// # Safety
    /// As for [`Setup::backward_data`], which has run on the reserve space.
    pub(super) unsafe fn backward_weights(
        &self,
        handle: &Handle,
        values: [usize; 7],
        sum: usize,
        spaces: Spaces,
    ) -> Result<(), DeviceError> {
        let [x, _, h0, _, y, ..] = values.map(pointer);
        // SAFETY: the caller meets this function's contract.
        #[rustfmt::skip]
        unsafe {
            cudnn!(handle.api, cudnnRNNBackwardWeights_v8(
                handle.raw, self.rnn.raw, CUDNN_WGRAD_MODE_ADD, ptr::null(), self.input.raw, x,
                self.hidden.raw, h0, self.output.raw, y, self.weight_bytes, pointer(sum),
                self.workspace, pointer(spaces.work), self.reserve, pointer(spaces.reserve),
            ))?;
        };
        Ok(())
    }
}

fn describe_network(
    handle: &Handle,
    rnn: &Rnn,
    algorithm: cudnnRNNAlgo_t,
    dropout: &Descriptor,
) -> Result<Descriptor, DeviceError> {
    let network = rnn.network;
    let cell = match network.cell {
        Cell::Lstm => cudnnRNNMode_t::CUDNN_LSTM,
        Cell::Gru => cudnnRNNMode_t::CUDNN_GRU,
        Cell::Tanh => cudnnRNNMode_t::CUDNN_RNN_TANH,
        Cell::Relu => cudnnRNNMode_t::CUDNN_RNN_RELU,
        Cell::ResetFirstGru => unreachable!("cuDNN is not asked for a cell that it lacks"),
    };
    let directions = match network.bidirectional {
        true => cudnnDirectionMode_t::CUDNN_BIDIRECTIONAL,
        false => cudnnDirectionMode_t::CUDNN_UNIDIRECTIONAL,
    };
    let math = match (rnn.dtype, rnn.numerics.tf32) {
        (DType::F32, false) => cudnnMathType_t::CUDNN_FMA_MATH,
        (DType::F16 | DType::BF16, _) => cudnnMathType_t::CUDNN_TENSOR_OP_MATH,
        _ => cudnnMathType_t::CUDNN_DEFAULT_MATH,
    };
    let precision = data_type(if rnn.dtype == DType::F64 { DType::F64 } else { DType::F32 });
    let [input, hidden, state_size, layers] =
        [network.input, network.hidden, network.state_size(), network.layers].map(|n| n as i32);
    let descriptor = Descriptor::rnn(handle.api)?;
    // SAFETY: both descriptors are alive. A projection as wide as the state means none.
    #[rustfmt::skip]
    unsafe {
        cudnn!(handle.api, cudnnSetRNNDescriptor_v8(
            descriptor.raw, algorithm, cell, cudnnRNNBiasMode_t::CUDNN_RNN_DOUBLE_BIAS, directions,
            cudnnRNNInputMode_t::CUDNN_LINEAR_INPUT, data_type(rnn.dtype),
            precision, math, input, hidden, state_size, layers, dropout.raw, rnn.is_padded().into(),
        ))?;
    };
    if let Some([min, max]) = network.clip {
        let (raw, mode) = (descriptor.raw, CUDNN_RNN_CLIP_MINMAX);
        // SAFETY: the descriptor is alive.
        unsafe { cudnn!(handle.api, cudnnRNNSetClip_v9(raw, mode, min.get(), max.get())) }?;
    }
    Ok(descriptor)
}

fn describe_sequences(handle: &Handle, rnn: &Rnn, role: Role) -> Result<Descriptor, DeviceError> {
    // With equal lengths both layouts have the same bytes, but only the packed one allows a
    // persistent algorithm.
    let layout = match rnn.is_padded() {
        false => cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED,
        true => cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED,
    };
    // cuDNN does not say what an empty sequence yields, so it runs a step that is then undone.
    let lengths: Vec<_> = (0..rnn.batch).map(|index| rnn.length(index).max(1) as i32).collect();
    let features = if role == Role::Input { rnn.network.input } else { rnn.network.output() };
    let descriptor = Descriptor::rnn_data(handle.api)?;
    // SAFETY: the call reads a length for each sequence, and one element of padding.
    #[rustfmt::skip]
    unsafe {
        cudnn!(handle.api, cudnnSetRNNDataDescriptor(
            descriptor.raw, data_type(rnn.dtype), layout, rnn.steps as i32, rnn.batch as i32,
            features as i32, lengths.as_ptr(), ptr::from_ref(&PADDING).cast_mut().cast(),
        ))?;
    };
    Ok(descriptor)
}

fn describe_state(handle: &Handle, rnn: &Rnn, role: Role) -> Result<Descriptor, DeviceError> {
    let dims = [0, 1, 2].map(|axis| rnn.dims(role)[axis] as i32);
    let strides = [dims[1] * dims[2], dims[2], 1];
    let (dtype, descriptor) = (data_type(rnn.dtype), Descriptor::tensor(handle.api)?);
    // SAFETY: the call reads three extents and three strides.
    unsafe {
        cudnn!(
            handle.api,
            cudnnSetTensorNdDescriptor(descriptor.raw, dtype, 3, dims.as_ptr(), strides.as_ptr())
        )
    }?;
    Ok(descriptor)
}
