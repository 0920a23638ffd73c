//! An epilogue or a prologue as a struct in a kernel's source.

use std::fmt::Write;

use smallvec::SmallVec;

use super::image::{Image, Layout, MAX_SPAN};
use crate::expr::{Accuracy, Expr};
use crate::kernel::number_word;
use crate::ops::Epilogue;
use crate::ops::formula::{Formula, Variable};
use crate::tensor::{DType, TensorDesc};

/// A kernel has up to 128 copies of the expression, so a longer one would take too long to compile.
const MAX_NODES: usize = 48;
const IMAGE_WORDS: usize = size_of::<Image>() / size_of::<usize>();

/// An expression with its tensors in a kernel's four axes.
#[derive(Clone)]
pub(in crate::ops) struct Inline {
    formula: Formula,
    numbers: Vec<f64>,
    tensors: Vec<Layout>,
    is_identity: bool,
}

/// The part of an [`Inline`] that a kernel's code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct InlineSpec {
    formula: Formula,
    /// The dtype of each tensor, its [`Layout::run`], and whether it is the same at every pixel.
    tensors: Vec<(DType, usize, bool)>,
    width: usize,
    is_identity: bool,
}

/// The words of the struct's `Params`.
#[derive(Clone)]
pub(in crate::ops) struct InlineParams(SmallVec<[usize; 16]>);

impl Inline {
    /// Returns `None` if no kernel can hold the expression: kernels read floats, compute in `f32` and
    /// index with 32 bits. `layout` maps a tensor onto the kernel's axes.
    pub(in crate::ops) fn new(
        epilogue: &Epilogue,
        mut layout: impl FnMut(DType, &TensorDesc) -> Layout,
    ) -> Option<Self> {
        let fits = epilogue.formula.outputs.node_count() <= MAX_NODES
            && epilogue.tensors.iter().all(|(dtype, _)| dtype.is_float() && !dtype.is_wide())
            && epilogue.tensors.iter().all(|(_, tensor)| tensor.geometry.span() <= MAX_SPAN);
        fits.then(|| Self {
            formula: epilogue.formula.clone(),
            numbers: epilogue.numbers.clone(),
            tensors: epilogue.tensors.iter().map(|(dtype, desc)| layout(*dtype, desc)).collect(),
            is_identity: epilogue.is_identity(),
        })
    }

    /// Works like [`Inline::new`], but makes the identity and ReLU both a maximum with a number, so
    /// that they share their kernels.
    pub(in crate::ops) fn with_floor(
        epilogue: &Epilogue,
        layout: impl FnMut(DType, &TensorDesc) -> Layout,
    ) -> Option<Self> {
        let Some(floor) = epilogue.as_floor() else { return Self::new(epilogue, layout) };
        let (formula, _) = Formula::of_expression(1, &Expr::variable(0).max(f64::NEG_INFINITY));
        Some(Self { formula, numbers: vec![floor], tensors: Vec::new(), is_identity: false })
    }

    pub(in crate::ops) fn is_identity(&self) -> bool {
        self.is_identity
    }

    pub(in crate::ops) fn tensors(&self) -> &[Layout] {
        &self.tensors
    }

    /// Returns roughly how many instructions the expression takes for each element.
    pub(in crate::ops) fn instructions(&self) -> usize {
        self.formula.outputs.instructions()
    }

    /// Returns the spec for a thread that takes `width` neighbours from a range of `channels`.
    pub(in crate::ops) fn spec(&self, channels: usize, width: usize) -> InlineSpec {
        let tensors = self
            .tensors
            .iter()
            .map(|it| (it.dtype, it.run(channels, width), it.strides[..3] == [0; 3]))
            .collect();
        InlineSpec { formula: self.formula.clone(), tensors, width, is_identity: self.is_identity }
    }

    /// Encodes the tensors and then the numbers. C has no empty arrays, so each list has a spare
    /// entry.
    pub(in crate::ops) fn params(&self) -> InlineParams {
        let mut words = SmallVec::new();
        for Image { strides, .. } in
            self.tensors.iter().map(Layout::image).chain([Image::default()])
        {
            let [a, b, c, d] = strides.map(|stride| stride as usize);
            words.extend([0, a | b << 32, c | d << 32]);
        }
        words.extend(self.numbers.iter().map(|&number| number_word(number, false)).chain([0]));
        InlineParams(words)
    }
}

impl InlineParams {
    /// Returns the kernel's argument for tensors at these `addresses`.
    pub(in crate::ops) fn bound(
        &self,
        addresses: impl IntoIterator<Item = usize>,
    ) -> SmallVec<[usize; 16]> {
        let mut words = SmallVec::from_slice(&self.0);
        for (index, address) in addresses.into_iter().enumerate() {
            words[index * IMAGE_WORDS] = address;
        }
        words
    }
}

impl InlineSpec {
    /// Returns the expression's part of a kernel's name, which starts with an underscore or is empty.
    pub(in crate::ops) fn suffix(&self) -> String {
        if self.is_identity { String::new() } else { format!("_{}", self.formula.name) }
    }

    /// Defines the struct `name`, for results that are stored in `dtype`. Its `load` reads the
    /// tensors at a pixel's channels if that pixel `exists`, and its `apply` computes the `i`th of those channels.
    pub(in crate::ops) fn define(&self, name: &str, dtype: DType) -> String {
        let Self { formula, tensors, width, is_identity } = self;
        let variable = |variable: &Variable| match *variable {
            Variable::Input(0) => "value".into(),
            Variable::Input(input) => format!("tensor_{}.get(i)", input - 1),
            Variable::Number(index) => format!("params.numbers[{index}].as<real>()"),
            Variable::Total(_) | Variable::Uniform(_) => {
                unreachable!("an epilogue has no totals or random numbers")
            }
        };
        let accuracy = if dtype.size() == 2 { Accuracy::SixteenBits } else { Accuracy::Full };
        let statements = formula.outputs.to_cuda(accuracy, variable, |_| Some("value".into()));
        let (mut fields, mut loads) = (String::new(), String::new());
        for (index, (dtype, run, is_uniform)) in tensors.iter().enumerate() {
            // The compiler merges the loads of several pixels if they are the same expression.
            let at = if *is_uniform {
                "Pixel{}, channel, count"
            } else {
                "pixel, channel, exists ? count : 0"
            };
            let tensor = format!("tensor_{index}");
            writeln!(fields, "Channels<{dtype}, {width}, {run}> {tensor};")
                .and(writeln!(loads, "{tensor}.load(params.tensors[{index}], {at});"))
                .expect("a string takes any text");
        }
        format!(
            "struct {name} {{\ntypedef float real;\n\
             static constexpr bool IS_IDENTITY = {is_identity};\nstatic constexpr int TENSORS = {};\n\
             struct Params {{ Image tensors[TENSORS + 1]; Number numbers[{} + 1]; }};\n{fields}\
             INLINE void load(const Params &params, const Pixel &pixel, unsigned channel, int count, bool exists) {{\n{loads}}}\n\
             INLINE real apply(const Params &params, real value, int i) const {{\n{statements}return value;\n}}\n}};\n",
            tensors.len(),
            formula.numbers,
        )
    }
}
