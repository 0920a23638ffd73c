//! The `gpulanes` program, as a user runs it.

mod bench;
mod installations;
mod limits;
mod machines;
mod models;
mod precision;
mod stand_ins;

use std::env;
use std::process::Command;

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", self.stderr))
    }

    #[track_caller]
    fn assert_refused(&self, status: i32, words: &str) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert!(self.stderr.contains(words), "{:?} lacks {words:?}", self.stderr);
    }
}

/// A pack for a GPU host has the program beside its tests.
fn program() -> Command {
    let packed = env::current_exe().unwrap().with_file_name("gpulanes");
    Command::new(if packed.is_file() { packed } else { env!("CARGO_BIN_EXE_gpulanes").into() })
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        status: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

fn gpulanes(arguments: &[&str], variables: &[(&str, &std::path::Path)]) -> Outcome {
    run(program().args(arguments).envs(variables.iter().copied()))
}
