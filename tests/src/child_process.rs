//! Gives a test a process to itself, by running it again in a child.

use std::process::{Command, Output};
use std::{env, io, thread};

const CHILD: &str = "GPULANES_TEST_CHILD";
/// A test body that exits the process itself must print this first.
pub const REACHED_THE_END: &str = "the child reached its end";

/// Runs `body` in a child process, which must exit with status zero.
pub fn in_child_process(body: impl FnOnce()) {
    in_child_process_with(Command::output, body);
}

/// Like [`in_child_process`], but `run` runs the child's command, and so can change its environment.
pub fn in_child_process_with(
    run: impl FnOnce(&mut Command) -> io::Result<Output>,
    body: impl FnOnce(),
) {
    if env::var_os(CHILD).is_some() {
        body();
        return println!("{REACHED_THE_END}");
    }
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let child = run(command.args(["--exact", &test, "--nocapture"]).env(CHILD, "1")).unwrap();
    let output = String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into_owned();
    assert!(
        child.status.success() && output.contains(REACHED_THE_END),
        "{}\n{output}",
        child.status
    );
}
