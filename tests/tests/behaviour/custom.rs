//! What a custom op's body is given.
#![allow(unsafe_code, reason = "a CUDA body calls the driver")]

use cudarc::driver::sys;
use gpulanes::ops::CustomOp;
use gpulanes::{DType, Error, Runtime, f16};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Kind, on_every_device};

on_every_device!(a_body_gets_its_operands_and_scratch);

/// Exchanges two operands of two elements, through nine bytes of scratch memory.
pub fn swap() -> CustomOp {
    let swap = CustomOp::recordable("swap").on_cpu(|mut task| {
        assert!(task.scratch().len() >= 9 && task.operand(2).is_none());
        task.write::<f32>(0)?.swap_with_slice(task.write(1)?);
        Ok(())
    });
    // SAFETY: the body copies between its two dense operands and its scratch memory, on the task's
    // stream.
    unsafe {
        swap.on_cuda(|task| {
            assert!(task.operand(0).unwrap().shape() == [2] && task.pointer(2).is_none());
            assert!(!task.cublas().as_ptr().is_null() && task.cudnn().is_some());
            let [a, b, spare] = [task.pointer(0), task.pointer(1), task.scratch()]
                .map(|at| at.unwrap().as_ptr() as u64);
            for (to, from) in [(spare, a), (a, b), (b, spare)] {
                sys::cuMemcpyAsync(to, from, 8, task.stream().as_ptr().cast()).result()?;
            }
            Ok(())
        })
    }
}

fn a_body_gets_its_operands_and_scratch(fixture: &Fixture) {
    let (rt, swap) = (fixture.with_lanes(2), swap());
    let x = rt.upload([1f32, 2.0, 3.0, 4.0], [4]).unwrap();
    let [low, high] = [0, 2].map(|start| x.narrow(0, start, 2).unwrap());
    rt.custom(&swap).updates(&low).updates(&high).scratch(9).submit().unwrap();
    assert_eq!(read(&x), [3.0, 4.0, 1.0, 2.0]);
}

#[test]
fn a_safe_body_sees_nothing_of_a_blocks_earlier_owner() {
    Fixture::run(Kind::Cpu, |fixture| {
        let rt = fixture.runtime(Runtime::builder().poison_memory(true));
        constant(&rt, 64, 5.0).ready().wait().unwrap();
        let idle = CustomOp::new("idle").on_cpu(|mut task| {
            assert!(task.scratch().iter().all(|&byte| byte == 0));
            Ok(())
        });
        let output = rt.empty(DType::F32, [64]).submit().unwrap();
        rt.custom(&idle).overwrites(&output).scratch(256).submit().unwrap();
        assert_eq!(read(&output), [0.0; 64]);
    });
}

#[test]
fn a_safe_body_gets_only_what_it_declared() {
    Fixture::run(Kind::Cpu, |fixture| {
        let rt = fixture.with_lanes(1);
        let greedy = CustomOp::new("greedy").on_cpu(|mut task| {
            assert!(matches!(task.read::<f16>(0), Err(Error::DType { .. })));
            assert!(task.write::<f32>(0).is_err() && task.read::<f32>(1).is_err());
            assert!(task.write::<f32>(1).is_ok() && task.write::<f32>(1).is_err());
            assert_eq!(task.read::<f32>(0)?, [1.0]);
            Ok(task.read::<f32>(2).map(drop)?)
        });
        let task = rt.custom(&greedy).reads(&constant(&rt, 1, 1.0)).updates(&constant(&rt, 1, 2.0));
        let error = task.scratch(4).submit().unwrap().wait().unwrap_err().to_string();
        assert!(error.ends_with("greedy: operand 2 is not declared"), "{error}");
        let gapped = constant(&rt, 4, 0.0).reshape([2, 2]).unwrap().narrow(1, 0, 1).unwrap();
        assert!(matches!(rt.custom(&greedy).reads(&gapped).submit(), Err(Error::Shape { .. })));
    });
}
