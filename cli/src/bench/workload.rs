//! Workload files: JSON Lines, with one independent task on each.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpulanes::ops::Cell;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Debug, PartialEq)]
pub struct Workload {
    /// The workload's name in messages.
    pub name: String,
    pub rows: Vec<Row>,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// The row's line number, counted from one and including blank lines.
    pub line: usize,
    pub task: Task,
}

#[derive(Debug, PartialEq)]
pub enum Task {
    Conv(Conv),
    Rnn(Rnn),
    Gemm(Gemm),
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conv {
    pub input: Vec<usize>,
    pub filter: Vec<usize>,
    pad: Option<Vec<usize>>,
    stride: Option<Vec<usize>>,
    dilation: Option<Vec<usize>>,
    #[serde(default = "one")]
    pub groups: usize,
    #[serde(default)]
    pub bias: bool,
    #[serde(default)]
    pub relu: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rnn {
    pub cell: CellName,
    pub hidden: usize,
    pub batch: usize,
    pub steps: usize,
    input: Option<usize>,
    #[serde(default = "one")]
    pub layers: usize,
    #[serde(default)]
    pub bidirectional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CellName {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    #[serde(default)]
    pub transpose_a: bool,
    #[serde(default)]
    pub transpose_b: bool,
}

fn one() -> usize {
    1
}

impl Conv {
    /// The padding, the stride and the dilation.
    pub fn window(&self) -> [Vec<usize>; 3] {
        let rank = self.input.len().saturating_sub(2);
        [(&self.pad, 0), (&self.stride, 1), (&self.dilation, 1)]
            .map(|(given, neutral)| given.clone().unwrap_or_else(|| vec![neutral; rank]))
    }
}

impl Rnn {
    pub fn input(&self) -> usize {
        self.input.unwrap_or(self.hidden)
    }

    pub fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

impl From<CellName> for Cell {
    fn from(name: CellName) -> Self {
        match name {
            CellName::Lstm => Self::Lstm,
            CellName::Gru => Self::Gru,
            CellName::Tanh => Self::Tanh,
            CellName::Relu => Self::Relu,
        }
    }
}

impl Workload {
    /// Reads the workload at `path`, or the built-in one if there is no path.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::parse("the built-in workload".into(), include_bytes!("builtin.jsonl"));
        };
        let name = path.display().to_string();
        let bytes = fs::read(path).with_context(|| format!("{name} cannot be read"))?;
        Self::parse(name, &bytes)
    }

    /// Names a row by its file and line, for messages.
    pub fn locate(&self, line: usize) -> String {
        format!("{}, line {line}", self.name)
    }

    fn parse(name: String, bytes: &[u8]) -> Result<Self> {
        let is_utf16 = matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        ensure!(!is_utf16, "{name} is UTF-16; save it as UTF-8");
        let mut workload = Self { name, rows: Vec::new() };
        // A file that was made by joining others can have a byte-order mark on any line.
        for (line, text) in (1..).zip(lines(bytes)) {
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
            if !text.trim_ascii().is_empty() {
                let task = parse_task(text).with_context(|| workload.locate(line))?;
                workload.rows.push(Row { line, task });
            }
        }
        ensure!(!workload.rows.is_empty(), "{} has no tasks", workload.name);
        Ok(workload)
    }
}

/// Splits at LF, CRLF or CR.
fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let at_feeds = bytes.split(|&byte| byte == b'\n');
    at_feeds.flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'))
}

fn parse_task(text: &[u8]) -> Result<Task> {
    let mut fields: Map<String, Value> = serde_json::from_slice(text).map_err(|error| {
        // The parser sees one line at a time, so the line number in its message is always one.
        let problem = error.to_string().replace("at line 1 column", "at column");
        anyhow!("this is not a JSON object: {problem}")
    })?;
    let op =
        fields.remove("op").context(r#"there is no "op"; it must be "conv", "rnn" or "gemm""#)?;
    Ok(match op.as_str() {
        Some("conv") => Task::Conv(parse_fields(fields)?),
        Some("rnn") => Task::Rnn(parse_fields(fields)?),
        Some("gemm") => Task::Gemm(parse_fields(fields)?),
        _ => bail!(r#"the op {op} is not "conv", "rnn" or "gemm""#),
    })
}

fn parse_fields<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| anyhow!("{error}"))
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = |dims: &[usize]| dims.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        match self {
            Self::Conv(conv) => write!(f, "conv {} * {}", by(&conv.input), by(&conv.filter)),
            Self::Rnn(rnn) => {
                let cell = format!("{:?}", rnn.cell).to_lowercase();
                write!(f, "{cell} hidden {}, batch {}, {} steps", rnn.hidden, rnn.batch, rnn.steps)
            }
            Self::Gemm(gemm) => write!(f, "gemm {}", by(&[gemm.m, gemm.n, gemm.k])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GEMM: &str = r#"{"op":"gemm","m":1,"n":2,"k":3}"#;

    fn parse(text: &str) -> Result<Workload> {
        Workload::parse("w".into(), text.as_bytes())
    }

    #[test]
    fn marks_line_ends_and_blank_lines_change_only_the_numbering() {
        let clean = parse(GEMM).unwrap().rows.remove(0).task;
        let rows = parse(&format!("\u{feff}{GEMM}\r\n\r\n \t\n{GEMM} \r{GEMM}\n\n")).unwrap().rows;
        assert_eq!(rows.iter().map(|row| row.line).collect::<Vec<_>>(), [1, 4, 5]);
        assert!(rows.iter().all(|row| row.task == clean));
    }

    #[test]
    fn a_bad_line_is_named_with_its_fault() {
        for (line, words) in [
            (r#"{"op":"gemm","m":1,"n":2}"#, "missing field `k`"),
            (r#"{"op":"gemm","m":-1,"n":2,"k":3}"#, "m: invalid value: integer `-1`"),
            (r#"{"op":"gemm","m":1,"n":2,"k":3,"kk":4}"#, "unknown field `kk`"),
            (r#"{"op":"rnn","cell":"elman"}"#, "unknown variant `elman`"),
            (r#"{"op":"pool"}"#, r#"the op "pool""#),
            (r#"{"m":1}"#, r#"no "op""#),
            (r#"{"op":"gemm","#, "at column 13"),
        ] {
            let error = format!("{:#}", parse(&format!("{GEMM}\n\n{line}")).unwrap_err());
            assert!(error.starts_with("w, line 3: ") && error.contains(words), "{error}");
        }
        assert_eq!(parse("\n").unwrap_err().to_string(), "w has no tasks");
    }
}
