//! Shapes at the edges of what ops accept.
#![allow(unsafe_code, reason = "counts kernels by capturing a stream")]

use cudarc::driver::sys;
use gpulanes::ops::{Cell, RnnSpec, RnnWeights};
use gpulanes::{DType, Error, Layout, Runtime, Tensor};
use gpulanes_device::ops::conv::{BareConv, Conv, Pass, Window};
use gpulanes_device::ops::{Epilogue, Numerics};
use gpulanes_device::{Backend, Geometry, GpuDevice, Lanes, Stream, TensorDesc};
use gpulanes_tests::values::{Placement, assert_close, random, read, tolerance, write};
use gpulanes_tests::{Fixture, Kind, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;

on_every_device!(
    extents_of_zero_give_empty_outputs_or_zeros,
    a_misaligned_view_follows_an_aligned_one,
    a_depthwise_convolution_has_thousands_of_groups,
    a_sequence_gives_the_same_result_in_a_batch_as_alone,
    strided_transfers_span_many_pieces,
);

fn ones(rt: &Runtime, shape: &[usize]) -> Tensor {
    rt.full(DType::F32, shape, 1.0).submit().unwrap()
}

fn extents_of_zero_give_empty_outputs_or_zeros(fixture: &Fixture) {
    let rt = &fixture.runtime(Runtime::builder().poison_memory(true));
    let conv = |x: &[usize], w: &[usize]| rt.conv(&ones(rt, x), &ones(rt, w));
    let gemm = |a: &[usize], b: &[usize]| rt.gemm(&ones(rt, a), &ones(rt, b));
    let nothing = rt.upload(Vec::<f32>::new(), [0, 3]).unwrap();
    for (output, shape, value) in [
        (conv(&[0, 2, 5], &[3, 2, 2]).submit(), &[0, 3, 4][..], 0.0),
        (conv(&[1, 2, 5], &[0, 2, 2]).submit(), &[1, 0, 4], 0.0),
        (conv(&[1, 2, 0], &[3, 2, 2]).submit(), &[1, 3, 0], 0.0),
        (conv(&[1, 2, 0], &[3, 2, 2]).padding([1]).submit(), &[1, 3, 1], 0.0),
        (conv(&[1, 0, 5], &[3, 0, 2]).bias(&ones(rt, &[3])).submit(), &[1, 3, 4], 1.0),
        (gemm(&[0, 2], &[2, 3]).submit(), &[0, 3], 0.0),
        (gemm(&[0, 4, 2], &[2, 3]).submit(), &[0, 4, 3], 0.0),
        (gemm(&[2, 0], &[0, 3]).submit(), &[2, 3], 0.0),
        (gemm(&[2, 0], &[0, 3]).beta(3.0).accumulate(&ones(rt, &[2, 3])).submit(), &[2, 3], 3.0),
        (rt.add(&nothing, &ones(rt, &[3])).submit(), &[0, 3], 0.0),
        (rt.add(&ones(rt, &[]), &ones(rt, &[])).submit(), &[], 2.0),
    ] {
        let output = output.unwrap();
        assert_eq!(output.shape(), shape);
        assert_eq!(read(&output), vec![value; output.len()], "{shape:?}");
    }
}

fn a_misaligned_view_follows_an_aligned_one(fixture: &Fixture) {
    let (rt, rng) = (&fixture.with_lanes(1), &mut StdRng::seed_from_u64(0));
    let (x_shape, w_shape) = ([1, 8, 8, 64], [64, 64, 3, 3]);
    let (x_values, w_values) = (random(rng, &x_shape, 1.0), random(rng, &w_shape, 0.125));
    let w =
        Placement::Whole(Layout::ChannelsLast).place(rt, DType::F16, &w_shape, &w_values).tensor;
    let [aligned, misaligned] = [Placement::ROW_MAJOR, Placement::Misaligned].map(|placement| {
        let pixels = placement.place(rt, DType::F16, &x_shape, &x_values).tensor;
        let (x, matrix) =
            (pixels.permute([0, 3, 1, 2]).unwrap(), pixels.reshape([64, 64]).unwrap());
        [rt.conv(&x, &w).relu().submit(), rt.gemm(&matrix, &matrix).submit()]
            .map(|y| read(&y.unwrap()))
    });
    for (found, expected) in misaligned.iter().zip(&aligned) {
        assert_close(found, expected, tolerance(DType::F16), "misaligned");
    }
}

fn a_depthwise_convolution_has_thousands_of_groups(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let taps: Vec<_> = (0..2048).flat_map(|channel| [channel as f32, 1.0, 2.0]).collect();
    let w = rt.upload(taps, [2048, 1, 3]).unwrap();
    let y = rt.conv(&ones(rt, &[1, 2048, 34]), &w).groups(2048).submit().unwrap();
    assert!(read(&y).into_iter().eq((0..2048).flat_map(|channel| [channel as f32 + 3.0; 32])));
}

#[test]
fn a_depthwise_convolution_is_not_a_kernel_for_each_group_on_cuda() {
    Fixture::run(Kind::Cuda, |_| {
        let gpu = GpuDevice::open(0, Default::default()).unwrap();
        let mut memory = gpu.reserve(256 << 20).unwrap();
        memory.map(0..256 << 20).unwrap();
        let mut lane = gpu.open_lanes(Lanes { compute: 1, reserved: 0 }).unwrap().remove(0);
        lane.attach().unwrap();
        for (dtype, channels_last) in [(DType::F32, false), (DType::F16, false), (DType::F16, true)]
        {
            let desc = |dims: [usize; 3]| TensorDesc {
                geometry: Geometry::packed_as(&dims, channels_last),
                aligned: true,
            };
            let conv = Conv {
                pass: Pass::Forward,
                dtype,
                x: desc([1, 2048, 34]),
                w: desc([2048, 1, 3]),
                bias: None,
                residual: None,
                y: desc([1, 2048, 32]),
                window: Window::default(),
                groups: 2048,
                prologue: Epilogue::identity(),
                epilogue: Epilogue::identity(),
                accumulate: false,
                in_place: false,
                max_workspace: None,
                numerics: Numerics::default(),
            };
            let [x, w, y, workspace] = [0, 1, 2, 3].map(|index| memory.base() + (index << 20));
            let plan =
                BareConv::new(&conv, &gpu, &lane, &[x, w, y], workspace..usize::MAX).unwrap();
            let (stream, mut graph, mut nodes) =
                (lane.raw_stream().cast(), std::ptr::null_mut(), 0);
            // SAFETY: the call is only captured, and the graph is destroyed without being run.
            unsafe {
                let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
                sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
                let launched = plan.launch(&lane);
                sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
                sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &mut nodes).result().unwrap();
                sys::cuGraphDestroy(graph).result().unwrap();
                launched.unwrap();
            }
            assert!((1..=4).contains(&nodes), "{nodes} nodes for {conv:?}");
        }
    });
}

