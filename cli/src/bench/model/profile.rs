//! `--profile`: where a model's time goes, by kernel and by node. The field names are part of
//! the JSON output.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::{self, Write};

use gpulanes_onnx::ProfiledTask;
use serde::Serialize;

#[derive(Serialize)]
pub struct Profile {
    /// The sum of all tasks' times.
    total_us: f64,
    /// The slowest come first.
    by_kernel: Vec<KernelRow>,
    /// The rows are in the order in which they run.
    by_node: Vec<NodeRow>,
}

/// All tasks of one op that use the same algorithm and launch the same kernels.
#[derive(Serialize)]
struct KernelRow {
    op: String,
    algorithm: Option<String>,
    kernels: Vec<String>,
    tasks: usize,
    us: f64,
}

/// All tasks that do the work of the same nodes.
#[derive(Serialize)]
struct NodeRow {
    nodes: Vec<Node>,
    us: f64,
    by_kernel: Vec<KernelRow>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    operator: String,
}

/// A task and its median time in microseconds.
type Timed<'a> = (&'a ProfiledTask, f64);

impl Profile {
    /// `rounds` has one or more profiles of the same graph.
    pub fn new(rounds: &[Vec<ProfiledTask>]) -> Self {
        let median = |index: usize| {
            let mut times = Vec::from_iter(rounds.iter().map(|round| round[index].task.time));
            times.sort_unstable();
            times[times.len() / 2].as_secs_f64() * 1e6
        };
        let tasks = Vec::from_iter(rounds[0].iter().zip((0..rounds[0].len()).map(median)));
        let mut by_kernel = kernel_rows(&tasks);
        by_kernel.sort_by(|a, b| b.us.total_cmp(&a.us));
        let node_row = |tasks: Vec<Timed<'_>>| NodeRow {
            nodes: (tasks[0].0.nodes.iter())
                .map(|node| Node { name: node.name.clone(), operator: node.operator.clone() })
                .collect(),
            us: total(&tasks),
            by_kernel: kernel_rows(&tasks),
        };
        let by_node = grouped(&tasks, |task| &task.nodes).into_iter().map(node_row).collect();
        Self { total_us: total(&tasks), by_kernel, by_node }
    }

    pub fn write_tables(&self, out: &mut impl Write) -> io::Result<()> {
        let share = |us: f64| 100.0 * us / self.total_us.max(f64::MIN_POSITIVE);
        let width = self.by_kernel.iter().map(|row| row.method().len()).fold(14, usize::max);
        writeln!(out, "\nby kernel, of {:.1} µs with one task at a time", self.total_us)?;
        writeln!(out, "        µs   share  tasks  {:width$}  kernels", "op (algorithm)")?;
        for row @ KernelRow { us, tasks, .. } in &self.by_kernel {
            let (method, kernels) = (row.method(), row.kernels.join(", "));
            let line =
                format!("{us:>10.1}  {:>5.1}%  {tasks:>5}  {method:width$}  {kernels}", share(*us));
            writeln!(out, "{}", line.trim_end())?;
        }
        writeln!(out, "\nby node, in order")?;
        writeln!(out, "        µs   share  tasks  {:width$}  nodes", "op (algorithm)")?;
        for row in &self.by_node {
            // The quotes escape whatever in a name would break the line or control a terminal.
            let names = row.nodes.iter().map(|node| format!("{} {:?}", node.operator, node.name));
            let names = match row.nodes.is_empty() {
                true => "the model's inputs and outputs".into(),
                false => Vec::from_iter(names).join(" + "),
            };
            for part @ KernelRow { us, tasks, .. } in &row.by_kernel {
                let (method, share) = (part.method(), share(*us));
                writeln!(out, "{us:>10.1}  {share:>5.1}%  {tasks:>5}  {method:width$}  {names}")?;
            }
        }
        Ok(())
    }
}

impl KernelRow {
    /// The op, and its algorithm if it has a choice of them.
    fn method(&self) -> String {
        match &self.algorithm {
            Some(algorithm) => format!("{} ({algorithm})", self.op),
            None => self.op.clone(),
        }
    }
}

fn kernel_rows(tasks: &[Timed<'_>]) -> Vec<KernelRow> {
    let row = |tasks: Vec<Timed<'_>>| {
        let first = &tasks[0].0.task;
        KernelRow {
            op: first.op.clone(),
            algorithm: first.algorithm.clone(),
            kernels: first.kernels.clone(),
            tasks: tasks.len(),
            us: total(&tasks),
        }
    };
    let groups = grouped(tasks, |it| (&it.task.op, &it.task.algorithm, &it.task.kernels));
    groups.into_iter().map(row).collect()
}

fn total(tasks: &[Timed<'_>]) -> f64 {
    tasks.iter().fold(0.0, |total, (_, us)| total + us)
}

/// Groups the tasks that have the same key, in the order of each group's first task.
fn grouped<'a, K: Eq + Hash>(
    tasks: &[Timed<'a>],
    key: impl Fn(&'a ProfiledTask) -> K,
) -> Vec<Vec<Timed<'a>>> {
    let (mut groups, mut positions) = (Vec::new(), HashMap::new());
    for &(task, us) in tasks {
        let position = *positions.entry(key(task)).or_insert(groups.len());
        if position == groups.len() {
            groups.push(Vec::new());
        }
        groups[position].push((task, us));
    }
    groups
}
