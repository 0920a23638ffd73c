//! Shows on stderr how far the tuner has come, since tuning can take seconds.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use gpulanes::Scope;
use indicatif::ProgressBar;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Without a terminal, a line is printed once in this many polls.
const POLLS_PER_LINE: usize = 20;

/// Calls `work`, and meanwhile shows the progress of the tuner of `scope`'s device.
///
/// On a terminal, the progress is the message of `bar`, or of a spinner if there is no bar. Polling
/// takes the device's locks, so `work` must not be something that is being timed.
pub fn while_tuning<T>(scope: &Scope, bar: Option<&ProgressBar>, work: impl FnOnce() -> T) -> T {
    let spinner = ProgressBar::new_spinner();
    let (bar, mut polls) = (bar.unwrap_or(&spinner), 0);
    let poll = move || {
        let stats = scope.stats();
        let Some(line) = describe(stats.pending_plans, stats.tuning_trials) else { return };
        if !bar.is_hidden() {
            bar.set_message(line);
            bar.tick();
        } else if polls % POLLS_PER_LINE == 0 {
            // Progress that cannot be shown is no reason to stop the work.
            _ = writeln!(io::stderr(), "{line}");
        }
        polls += 1;
    };
    let outcome = poll_during(poll, work);
    spinner.finish_and_clear();
    outcome
}

fn describe(pending: usize, trials: usize) -> Option<String> {
    (pending > 0).then(|| format!("tuning: {pending} problem(s) pending, {trials} trial(s) done"))
}

/// Calls `poll` at intervals on another thread, until `work` returns or panics.
fn poll_during<T>(mut poll: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|threads| {
        let (_working, ended) = mpsc::channel::<()>();
        // If no thread can start, the work is done without a display.
        _ = thread::Builder::new().name("progress".into()).spawn_scoped(threads, move || {
            while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                poll();
            }
        });
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_reported_while_work_waits_and_ends_with_it() {
        let (sender, lines) = mpsc::channel();
        let mut counts = [(0, 0), (3, 7), (1, 12)].into_iter();
        let poll = move || {
            let line = counts.next().and_then(|(pending, trials)| describe(pending, trials));
            line.into_iter().for_each(|line| sender.send(line).unwrap());
        };
        let seen = poll_during(poll, || Vec::from_iter(lines.iter().take(2)));
        assert_eq!(seen[0], "tuning: 3 problem(s) pending, 7 trial(s) done");
        assert_eq!(seen[1], "tuning: 1 problem(s) pending, 12 trial(s) done");
        assert_eq!(lines.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
