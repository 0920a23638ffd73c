//! Uploads and reads.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use gpulanes_device::ops::elementwise::CopyOp;
use gpulanes_device::ops::transfer::{self, Download};
use gpulanes_device::{Geometry, LaneKind, Op, elementwise_cost};

use super::target::{Target, target_methods};
use crate::error::check_dtype;
use crate::shape::Unchecked;
use crate::submit::{self, AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{DType, Element, Error, Layout, Reading, Scope, Tensor};

impl Scope {
    /// Submits a copy of `data` to a new row-major tensor. Short for
    /// [`prepare_upload`](Self::prepare_upload) and `submit`.
    #[track_caller]
    pub fn upload<T: Element>(
        &self,
        data: impl AsRef<[T]> + Send + Sync + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor, Error> {
        self.prepare_upload(data, shape).submit()
    }

    /// Copies `data` to the device. The data is in row-major order of the indices, whatever the
    /// layout of the tensor. The runtime owns the data until the copy has finished, so pass an
    /// `Arc<[T]>` to keep using it.
    pub fn prepare_upload<T: Element>(
        &self,
        data: impl AsRef<[T]> + Send + Sync + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Upload {
        let bytes = size_of_val(data.as_ref());
        Upload::new(self, Arc::new(transfer::Upload::new(data)), bytes, T::DTYPE, shape.as_ref())
    }

    /// Like [`prepare_upload`](Self::prepare_upload), for elements of `dtype` that are held as
    /// bytes, such as a network buffer or a mapped file. The bytes are in the host's byte order,
    /// and may have any alignment.
    ///
    /// The bytes are read in place. A GPU gets them through its pinned staging memory, piece by
    /// piece.
    pub fn prepare_upload_bytes(
        &self,
        data: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Upload {
        let bytes = data.as_ref().len();
        Upload::new(self, Arc::new(transfer::Upload::new(data)), bytes, dtype, shape.as_ref())
    }

    /// Submits a copy of `tensor`'s elements to the host, in row-major order of their indices. It runs
    /// on the tensor's own device.
    ///
    /// The read is submitted now, so later writes do not affect it. It blocks only when the queue
    /// holds twice its capacity. To avoid blocking altogether, use [`Scope::prepare_read`].
    #[track_caller]
    pub fn read<T: Element>(&self, tensor: &Tensor) -> Reading<T> {
        let read = Read { use_reserve: true, ..self.prepare_read(tensor) };
        read.submit().unwrap_or_else(Reading::refused)
    }

    /// Copies `tensor` to the host, like [`Scope::read`] but with all three ways to submit.
    pub fn prepare_read<T: Element>(&self, tensor: &Tensor) -> Read<T> {
        self.read_of(tensor, T::DTYPE)
    }

    /// Works like [`Scope::read`] for a tensor of any dtype, and gives the bytes that
    /// [`prepare_upload_bytes`](Self::prepare_upload_bytes) takes.
    #[track_caller]
    pub fn read_bytes(&self, tensor: &Tensor) -> Reading<u8> {
        let read = Read { use_reserve: true, ..self.read_of(tensor, tensor.dtype()) };
        submit::blocking(read, Caller::here()).unwrap_or_else(Reading::refused)
    }

    /// `T` is a byte, or the element of `dtype`.
    fn read_of<T>(&self, tensor: &Tensor, dtype: DType) -> Read<T> {
        let core = if self.can_fetch(tensor) { &tensor.0.buffer.core } else { &self.core };
        Read {
            scope: Self {
                core: core.clone(),
                options: self.options.clone(),
                recorder: self.recorder.clone(),
                reservation: self.reservation.clone(),
                ..*self
            },
            tensor: tensor.clone(),
            dtype,
            use_reserve: false,
            element: PhantomData,
        }
    }
}

/// A copy from the host. See [`Scope::prepare_upload`].
#[derive(Clone)]
#[must_use = "it does nothing until it is submitted"]
pub struct Upload {
    scope: Scope,
    dtype: DType,
    bytes: usize,
    op: Arc<dyn Op>,
    shape: Unchecked,
    target: Target,
}

impl Upload {
    fn new(scope: &Scope, op: Arc<dyn Op>, bytes: usize, dtype: DType, shape: &[usize]) -> Self {
        Self {
            scope: scope.clone(),
            dtype,
            bytes,
            op,
            shape: shape.into(),
            target: Target::default(),
        }
    }

    target_methods!(layout, overwrite);
    submit_methods!(Tensor);
}

impl Work for Upload {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "upload";
        let Self { dtype, bytes, ref shape, .. } = *self;
        let output = self.target.resolve(OP, dtype, shape, Layout::RowMajor)?;
        let needed = output.geometry.len();
        if bytes != needed * dtype.size() {
            let found = match bytes.is_multiple_of(dtype.size()) {
                true => (bytes / dtype.size()).to_string(),
                false => format!("{bytes} bytes, which is no whole number of {dtype}"),
            };
            let problem = format_args!("{shape:?} has {needed} elements, but the data has {found}");
            return Err(Error::shape(OP, problem).into());
        }
        let body = Body::new(self.op.clone(), LaneKind::Copy, transfer::cost(bytes));
        if self.scope.recorder.is_none() || self.scope.is_dry_run() {
            return self.target.admit(
                &mut TaskSpec::new(&self.scope, OP),
                dtype,
                &output,
                body,
                caller,
            );
        }

        // The data goes to the device once, now, and each replay copies it from there.
        let (eager, geometry) =
            (Scope { recorder: None, ..self.scope.clone() }, Geometry::contiguous(shape));
        let mut upload = TaskSpec::new(&eager, OP);
        upload.creates(dtype, &geometry);
        let constant = upload.admit(body.auxiliary(), caller)?.new_tensors.remove(0);
        let mut copy = TaskSpec::new(&self.scope, OP);
        copy.reads("the data", &constant);
        let body =
            Body::new(Arc::new(CopyOp), LaneKind::Compute, elementwise_cost(dtype, &geometry));
        self.target.admit(&mut copy, dtype, &output, body, caller)
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Upload({} {:?})", self.dtype, self.shape)
    }
}

/// A copy to the host. See [`Scope::prepare_read`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Read<T> {
    scope: Scope,
    tensor: Tensor,
    /// The dtype that the tensor must have.
    dtype: DType,
    use_reserve: bool,
    element: PhantomData<T>,
}

impl<T: Element> Read<T> {
    submit_methods!(Reading<T>, T);
}

impl<T: Element> Work for Read<T> {
    type Output = Reading<T>;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Reading<T>, AttemptError> {
        const OP: &str = "read";
        check_dtype(OP, "the tensor", self.tensor.dtype(), self.dtype)?;
        let (op, received) = Download::<T::Stored>::new();
        let body = Body {
            use_reserve: self.use_reserve,
            unrecordable: Some("make the tensor an output of the graph, and read that"),
            ..Body::new(Arc::new(op), LaneKind::Copy, transfer::cost(self.tensor.0.view.bytes()))
        };
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.reads("the tensor", &self.tensor);
        Ok(Reading::new(spec.admit(body, caller)?.completion(&spec), received))
    }
}
