//! One model at many widths: its memory, and how long new and known widths take.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpulanes::{DType, Runtime};
use gpulanes_onnx::{Array, Model};

use crate::load;

const COUNT: usize = 200;

fn time(model: &Model, line: &Array) -> Result<Duration> {
    let start = Instant::now();
    model.run([(model.inputs()[0].name(), line)]).wait()?;
    Ok(start.elapsed())
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    let [median, p99, most] = [50, 99, 100].map(|rank| times[(times.len() - 1) * rank / 100]);
    format!("median {median:.2?}, 99th percentile {p99:.2?}, longest {most:.2?}")
}

/// Waits until the graphs have left the arenas that they have outgrown, and prints the memory.
fn print_memory(rt: &Runtime, title: &str) -> Result<()> {
    let mut live = 0;
    while std::mem::replace(&mut live, rt.stats().live_bytes) != live {
        thread::sleep(Duration::from_millis(1000));
    }
    let [live, mapped] = [live, rt.stats().reserved_bytes].map(|it| it as f64 / f64::from(1 << 20));
    let trimmed = mapped - rt.trim()? as f64 / f64::from(1 << 20);
    println!("{title}: {live:.1} MiB live, {mapped:.1} mapped, {trimmed:.1} after a trim");
    Ok(())
}

pub fn run(rt: &Runtime, path: &Path) -> Result<()> {
    let lines = (0..COUNT).map(|index| load::random(&[1, 3, 48, 320 + 8 * index], index));
    let lines = lines.collect::<Result<Vec<_>>>()?;
    let open = || {
        rt.trim()?;
        anyhow::Ok(Model::builder().dtype(DType::F16).graph_limit(COUNT).load(rt, path)?)
    };
    // Rising widths outgrow their arena most often.
    let model = open()?;
    time(&model, &lines[0])?;
    let kernels = rt.stats().kernels.misses;
    let new = lines[1..].iter().map(|line| time(&model, line)).collect::<Result<_>>()?;
    print_memory(rt, "200 rising widths, one at a time")?;
    let new_kernels = rt.stats().kernels.misses - kernels;
    println!("a new width: {}; {new_kernels} kernels for all of them", spread(new));
    let known = (0..1000).map(|_| time(&model, &lines[0])).collect::<Result<_>>()?;
    println!("a known width: {}", spread(known));
    drop(model);

    let model = open()?;
    time(&model, &lines[COUNT - 1])?;
    print_memory(rt, "the widest alone")?;
    drop(model);

    let (model, is_done) = (open()?, AtomicBool::new(false));
    time(&model, &lines[0])?;
    let known = thread::scope(|scope| {
        let requests = std::iter::repeat_with(|| time(&model, &lines[0]));
        let until_done = requests.take_while(|_| !is_done.load(Ordering::Relaxed));
        let known = scope.spawn(|| until_done.collect::<Result<_>>());
        let new = lines.iter().step_by(4).try_for_each(|line| time(&model, line).map(drop));
        is_done.store(true, Ordering::Relaxed);
        new.and(known.join().expect("the client does not panic"))
    })?;
    println!("a known width beside new ones: {}", spread(known));
    Ok(())
}
