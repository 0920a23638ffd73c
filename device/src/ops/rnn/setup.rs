//! cuDNN's descriptors for one network, shape and algorithm.

use std::ptr;

use cudarc::cudnn::sys::cudnnForwardMode_t::CUDNN_FWD_MODE_INFERENCE;
use cudarc::cudnn::sys::{
    cudnnDataType_t, cudnnDirectionMode_t, cudnnMathType_t, cudnnRNNAlgo_t, cudnnRNNBiasMode_t,
    cudnnRNNDataLayout_t, cudnnRNNInputMode_t, cudnnRNNMode_t,
};

use super::{Cell, Part, Rnn, Role};
use crate::cuda::cudnn::{Descriptor, Handle, cudnn, data_type};
use crate::cuda::pointer;
use crate::error::DeviceError;
use crate::view::DType;

/// Zero in every dtype, for the output past a sequence's end.
static PADDING: u64 = 0;

pub(super) struct Setup {
    rnn: Descriptor,
    _dropout: Descriptor,
    input: Descriptor,
    output: Descriptor,
    state: Descriptor,
    weight_bytes: usize,
    pub(super) workspace: usize,
}

impl Setup {
    /// Every number of `rnn` fits an `i32`, and it has at least one step and one sequence.
    pub(super) fn new(
        handle: &Handle,
        rnn: &Rnn,
        algorithm: cudnnRNNAlgo_t,
    ) -> Result<Self, DeviceError> {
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
            state: describe_state(handle, rnn)?,
            weight_bytes: 0,
            workspace: 0,
        };
        let (network, input, mode) = (setup.rnn.raw, setup.input.raw, CUDNN_FWD_MODE_INFERENCE);
        // SAFETY: both only write sizes.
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
                    &mut 0
                )
            )?;
        }
        Ok(setup)
    }

    /// Checks that cuDNN looks for each weight where [`Network`](super::Network) puts it. It does
    /// not promise to.
    pub(super) fn check_weights(&self, handle: &Handle, rnn: &Rnn) -> Result<(), DeviceError> {
        let (api, network, size) = (handle.api, &rnn.network, rnn.dtype.size());
        let gates = network.cell.gates();
        let shapes = [Descriptor::tensor(api)?, Descriptor::tensor(api)?];
        let halves =
            [[Part::InputMatrix, Part::InputBias], [Part::RecurrentMatrix, Part::RecurrentBias]];
        let mut agrees = self.weight_bytes == network.weights() * size;
        for (pass, id) in
            (0..network.passes()).flat_map(|pass| (0..2 * gates).map(move |id| (pass, id)))
        {
            let (mut matrix, mut bias) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: it writes two descriptors, and two offsets from the null base.
            #[rustfmt::skip]
            unsafe {
                cudnn!(api, cudnnGetRNNWeightParams(
                    handle.raw, self.rnn.raw, pass as i32, self.weight_bytes, ptr::null_mut(),
                    id as i32, shapes[0].raw, &mut matrix, shapes[1].raw, &mut bias,
                ))?;
            };
            let ours = halves[id / gates].map(|part| {
                let range = network.range(pass, part);
                (range.start + id % gates * range.len() / gates) * size
            });
            agrees &= ours == [matrix.addr(), bias.addr()];
        }
        agrees.then_some(()).ok_or_else(|| {
            DeviceError::Unsupported(format!(
                "this cuDNN has an unknown layout for the weights of {network:?}"
            ))
        })
    }

    /// `addresses` are by [`Role`], and zero for an absent state.
    ///
    /// # Safety
    /// They hold contiguous tensors as described, and `workspace` is large enough. The work may use
    /// them all until it has finished.
    pub(super) unsafe fn forward(
        &self,
        handle: &Handle,
        addresses: [usize; 7],
        workspace: usize,
    ) -> Result<(), DeviceError> {
        let [x, weights, h0, c0, y, hn, cn] = addresses.map(pointer);
        // SAFETY: the caller's promise. Inference needs no reserve, and cuDNN uploads the lengths.
        #[rustfmt::skip]
        unsafe {
            cudnn!(handle.api, cudnnRNNForward(
                handle.raw, self.rnn.raw, CUDNN_FWD_MODE_INFERENCE, ptr::null(),
                self.input.raw, x, self.output.raw, y,
                self.state.raw, h0, hn, self.state.raw, c0, cn,
                self.weight_bytes, weights, self.workspace, pointer(workspace), 0, ptr::null_mut(),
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
    };
    let directions = match network.bidirectional {
        true => cudnnDirectionMode_t::CUDNN_BIDIRECTIONAL,
        false => cudnnDirectionMode_t::CUDNN_UNIDIRECTIONAL,
    };
    let math = match (rnn.dtype, rnn.numerics.tf32) {
        (DType::F32, false) => cudnnMathType_t::CUDNN_FMA_MATH,
        (DType::F32, true) | (DType::F64 | DType::I64, _) => cudnnMathType_t::CUDNN_DEFAULT_MATH,
        (DType::F16 | DType::BF16, _) => cudnnMathType_t::CUDNN_TENSOR_OP_MATH,
    };
    let padded_io = u32::from(rnn.lengths.is_some());
    let [input, hidden, layers] = [network.input, network.hidden, network.layers].map(|n| n as i32);
    let descriptor = Descriptor::rnn(handle.api)?;
    // SAFETY: both descriptors are alive. A projection as wide as the state means none.
    #[rustfmt::skip]
    unsafe {
        cudnn!(handle.api, cudnnSetRNNDescriptor_v8(
            descriptor.raw, algorithm, cell, cudnnRNNBiasMode_t::CUDNN_RNN_DOUBLE_BIAS, directions,
            cudnnRNNInputMode_t::CUDNN_LINEAR_INPUT, data_type(rnn.dtype),
            cudnnDataType_t::CUDNN_DATA_FLOAT, math, input, hidden, hidden, layers,
            dropout.raw, padded_io,
        ))?;
    };
    Ok(descriptor)
}

fn describe_sequences(handle: &Handle, rnn: &Rnn, role: Role) -> Result<Descriptor, DeviceError> {
    // With equal lengths the two are the same bytes, but only this one may be persistent.
    let layout = match rnn.lengths {
        None => cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED,
        Some(_) => cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED,
    };
    // cuDNN does not say what an empty sequence yields, so it runs a step that is then undone.
    let lengths: Vec<_> = (0..rnn.batch).map(|index| rnn.length(index).max(1) as i32).collect();
    let (features, descriptor) = (rnn.dims(role)[2], Descriptor::rnn_data(handle.api)?);
    // SAFETY: it reads a length for each sequence, and one element of padding.
    #[rustfmt::skip]
    unsafe {
        cudnn!(handle.api, cudnnSetRNNDataDescriptor(
            descriptor.raw, data_type(rnn.dtype), layout, rnn.steps as i32, rnn.batch as i32,
            features as i32, lengths.as_ptr(), ptr::from_ref(&PADDING).cast_mut().cast(),
        ))?;
    };
    Ok(descriptor)
}

fn describe_state(handle: &Handle, rnn: &Rnn) -> Result<Descriptor, DeviceError> {
    let dims = [rnn.network.passes(), rnn.batch, rnn.network.hidden].map(|n| n as i32);
    let strides = [dims[1] * dims[2], dims[2], 1];
    let (dtype, descriptor) = (data_type(rnn.dtype), Descriptor::tensor(handle.api)?);
    // SAFETY: it reads three extents and three strides.
    unsafe {
        cudnn!(
            handle.api,
            cudnnSetTensorNdDescriptor(descriptor.raw, dtype, 3, dims.as_ptr(), strides.as_ptr())
        )
    }?;
    Ok(descriptor)
}
