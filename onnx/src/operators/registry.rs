//! The list of all supported operators.

use super::operator::{IF, Operator};
use super::{
    activations, arithmetic, convolution, normalization, pooling, products, recurrent, reductions,
    resize, shapes, slicing,
};

const FAMILIES: [&[Operator]; 11] = [
    activations::OPERATORS,
    arithmetic::OPERATORS,
    convolution::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    products::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resize::OPERATORS,
    shapes::OPERATORS,
    slicing::OPERATORS,
];

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    FAMILIES.into_iter().flatten().chain([&IF]).find(|operator| operator.name == name)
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
        let mut known = Vec::from_iter(super::FAMILIES.into_iter().flatten().map(|it| it.name));
        known.extend(["Constant", "If"]);
        listed.sort_unstable();
        known.sort_unstable();
        assert_eq!(listed, known);
    }
}
