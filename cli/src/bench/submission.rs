//! Submits a set of rows repeatedly, either task by task or as one graph.

use gpulanes::{Error, Graph, Layout, Runtime, Tensor};

use super::case::Case;

pub struct Submission<'a> {
    runtime: &'a Runtime,
    cases: &'a [Case<'a>],
    /// The recorded graph and the output of its last task, unless the rows run task by task.
    graph: Option<(Graph, Tensor)>,
    /// How often one submit runs each row.
    pub passes: usize,
}

impl<'a> Submission<'a> {
    pub fn eager(runtime: &'a Runtime, cases: &'a [Case<'a>]) -> Self {
        Self { runtime, cases, graph: None, passes: 1 }
    }

    /// Records a graph in which each row has `branches` parallel chains. A chain overwrites an output
    /// of its own `depth` times.
    pub fn recorded(
        runtime: &'a Runtime,
        cases: &'a [Case<'a>],
        branches: usize,
        depth: usize,
    ) -> Result<Self, Error> {
        let (recording, mut last) = (runtime.record(), None);
        for case in cases {
            let example = case.submit(runtime, None)?;
            let is_channels_last = example.shape().len() > 2 && example.strides()[1] == 1;
            let layout = if is_channels_last { Layout::ChannelsLast } else { Layout::RowMajor };
            for _ in 0..branches {
                let output =
                    runtime.empty(example.dtype(), example.shape()).layout(layout).submit()?;
                (0..depth).try_for_each(|_| case.submit(&recording, Some(&output)).map(drop))?;
                last = Some(output);
            }
        }
        let graph = Some(recording.finish([]).submit()?).zip(last);
        runtime.flush().wait()?;
        Ok(Self { runtime, cases, graph, passes: branches * depth })
    }

    pub fn runtime(&self) -> &'a Runtime {
        self.runtime
    }

    pub fn rows(&self) -> usize {
        self.cases.len()
    }

    /// The fewest submits that give every lane some work.
    pub fn min_submits(&self) -> usize {
        if self.graph.is_some() { 1 } else { self.runtime.lanes().div_ceil(self.cases.len()) }
    }

    /// Submits the rows once, and returns an output of the last row.
    pub fn submit(&self) -> Result<Tensor, Error> {
        if let Some((graph, output)) = &self.graph {
            return self.runtime.replay(graph, []).submit().map(|_| output.clone());
        }
        let (last, others) = self.cases.split_last().expect("a workload has rows");
        others.iter().try_for_each(|case| case.submit(self.runtime, None).map(drop))?;
        last.submit(self.runtime, None)
    }
}
