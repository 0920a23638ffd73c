//! A kernel that faults, after which its process can no longer use the GPU.
#![allow(unsafe_code, reason = "launches a kernel that traps")]

use std::time::Duration;

use gpulanes::ops::CustomOp;
use gpulanes::{DeviceKind, Error, Runtime, Token};
use gpulanes_device::GpuDevice;
use gpulanes_device::kernel::{LaunchConfig, Source};
use gpulanes_tests::sim::TRAP;
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Kind, in_child_process};

fn trap(fixture: &Fixture) -> CustomOp {
    let op = CustomOp::new(TRAP).on_cpu(|_| Ok(()));
    if fixture.kind != Kind::Cuda {
        return op;
    }
    let source = r#"extern "C" __global__ void fault() { __trap(); }"#;
    let gpu = GpuDevice::open(0, Default::default()).unwrap();
    let kernel = gpu.kernels().get(&Source::verbatim("fault".into(), source.into())).unwrap();
    let config = LaunchConfig::linear(1, 1);
    // SAFETY: the kernel goes on the task's stream, and touches nothing.
    unsafe { op.on_cuda(move |task| Ok(kernel.launch(task.stream().as_ptr(), config, &[])?)) }
}

/// Loses the device while tasks are pending, and returns the names of the suspects.
fn lose_with_tasks_pending(fixture: &Fixture, serial: bool) -> Vec<String> {
    let cpu = Runtime::builder().device(DeviceKind::Cpu);
    let rt = fixture.runtime(Runtime::builder().serial(serial).add_device(cpu));
    let (cpu, start) = (rt.on(1).unwrap(), Token::new());
    let x = constant(&rt, 64, 1.0);
    x.ready().wait().unwrap();
    let (go, may_go) = std::sync::mpsc::channel::<()>();
    rt.writing(&start).host_task("hold", move |_| Ok(may_go.recv()?)).unwrap().submit().unwrap();
    let culprit = rt.reading(&start).custom(&trap(fixture)).updates(&x);
    let culprit = culprit.cost(Duration::from_micros(5)).submit().unwrap();
    let sums = Vec::from_iter((0..100).map(|_| rt.add(&x, &x).submit().unwrap()));
    let mut futures = vec![culprit, cpu.copy(&sums[0]).submit().unwrap().ready(), rt.flush()];
    futures.extend(sums.iter().map(|sum| sum.ready()));
    rt.health().unwrap();
    go.send(()).unwrap();

    let names = |outcome| match outcome {
        Err(Error::DeviceLost { suspects, .. }) => {
            assert!(suspects.iter().all(|task| task.location.file() == file!()));
            Vec::from_iter(suspects.iter().map(|task| task.name.clone()))
        }
        outcome => panic!("{outcome:?}"),
    };
    let lists = Vec::from_iter(futures.into_iter().map(|future| names(future.wait())));
    assert!(lists.iter().all(|list| *list == lists[0]) && names(rt.health()) == lists[0]);
    assert!(rt.copy(&x).submit().unwrap_err().to_string().contains("in flight: `"));
    cpu.device_health().unwrap();
    assert_eq!(read(&constant(&cpu, 1, 2.0)), [2.0]);
    lists[0].clone()
}

fn every_future_has_the_suspects(fixture: &Fixture) {
    in_child_process(|| assert!(lose_with_tasks_pending(fixture, false).contains(&TRAP.into())));
}

fn serial_mode_names_the_task(fixture: &Fixture) {
    in_child_process(|| assert_eq!(lose_with_tasks_pending(fixture, true), [TRAP]));
}

#[test]
fn every_future_has_the_suspects_when_simulated() {
    Fixture::run(Kind::Simulated, every_future_has_the_suspects);
}

#[test]
fn every_future_has_the_suspects_on_cuda() {
    Fixture::run(Kind::Cuda, every_future_has_the_suspects);
}

#[test]
fn serial_mode_names_the_task_when_simulated() {
    Fixture::run(Kind::Simulated, serial_mode_names_the_task);
}

#[test]
fn serial_mode_names_the_task_on_cuda() {
    Fixture::run(Kind::Cuda, serial_mode_names_the_task);
}