fn a_sequence_gives_the_same_result_in_a_batch_as_alone(fixture: &Fixture) {
    let (rt, rng) =
        (&fixture.runtime(Runtime::builder().poison_memory(true)), &mut StdRng::seed_from_u64(0));
    let mut operand = |shape: &[usize], scale| rt.upload(random(rng, shape, scale), shape).unwrap();
    let spec = RnnSpec::new(Cell::Lstm, 8, 16).bidirectional(true);
    let weights = RnnWeights::new(spec, &operand(&[spec.weight_count().unwrap()], 0.25)).unwrap();
    let [h0, c0] = [(); 2].map(|()| operand(&[2, 4, 16], 1.0));
    let run = |x: &Tensor, first, lengths: &[usize]| {
        let [h0, c0] = [&h0, &c0].map(|state| state.narrow(1, first, lengths.len()).unwrap());
        let rnn = rt.rnn(x, &weights).initial_hidden(&h0).initial_cell(&c0).lengths(lengths);
        rnn.final_hidden()
            .final_cell()
            .submit()
            .map(|run| [run.output, run.hidden.unwrap(), run.cell.unwrap()])
    };
    for lengths in [[12, 32, 4, 64], [5, 0, 3, 64], [0; 4], [7, 2, 9, 1]] {
        let x = operand(&[64, 4, 8], 1.0);
        let steps = |tensor: &Tensor, row, start, len| {
            tensor.narrow(1, row, 1).unwrap().narrow(0, start, len).unwrap()
        };
        for (row, length) in lengths.into_iter().enumerate() {
            rt.fill(&steps(&x, row, length, 64 - length), f32::NAN).submit().unwrap();
        }
        let [y, hn, cn] = run(&x, 0, &lengths).unwrap();
        for (row, length) in lengths.into_iter().enumerate() {
            let together =
                [steps(&y, row, 0, length), steps(&hn, row, 0, 2), steps(&cn, row, 0, 2)];
            for (together, alone) in
                together.iter().zip(run(&steps(&x, row, 0, length), row, &[length]).unwrap())
            {
                assert_close(&read(together), &read(&alone), 1e-5, (lengths, row));
            }
            assert!(read(&steps(&y, row, length, 64 - length)).iter().all(|&value| value == 0.0));
            assert_eq!(length == 0, read(&together[2]) == read(&steps(&c0, row, 0, 2)));
        }
        let too_long = run(&x, 0, &[1, 65, 1, 1]);
        assert!(
            matches!(too_long, Err(Error::Shape { problem, .. }) if problem.contains("length 65"))
        );
    }
}

fn strided_transfers_span_many_pieces(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    let shape = [3, 7, fixture.scale(31, 531), 301];
    let values: Vec<_> = (0..shape.iter().product()).map(|index: usize| index as f32).collect();
    let placed = Placement::Channels(Layout::ChannelsLast).place(
        &rt,
        DType::F32,
        &shape,
        &vec![0.0; values.len()],
    );
    write(&rt, &placed.tensor, &values);
    assert!(placed.read() == values);
    assert!(read(&rt.copy(&placed.tensor).layout(Layout::RowMajor).submit().unwrap()) == values);
}

#[test]
fn elementwise_ops_reach_past_32_bits_on_cuda() {
    Fixture::run(Kind::Cuda, |fixture| {
        let rt = fixture.with_lanes(1);
        let len = (1 << 31) + 7;
        let x = rt.full(DType::F16, [len], 1.5).submit().unwrap();
        rt.add(&x, &x).relu().overwrite(&x).submit().unwrap();
        for start in [0, len - 16] {
            assert_eq!(read(&x.narrow(0, start, 16).unwrap()), [3.0; 16]);
        }
        let [input, filter] =
            [len, 1].map(|len| x.narrow(0, 0, len).unwrap().reshape([1, 1, len]).unwrap());
        assert!(matches!(rt.conv(&input, &filter).submit(), Err(Error::TooLarge { .. })));
    });
}
