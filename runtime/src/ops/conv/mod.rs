//! Convolution forward.

use gpulanes_device::ops::conv::{self, MAX_ELEMENTS, Window};
use gpulanes_device::ops::{PlanKey, PlanSlot};
use gpulanes_device::{Dims, Footing, Geometry, dims_of};

use super::target::{Target, target_methods};
use crate::error::{check_at_most, check_dtype};
use crate::shape::Unchecked;
use crate::submit::{Body, Caller, Draft, Stall, Work, submit_methods};
use crate::{Error, Layout, Scope, Tensor};

const OP: &str = "conv";

/// A convolution. See [`Scope::conv`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Conv {
    scope: Scope,
    input: Tensor,
    filter: Tensor,
    bias: Option<Tensor>,
    residual: Option<Tensor>,
    padding: Option<Unchecked>,
    stride: Option<Unchecked>,
    dilation: Option<Unchecked>,
    groups: usize,
    relu: bool,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes `relu(input ⋆ filter + residual + bias)`: the cross-correlation that neural networks
    /// call convolution, and whichever of the rest is asked for.
    ///
    /// `input` is `[N, C, spatial…]` with one to three spatial axes, and `filter` is
    /// `[K, C / groups, spatial…]`. A new output has the input's layout. Any views work, and those
    /// are fastest that are dense, start at a multiple of 16 bytes and share one layout.
    pub fn conv(&self, input: &Tensor, filter: &Tensor) -> Conv {
        Conv {
            scope: self.clone(),
            input: input.clone(),
            filter: filter.clone(),
            bias: None,
            residual: None,
            padding: None,
            stride: None,
            dilation: None,
            groups: 1,
            relu: false,
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl Conv {
    /// The zeros on both sides of each spatial axis. The default is none.
    pub fn padding(mut self, padding: impl AsRef<[usize]>) -> Self {
        self.padding = Some(padding.as_ref().into());
        self
    }

    /// The step between outputs along each spatial axis. The default is 1.
    pub fn stride(mut self, stride: impl AsRef<[usize]>) -> Self {
        self.stride = Some(stride.as_ref().into());
        self
    }

    /// The step between the filter's taps along each spatial axis. The default is 1.
    pub fn dilation(mut self, dilation: impl AsRef<[usize]>) -> Self {
        self.dilation = Some(dilation.as_ref().into());
        self
    }

    /// Splits the channels into groups that are convolved apart. The default is 1.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = groups;
        self
    }

    /// Adds `[K]` values, one to each output channel.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(bias.clone());
        self
    }

    /// Adds a tensor of the output's shape, which may be the output itself.
    pub fn residual(mut self, residual: &Tensor) -> Self {
        self.residual = Some(residual.clone());
        self
    }

    /// Turns negative results into zero, after the bias and the residual.
    pub fn relu(mut self) -> Self {
        self.relu = true;
        self
    }

    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);

    fn check_channels(&self) -> Result<(), Error> {
        let (x, w, groups) = (self.input.shape(), self.filter.shape(), self.groups);
        let problem = if !(3..=5).contains(&x.len()) || w.len() != x.len() {
            "both must have two leading axes and the same one to three spatial ones"
        } else if groups == 0 || !w[0].is_multiple_of(groups) {
            "the groups must divide the filter's first extent"
        } else if w[1].checked_mul(groups) != Some(x[1]) {
            "the input's channels must be the filter's second extent times the groups"
        } else if w[2..].contains(&0) {
            "the filter has no taps"
        } else {
            return Ok(());
        };
        let problem = format_args!("input {x:?}, filter {w:?} and {groups} group(s): {problem}");
        Err(Error::shape(OP, problem))
    }

    fn window(&self) -> Result<Window, Error> {
        let (mut window, rank) = (Window::default(), self.input.shape().len() - 2);
        for (name, given, values, least) in [
            ("padding", &self.padding, &mut window.padding, 0),
            ("stride", &self.stride, &mut window.stride, 1),
            ("dilation", &self.dilation, &mut window.dilation, 1),
        ] {
            let Some(given) = given else { continue };
            if given.len() != rank
                || !given.iter().all(|value| (least..=MAX_ELEMENTS).contains(value))
            {
                let problem = format_args!(
                    "the {name} is {given:?}, but {rank} value(s) between {least} and {MAX_ELEMENTS} are needed"
                );
                return Err(Error::setting(OP, problem));
            }
            values[..rank].copy_from_slice(given);
        }
        Ok(window)
    }

    fn output_shape(&self, window: &Window) -> Result<Dims, Error> {
        let (x, w) = (self.input.shape(), self.filter.shape());
        let mut shape = dims_of(&[x[0], w[0]]);
        for (axis, (&extent, &taps)) in x[2..].iter().zip(&w[2..]).enumerate() {
            let padded = extent + 2 * window.padding[axis];
            let reach = (taps - 1).saturating_mul(window.dilation[axis]).saturating_add(1);
            shape.push(match padded.checked_sub(reach) {
                Some(room) => room / window.stride[axis] + 1,
                None if extent == 0 => 0,
                None => {
                    let problem = format_args!(
                        "along axis {}, the filter {w:?} reaches over {reach} elements, but the \
                         input {x:?} has {padded} with its padding",
                        axis + 2
                    );
                    return Err(Error::shape(OP, problem));
                }
            });
        }
        Ok(shape)
    }

    /// Returns how the filter moves, and the output.
    fn check(&self) -> Result<(Window, Footing), Error> {
        let dtype = self.input.dtype();
        check_dtype(OP, "the filter", self.filter.dtype(), dtype)?;
        self.check_channels()?;
        let window = self.window()?;
        let shape = self.output_shape(&window)?;
        for (term, name, shape) in
            [(&self.bias, "the bias", &shape[1..2]), (&self.residual, "the residual", &shape)]
        {
            term.iter().try_for_each(|term| term.expect(OP, name, dtype, shape))?;
        }
        let y = self.target.resolve(OP, dtype, &shape, Layout::following(self.input.geometry()))?;
        let spans =
            [self.input.geometry(), self.filter.geometry(), &y.geometry].map(Geometry::span);
        for (name, span) in ["input", "filter", "output"].into_iter().zip(spans) {
            let what = format_args!("the number of elements that the {name} spans");
            check_at_most(OP, what, span as u128, MAX_ELEMENTS)?;
        }
        Ok((window, y))
    }

    fn key(&self, window: Window, output: &Footing) -> PlanKey {
        let footing = |tensor: &Tensor| tensor.0.view.footing();
        PlanKey::Conv(conv::Conv {
            dtype: self.input.dtype(),
            x: footing(&self.input),
            w: footing(&self.filter),
            bias: self.bias.as_ref().map(footing),
            residual: self.residual.as_ref().map(footing),
            y: *output,
            window,
            groups: self.groups,
            relu: self.relu,
            accumulate: self.target.accumulate,
            in_place: (self.residual.as_ref().zip(self.target.given.as_ref()))
                .is_some_and(|(residual, output)| residual.is_same_view(output)),
            numerics: self.scope.core.numerics,
        })
    }
}

impl Work for Conv {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, Stall> {
        let (window, output) = self.check()?;
        let planned = self.scope.device().plan(&self.key(window, &output), &mut self.plan)?;
        let mut draft = Draft::new(&self.scope, OP);
        draft.reads("the input", &self.input);
        draft.reads("the filter", &self.filter);
        if let Some(bias) = &self.bias {
            draft.reads("the bias", bias);
        }
        if let Some(residual) = &self.residual {
            draft.reads_in_place("the residual", residual);
        }
        self.target.place(&mut draft, self.input.dtype(), &output, Body::planned(planned), caller)
    }
}
