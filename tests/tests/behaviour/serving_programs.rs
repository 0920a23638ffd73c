//! Compares seeded random programs with a simple interpreter. The programs use several devices,
//! priorities, tokens, failures and cancellations. The interpreter is told which tasks were
//! cancelled, and predicts everything else.

use std::time::{Duration, Instant};

use gpulanes::{Completion, DType, DeviceKind, Error, Priority, Runtime, Scope, Tensor, Token};
use gpulanes_tests::values::constant;
use gpulanes_tests::{Fixture, on_every_device};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

on_every_device!(random_programs_agree_with_the_interpreter);

const STEPS: usize = 300;
const VARIABLES: usize = 6;
const TOKENS: usize = 2;
/// The runtime has two devices of the fixture's kind, a CPU device and the device for host tasks.
const DEVICES: usize = 4;

#[derive(Debug)]
enum Action {
    Fill(f32),
    Add(usize, usize),
    Fail,
    Read,
}

struct Step {
    action: Action,
    variable: usize,
    reads_token: Option<usize>,
    writes_token: Option<usize>,
    may_be_cancelled: bool,
    outcome: Box<dyn FnOnce() -> Result<Option<Vec<f32>>, Error>>,
}

fn on_device(scope: &Scope, device: usize) -> Scope {
    if device == DEVICES - 1 { scope.on_host() } else { scope.on(device) }.unwrap()
}

fn submit_program(rt: &Runtime, rng: &mut StdRng) -> Vec<Step> {
    let len = [1, 700, 40_000][rng.random_range(0..3)];
    let device_of = |tensor: &Tensor| tensor.device().unwrap_or(DEVICES - 1);
    let mut variables =
        Vec::from_iter((0..VARIABLES).map(|at| constant(&on_device(rt, at % DEVICES), len, 0.0)));
    let (tokens, mut request, mut steps) =
        ([(); TOKENS].map(|()| Token::new()), rt.scope(), Vec::new());
    while steps.len() < STEPS {
        if rng.random_ratio(1, 15) {
            std::mem::replace(&mut request, rt.scope()).cancel();
        }
        let may_be_cancelled = rng.random_ratio(1, 8);
        let mut scope = match may_be_cancelled {
            true => request
                .with_deadline(Instant::now() + Duration::from_micros(rng.random_range(0..3000))),
            false => rt.scope(),
        };
        if rng.random_ratio(1, 5) {
            scope = scope.with_priority(Priority::Urgent);
        }
        let [reads_token, writes_token] =
            [(); 2].map(|()| rng.random_ratio(1, 6).then(|| rng.random_range(0..TOKENS)));
        scope = reads_token.map_or(scope.clone(), |token| scope.reading(&tokens[token]));
        scope = writes_token.map_or(scope.clone(), |token| scope.writing(&tokens[token]));

        let [variable, a, b] = [(); 3].map(|()| rng.random_range(0..VARIABLES));
        let target = &variables[variable];
        let action = match rng.random_range(0..20) {
            0..5 => Action::Fill(rng.random_range(0..1000) as f32),
            5 if target.device().is_none() => Action::Fail,
            5..9 => Action::Read,
            _ => Action::Add(a, b),
        };
        let moves = rng.random_ratio(1, 3);
        let scope =
            on_device(&scope, if moves { rng.random_range(0..DEVICES) } else { device_of(target) });
        let written = match action {
            Action::Fill(value) if moves => scope.full(DType::F32, [len], value).submit(),
            Action::Fill(value) => scope.fill(target, value).submit(),
            Action::Add(..) if moves => scope.add(&variables[a], &variables[b]).submit(),
            Action::Add(..) => scope.add(&variables[a], &variables[b]).overwrite(target).submit(),
            Action::Fail => {
                let task = scope.host_task("failing", |_| Err("on purpose".into())).unwrap();
                task.overwrites(target).submit().map(|_| target.clone())
            }
            Action::Read => Ok(target.clone()),
        };
        let awaited = |done: Completion| Box::new(|| done.wait().map(|()| None)) as _;
        let submitted = written.and_then(|tensor| match action {
            Action::Read => {
                let reading = scope.prepare_read(&tensor).submit()?;
                Ok(Box::new(|| reading.wait().map(Some)) as _)
            }
            _ => {
                variables[variable] = tensor;
                Ok(awaited(variables[variable].ready()))
            }
        });
        match submitted {
            Ok(outcome) => steps.push(Step {
                action,
                variable,
                reads_token,
                writes_token,
                may_be_cancelled,
                outcome,
            }),
            Err(Error::DeadlineExceeded { task: None, .. }) if may_be_cancelled => {}
            Err(error) => panic!("{error}"),
        }
    }
    steps
}

/// Checks each step's outcome, and returns how many tasks did their work. A value of `None` stands
/// for a tensor that is marked with an error.
fn interpret(steps: Vec<Step>, seed: u64) -> usize {
    let (mut values, mut valid_tokens, mut successes) =
        ([Some(0f32); VARIABLES], [true; TOKENS], 0);
    for (index, step) in steps.into_iter().enumerate() {
        let (outcome, case) =
            ((step.outcome)(), format!("seed {seed}, step {index}: {:?}", step.action));
        let was_cancelled = step.may_be_cancelled
            && matches!(outcome, Err(Error::Cancelled { .. } | Error::DeadlineExceeded { .. }));
        let runs = !was_cancelled && step.reads_token.is_none_or(|token| valid_tokens[token]);
        let expected = match step.action {
            Action::Fill(value) => Some(value),
            Action::Add(a, b) => values[a].zip(values[b]).map(|(a, b)| a + b),
            Action::Fail => None,
            Action::Read => values[step.variable],
        };
        let expected = expected.filter(|_| runs);
        assert_eq!(outcome.is_ok(), expected.is_some(), "{case}: {:?}", outcome.err());
        if let Ok(Some(found)) = outcome {
            assert!(found.iter().all(|&value| Some(value) == expected), "{case}: {}", found[0]);
        }
        if !matches!(step.action, Action::Read) {
            values[step.variable] = expected;
        }
        step.writes_token.into_iter().for_each(|token| valid_tokens[token] = expected.is_some());
        successes += usize::from(expected.is_some());
    }
    successes
}

fn random_programs_agree_with_the_interpreter(fixture: &Fixture) {
    let mut successes = 0;
    for round in 0..8 {
        let rng = &mut StdRng::seed_from_u64(round);
        let mut settings = || {
            Runtime::builder()
                .lanes([1, 2, 4][rng.random_range(0..3)])
                .urgent_lanes(rng.random_range(0..3))
                .queue_capacity([2, 16, 1024][rng.random_range(0..3)])
                .memory_limit(fixture.mebibytes([64, 1024][rng.random_range(0..2)]))
                .poison_memory(true)
        };
        let (second, cpu) = (fixture.device(settings()), settings().device(DeviceKind::Cpu));
        let rt = fixture.runtime(settings().add_device(second).add_device(cpu));
        for seed in (0..5).map(|program| 10 * round + program) {
            successes += interpret(submit_program(&rt, &mut StdRng::seed_from_u64(seed)), seed);
            drop(rt.flush().wait());
            for stats in (0..DEVICES).map(|device| on_device(&rt, device).stats()) {
                assert_eq!(
                    (stats.pending_tasks, stats.live_bytes, stats.retired_bytes),
                    (0, 0, 0),
                    "seed {seed}"
                );
            }
        }
        fixture.clear();
    }
    assert!(successes > 40 * STEPS / 3, "too many tasks failed: only {successes} tasks ran");
}
