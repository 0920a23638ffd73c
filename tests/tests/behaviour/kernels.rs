//! Kernels that a user writes in CUDA C.
#![allow(unsafe_code, reason = "launches kernels")]

use gpulanes::{DType, Layout};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Kind};

use crate::refusals::refused;

const SOURCE: &str = r#"
extern "C" __global__ void reverse(float *to, const float *from, float scale, long long offset) {
    extern __shared__ float row[];
    row[threadIdx.x] = from[blockIdx.y * blockDim.x + threadIdx.x];
    __syncthreads();
    to[blockIdx.y * blockDim.x + threadIdx.x] = scale * row[blockDim.x - 1 - threadIdx.x] + offset;
}"#;

#[test]
fn the_cpu_device_refuses_a_kernel() {
    Fixture::run(Kind::Cpu, |fixture| {
        refused(
            fixture.with_lanes(1).compile(SOURCE, "reverse").submit(),
            "CUDA kernels need a GPU",
        )
    });
}

#[test]
fn a_kernel_runs_eagerly_and_in_a_graph_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.with_lanes(2);
        refused(
            rt.compile("__global__ void broken() { oops; }", "broken").submit(),
            r#"identifier "oops" is undefined"#,
        );
        refused(rt.compile(SOURCE, "forward").submit(), r#"function "forward""#);
        let kernel = rt.compile(SOURCE, "reverse").submit().unwrap();
        let reverse = |scope: &gpulanes::Scope, x, threads| {
            let y = scope.empty(DType::F32, [2, 3]).submit().unwrap();
            // SAFETY: there is a block for each row and a thread for each of its elements. A launch
            // with another number of threads is refused.
            let launch = unsafe { scope.launch(&kernel, [1, 2, 1], [threads, 1, 1]) };
            (launch.shared_memory(12).overwrites(&y).reads(&x).number(2f32), y)
        };
        let x = rt.upload([1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3]).unwrap();
        refused(
            reverse(&rt, x.clone(), 3).0.number(1i32).submit(),
            "have [8, 8, 4, 8] bytes, but the arguments [8, 8, 4, 4]",
        );
        refused(reverse(&rt, x.clone(), 2000).0.number(1i64).submit(), "[2000, 1, 1] threads");
        refused(
            reverse(&rt, x.clone(), 3).0.shared_memory(1 << 20).submit(),
            "the shared memory is 1048576",
        );
        let other = fixture.with_lanes(1);
        refused(
            reverse(&other, constant(&other, 6, 0.0), 3).0.submit(),
            "the kernel belongs to another runtime",
        );

        let (launch, y) = reverse(&rt, x, 3);
        launch.number(-1i64).submit().unwrap();
        let recording = rt.record();
        let (launch, z) =
            reverse(&recording, recording.input(DType::F32, [2, 3], Layout::RowMajor).unwrap(), 3);
        launch.number(2i64).submit().unwrap();
        let graph = recording.finish([&z]).submit().unwrap();
        drop(kernel);
        assert_eq!(read(&y), [5.0, 3.0, 1.0, 11.0, 9.0, 7.0]);
        assert_eq!(
            read(&rt.replay(&graph, [&y]).submit().unwrap()[0]),
            [4.0, 8.0, 12.0, 16.0, 20.0, 24.0]
        );
    });
}

#[test]
fn each_compiled_kernel_has_its_own_global_variables() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.with_lanes(1);
        let source = r#"__device__ float count; extern "C" __global__ void next(float *x) { *x = ++count; }"#;
        let [first, second] = [(); 2].map(|()| rt.compile(source, "next").submit().unwrap());
        let counts = [&first, &first, &second].map(|kernel| {
            let x = rt.empty(DType::F32, [1]).submit().unwrap();
            // SAFETY: the one thread writes the one element.
            unsafe { rt.launch(kernel, [1; 3], [1; 3]) }.overwrites(&x).submit().unwrap();
            read(&x)[0]
        });
        assert_eq!(counts, [1.0, 2.0, 1.0]);
    });
}
