//! Arithmetic on values, and views of them.

use std::ops;

use super::builder::{Builder, Value};
use super::function::Function;
use super::step::Op;
use crate::array::element_count;
use crate::element::ElementType;
use crate::error::{Result, require};

/// A value or a number.
pub(crate) trait Argument<'a>: Copy {
    fn value_in(self, builder: &'a Builder) -> Value<'a>;
}

impl<'a> Argument<'a> for Value<'a> {
    fn value_in(self, _: &'a Builder) -> Value<'a> {
        self
    }
}

impl<'a> Argument<'a> for f64 {
    fn value_in(self, builder: &'a Builder) -> Value<'a> {
        builder.number(self)
    }
}

/// The shape that `a` and `b` broadcast to, by NumPy's rule.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require!(
            *extent == other || *extent == 1 || other == 1,
            "{a:?} and {b:?} do not broadcast"
        );
        *extent = if *extent == 1 { other } else { *extent };
    }
    Ok(shape)
}

/// The widest type among `values`. A widened weight must not widen the result, so constants count
/// only if all values are constant, and plain numbers never count.
pub(super) fn common_type(values: &[Value<'_>]) -> Result<ElementType> {
    let typed = || values.iter().filter(|value| !value.is_number());
    let weight = |value: &&Value<'_>| (!value.is_constant(), value.element().size());
    let element = typed().max_by_key(weight).map_or(ElementType::F64, |value| value.element());
    for other in typed().map(|value| value.element()) {
        let agree = other == element || (other.is_float() && element.is_float());
        require!(agree, "its operands mix {element} and {other}");
    }
    Ok(element)
}

impl<'a> Value<'a> {
    fn is_number(self) -> bool {
        matches!(self.builder.step(self.id).op, Op::Number(_))
    }

    /// Applies `function` to `arguments`. The result has the common type of `typed`, or is a boolean
    /// for a comparison.
    fn call(function: Function, arguments: &[Self], typed: &[Self]) -> Self {
        let builder = arguments[0].builder;
        let call = || {
            let mut shapes = arguments.iter().map(|argument| argument.shape());
            let shape = shapes.try_fold(Vec::new(), |so_far, shape| broadcast(&so_far, &shape))?;
            let element = common_type(typed)?;
            let compares = matches!(function, Function::Less | Function::Equal);
            let element = if compares { ElementType::Bool } else { element };
            builder.add(Op::Apply(function), arguments, element, &shape)
        };
        builder.defer_problem(call(), arguments[0])
    }

    pub(crate) fn map(self, function: Function) -> Self {
        Self::call(function, &[self], &[self])
    }

    pub(crate) fn zip(self, function: Function, other: impl Argument<'a>) -> Self {
        let both = [self, other.value_in(self.builder)];
        Self::call(function, &both, &both)
    }

    pub(crate) fn select(self, yes: impl Argument<'a>, no: impl Argument<'a>) -> Self {
        let all = [self, yes.value_in(self.builder), no.value_in(self.builder)];
        Self::call(Function::Select, &all, &all[1..])
    }

    pub(crate) fn less(self, other: impl Argument<'a>) -> Self {
        self.zip(Function::Less, other)
    }

    pub(crate) fn greater(self, other: impl Argument<'a>) -> Self {
        other.value_in(self.builder).less(self)
    }

    pub(crate) fn equals(self, other: impl Argument<'a>) -> Self {
        self.zip(Function::Equal, other)
    }

    pub(crate) fn min(self, other: impl Argument<'a>) -> Self {
        self.zip(Function::Min, other)
    }

    pub(crate) fn max(self, other: impl Argument<'a>) -> Self {
        self.zip(Function::Max, other)
    }

    /// Changes the type. If the next step is fused with this one, the value is not rounded.
    pub(crate) fn typed(self, element: ElementType) -> Self {
        self.changed_by(Function::Identity, element)
    }

    /// Changes the type and rounds, as the model's own `Cast` does.
    pub(crate) fn cast(self, element: ElementType) -> Self {
        match element {
            ElementType::Bool if element != self.element() => !self.equals(0.0),
            // The runtime saturates a float, where ONNX Runtime wraps one that is a little out of range.
            _ if self.element().is_float()
                && element.is_integer()
                && element.range()[1] < i32::MAX.into() =>
            {
                self.changed_by(Function::Convert, ElementType::I64).typed(element)
            }
            _ => self.changed_by(Function::Convert, element),
        }
    }

    /// Converts to a float type that is wide enough for sums and squares.
    pub(crate) fn widened(self) -> Self {
        let is_narrow = self.element().is_float() && self.element() != ElementType::F64;
        self.typed(if is_narrow { ElementType::F32 } else { ElementType::F64 })
    }

    fn changed_by(self, function: Function, element: ElementType) -> Self {
        if element == self.element() {
            return self;
        }
        let changed = self.builder.add(Op::Apply(function), &[self], element, &self.shape());
        self.builder.defer_problem(changed, self)
    }

    pub(crate) fn expand(self, shape: &[usize]) -> Result<Self> {
        let dims = self.shape();
        require!(broadcast(&dims, shape)? == shape, "{dims:?} does not broadcast to {shape:?}");
        self.rearranged(Op::Apply(Function::Identity), shape)
    }

    pub(crate) fn reshape(self, shape: &[usize]) -> Result<Self> {
        let dims = self.shape();
        require!(element_count(shape)? == self.len(), "{dims:?} cannot be reshaped to {shape:?}");
        self.rearranged(Op::Reshape, shape)
    }

    /// Inserts an axis of extent one before `axis`.
    pub(crate) fn with_axis(self, axis: usize) -> Result<Self> {
        let mut shape = self.shape();
        shape.insert(axis, 1);
        self.reshape(&shape)
    }

    pub(crate) fn flattened(self) -> Result<Self> {
        self.reshape(&[self.len()])
    }

    /// Moves the axis `from` so that it becomes the axis `to`.
    pub(crate) fn moved(self, from: usize, to: usize) -> Result<Self> {
        let mut order = Vec::from_iter((0..self.rank()).filter(|&axis| axis != from));
        order.insert(to.min(order.len()), from);
        self.permute(&order)
    }

    /// Appends this many axes of extent one.
    pub(crate) fn trailing(self, axes: usize) -> Result<Self> {
        self.reshape(&[self.shape(), vec![1; axes]].concat())
    }

    pub(crate) fn permute(self, order: &[usize]) -> Result<Self> {
        let dims = self.shape();
        let is_permutation =
            order.len() == dims.len() && (0..dims.len()).all(|axis| order.contains(&axis));
        require!(is_permutation, "{order:?} is not a permutation of the axes of {dims:?}");
        if order.is_sorted() {
            return Ok(self);
        }
        let shape = Vec::from_iter(order.iter().map(|&axis| dims[axis]));
        self.builder.add(Op::Permute(order.into()), &[self], self.element(), &shape)
    }

    pub(crate) fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.slice(axis, start, len, 1)
    }

    /// Takes `len` indices along `axis`, from `start` on and `step` apart.
    pub(crate) fn slice(self, axis: usize, start: usize, len: usize, step: usize) -> Result<Self> {
        let (start, step) = (if len == 0 { 0 } else { start }, if len < 2 { 1 } else { step });
        let mut shape = self.shape();
        let end = len.saturating_sub(1).saturating_mul(step).saturating_add(start + len.min(1));
        require!(
            shape.get(axis).is_some_and(|&extent| end <= extent),
            "{len} indices from {start} on do not fit axis {axis} of {shape:?}"
        );
        shape[axis] = len;
        self.rearranged(Op::Slice { axis, start, step }, &shape)
    }

    /// Adds `op`, unless the shape stays the same, in which case `op` would change nothing.
    fn rearranged(self, op: Op, shape: &[usize]) -> Result<Self> {
        match self.shape() == shape {
            true => Ok(self),
            false => self.builder.add(op, &[self], self.element(), shape),
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident => $function:ident),*) => {$(
        impl<'a, T: Argument<'a>> ops::$operator<T> for Value<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.zip(Function::$function, other)
            }
        }

        impl<'a> ops::$operator<Value<'a>> for f64 {
            type Output = Value<'a>;

            fn $method(self, other: Value<'a>) -> Value<'a> {
                other.builder.number(self).zip(Function::$function, other)
            }
        }
    )*};
}

operators!(Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Function::Negate)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.equals(0.0)
    }
}
