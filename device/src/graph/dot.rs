//! Writes a program in Graphviz's DOT language.

use std::fmt::{self, Write};

use super::program::Program;
use crate::tensor::Access;

impl Program {
    /// Writes a node for each step, with the shapes that it writes, and an arrow for each edge.
    pub fn write_dot(&self, out: &mut impl Write) -> fmt::Result {
        writeln!(out, "digraph gpulanes {{\n  node [shape=box];")?;
        for (index, step) in self.script.steps.iter().enumerate() {
            let mut label = escaped(step.op.name());
            for argument in &step.arguments {
                if let Access::Overwrite | Access::Update = argument.access {
                    let view = &argument.region.view;
                    write!(label, "\\n{} {:?}", view.dtype, view.dims())?;
                }
            }
            let location = escaped(&step.location.to_string());
            writeln!(out, "  t{index} [label=\"{label}\", tooltip=\"{location}\"];")?;
            step.after.iter().try_for_each(|earlier| writeln!(out, "  t{earlier} -> t{index};"))?;
        }
        writeln!(out, "}}")
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
