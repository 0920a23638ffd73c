//! Gives a test a process to itself, by running it again in a child.

use std::process::Command;
use std::{env, thread};

use crate::skip;

const CHILD: &str = "GPULANES_TEST_CHILD";
/// A test body that exits the process itself must print this first.
pub const REACHED_THE_END: &str = "the child reached its end";

/// Runs `body` in a child process, which must exit with status zero.
pub fn in_child_process(body: impl FnOnce()) {
    if !cfg!(target_os = "linux") {
        return skip("it needs /proc");
    }
    if env::var_os(CHILD).is_some() {
        body();
        return println!("{REACHED_THE_END}");
    }
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let child = command.args(["--exact", &test, "--nocapture"]).env(CHILD, "1").output().unwrap();
    let output = String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into_owned();
    assert!(
        child.status.success() && output.contains(REACHED_THE_END),
        "{}\n{output}",
        child.status
    );
}
