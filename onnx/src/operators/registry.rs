//! The list of all supported operators.

use super::operator::Operator;
use super::{
    activations, arithmetic, attention, control_flow, convolution, einsum, indexing, losses,
    normalization, pooling, products, quantization, random, recurrent, reductions, resize,
    sampling, selection, shapes, signal, slicing, unpooling,
};

const FAMILIES: &[&[Operator]] = &[
    activations::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    control_flow::OPERATORS,
    convolution::OPERATORS,
    einsum::OPERATORS,
    indexing::OPERATORS,
    losses::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    products::OPERATORS,
    quantization::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    selection::OPERATORS,
    shapes::OPERATORS,
    signal::OPERATORS,
    slicing::OPERATORS,
    unpooling::OPERATORS,
];

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    FAMILIES.iter().copied().flatten().find(|operator| operator.name == name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_operator_and_no_other() {
        let Ok(page) = std::fs::read_to_string("../docs/onnx.md") else {
            return eprintln!("SKIPPED: a packaged crate has no manual");
        };
        let table = page.split("## Operators").nth(1).unwrap().split("\n#").next().unwrap();
        let rows = table.lines().filter_map(|line| line.split('|').nth(2));
        let mut listed = Vec::from_iter(rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
        let mut known = Vec::from_iter(
            super::FAMILIES
                .concat()
                .into_iter()
                .map(|it| it.name.trim_start_matches("com.microsoft.")),
        );
        known.push("Constant");
        listed.sort_unstable();
        known.sort_unstable();
        assert_eq!(listed, known);
    }
}
