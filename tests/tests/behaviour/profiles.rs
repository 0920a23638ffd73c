//! A profile names each task of a graph with its algorithm and kernels, and changes nothing.

use gpulanes::{DType, Layout, Runtime, RuntimeBuilder, TaskProfile, block_on};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Kind, on_every_device};

use crate::refusals::refused;

on_every_device!(each_task_has_an_entry, it_writes_no_tensor);

/// The profile of a small 16-bit convolution with an epilogue, a sum and a product.
fn profile(fixture: &Fixture, builder: RuntimeBuilder) -> Vec<TaskProfile> {
    let (rt, layout) = (fixture.runtime(builder), Layout::ChannelsLast);
    let full = |shape: &[usize]| rt.full(DType::F16, shape, 0.125).layout(layout).submit().unwrap();
    let (recording, shape) = (rt.record(), [1, 16, 8, 8]);
    let x = recording.input(DType::F16, shape, layout).unwrap();
    let y = recording.conv(&x, &full(&[16, 16, 1, 1])).epilogue(|y| y.tanh()).submit().unwrap();
    let sum = recording.add(&x, &y).layout(Layout::RowMajor).submit().unwrap();
    let matrix = sum.reshape([32, 32]).unwrap();
    let product = recording.gemm(&matrix, &matrix).submit().unwrap();
    assert_eq!(recording.tasks(), 3);
    let graph = recording.finish([&product]).submit().unwrap();
    block_on(rt.profile(&graph, [&full(&shape)])).unwrap().unwrap()
}

fn each_task_has_an_entry(fixture: &Fixture) {
    let tasks = profile(fixture, Runtime::builder());
    assert_eq!(Vec::from_iter(tasks.iter().map(|task| &*task.op)), ["conv", "add", "gemm"]);
    assert!(tasks.iter().all(|task| task.kernels.is_empty() == (fixture.kind != Kind::Cuda)));
    if fixture.kind == Kind::Cuda {
        assert_eq!(tasks[1].kernels, ["sum_f16x1"]);
        let turing = profile(fixture, Runtime::builder().max_compute_capability(7, 5));
        assert!(turing[2].algorithm.as_ref().unwrap().starts_with("cuBLAS"), "{turing:?}");
    }
}

#[test]
fn a_cap_on_the_capability_leaves_the_tensor_core_kernel_out() {
    Fixture::run(Kind::Cuda, |fixture| {
        let conv = |major, minor| {
            profile(fixture, Runtime::builder().max_compute_capability(major, minor)).remove(0)
        };
        let turing = conv(7, 5);
        assert!(turing.algorithm.unwrap().starts_with("cuDNN"));
        assert_eq!(turing.kernels.last().unwrap(), "map_tanh_f16");
        if gpulanes_device::cuda::gpus().unwrap()[0].capability < (8, 0) {
            return gpulanes_tests::skip("the tensor-core kernel needs compute capability 8.0");
        }
        let ampere = conv(8, 0);
        assert!(ampere.algorithm.unwrap().starts_with("mma"));
        assert!(matches!(&ampere.kernels[..], [name] if name.ends_with("_tanh_f16")));
    });
}

fn it_writes_no_tensor(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let (given, recording) = (constant(&rt, 4, 1.0), rt.record());
    let input = recording.input(DType::F32, [4], Layout::RowMajor).unwrap();
    recording.add(&input, 1.0).overwrite(&input).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    assert_eq!(block_on(rt.profile(&graph, [&given])).unwrap().unwrap().len(), 1);
    assert_eq!(read(&given), [1.0; 4]);
    refused(block_on(rt.profile(&graph, [])).unwrap(), "the graph has 1 input(s), but got 0");

    let recording = rt.record();
    recording.fill(&given, 2.0).submit().unwrap();
    let graph = recording.finish([]).submit().unwrap();
    refused(block_on(rt.profile(&graph, [])).unwrap(), "writes a tensor from outside");
}
