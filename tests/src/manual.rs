//! Runs the examples of the manual as doctests. They are here because a packaged crate has no `docs/`.

macro_rules! pages {
    ($($name:ident: $path:literal),* $(,)?) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        struct $name;
    )*};
}

pages!(
    Readme: "README.md",
    GettingStarted: "docs/getting-started.md",
    Embedding: "docs/embedding.md",
    Convolution: "docs/convolution.md",
    Rnns: "docs/rnn.md",
    Training: "docs/training.md",
    Onnx: "docs/onnx.md",
    Batching: "docs/batching.md",
    Precision: "docs/precision.md",
    Graphs: "docs/graphs.md",
    Host: "docs/host.md",
    Memory: "docs/memory.md",
    Traces: "docs/traces.md",
    Recipes: "docs/recipes.md",
);
