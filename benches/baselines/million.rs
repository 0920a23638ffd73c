//! Measures host memory over a million tasks, and processor time once they are done.
#![allow(unsafe_code, reason = "asks the system for this process's usage")]

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpulanes::{DType, Runtime};

use crate::time_per_task;

const QUARTER: usize = 250_000;
const IDLE: Duration = Duration::from_secs(2);

pub fn run() -> Result<()> {
    let runtime = Runtime::builder().lanes(8).build()?;
    let weight = runtime.full(DType::F32, [64], 1.0).submit()?;
    let mut sums = vec![weight.clone(); 8];
    let mut submit = |index: usize| {
        sums[index % 8] = runtime.add(&sums[index % 8], &weight).submit()?;
        Ok(())
    };
    time_per_task(&runtime, 10_000, &mut submit)?;
    println!("after the warm-up: {:.1} MiB resident", resident_mebibytes()?);
    for quarter in 1..=4 {
        let each = time_per_task(&runtime, QUARTER, &mut submit)?;
        let (done, resident) = (quarter * QUARTER, resident_mebibytes()?);
        println!("after {done:>7} adds: {resident:.1} MiB resident, {each:.2} µs a task");
    }
    sleep(Duration::from_millis(100));
    let before = processor_time()?;
    sleep(IDLE);
    println!("idle: {:.2}% of a core", 100.0 * (processor_time()? - before).div_duration_f64(IDLE));
    Ok(runtime.shutdown(None)?)
}

pub fn resident_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

fn processor_time() -> Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
