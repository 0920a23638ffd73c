//! An invalid call is refused with a message that names its values, and affects nothing that is
//! queued.

use gpulanes::ops::{Cell, CustomOp, Direction, Part, RnnSpec, RnnWeights};
use gpulanes::{DType, DeviceKind, Error, Installation, Layout, Runtime, f16};
use gpulanes_tests::values::{constant, read};
use gpulanes_tests::{Fixture, Gate, on_every_device};

use crate::failures::host_op;

on_every_device!(invalid_calls_are_explained_and_affect_nothing);

#[track_caller]
pub fn refused<T>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.map(drop).expect_err(words).to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}

fn invalid_calls_are_explained_and_affect_nothing(fixture: &Fixture) {
    const HUGE: usize = usize::MAX;
    let foreign = constant(&Runtime::builder().device(DeviceKind::Cpu).build().unwrap(), 1, 0.0);
    let rt = fixture.with_lanes(2);
    let ones = |shape: &[usize]| rt.full(DType::F32, shape, 1.0).submit().unwrap();
    let (x, w, matrix) = (ones(&[1, 4, 5, 5]), ones(&[6, 2, 3, 3]), ones(&[2, 3]));
    let half = rt.full(DType::F16, [2, 3], 1.0).submit().unwrap();
    let gate = Gate::new(fixture);
    gate.hold(&rt, &matrix);
    let queued = rt.add(&matrix, &matrix).submit().unwrap();

    refused(rt.upload([1f32; 5], [2, 3]), "[2, 3] has 6 elements, but the data has 5");
    refused(
        rt.prepare_upload([1f32; 6], [2, 3]).overwrite(&half).submit(),
        "is f16, but f32 is needed",
    );
    refused(matrix.read::<f16>().wait(), "is f32, but f16 is needed");
    refused(rt.empty(DType::F32, [1; 9]).submit(), "is 9, and the limit is 8");
    refused(rt.empty(DType::F32, [0, HUGE, HUGE]).submit(), "the size of [0, ");
    refused(rt.empty(DType::F32, [1 << 50]).submit(), "out of memory");
    refused(rt.copy(&rt.empty(DType::F32, [1]).submit().unwrap()).submit(), "never written");
    refused(rt.copy(&foreign).submit(), "the source belongs to another runtime");
    refused(
        rt.copy(&matrix).overwrite(&matrix).layout(Layout::RowMajor).submit(),
        "for a new tensor",
    );
    refused(rt.add(&matrix, &x).submit(), "[2, 3] and [1, 4, 5, 5] do not broadcast");
    refused(rt.add(&matrix, &half).submit(), "the second term is f16");
    let [left, right] = [0, 1].map(|start| matrix.narrow(1, start, 2).unwrap());
    refused(rt.copy(&left).overwrite(&right).submit(), "the output overlaps the source");
    refused(rt.copy(&left.permute([1, 0]).unwrap()).overwrite(&left).submit(), "overlaps");

    refused(matrix.narrow(1, 2, 2), "[2, 3] has no 2 indices from 2 on along axis 1");
    refused(matrix.narrow(1, HUGE, 2).or(matrix.narrow(2, 0, 0)), "axis 2");
    refused(matrix.permute([0, 0]), "[0, 0] is not an order");
    refused(matrix.reshape([5]), "differ in their number of elements");
    refused(left.reshape([4]), "has no view of shape [4]");

    refused(rt.gemm(&matrix, &matrix).submit(), "[2, 3] cannot be multiplied by [2, 3]");
    refused(rt.gemm(&ones(&[2, 1, 1]), &ones(&[3, 1, 1])).submit(), "cannot be multiplied");
    refused(rt.gemm(&x, &matrix).submit(), "the first factor is [1, 4, 5, 5]");
    refused(rt.gemm(&matrix, &matrix).transpose_a().beta(2.0).submit(), "a beta of 2 needs");
    refused(rt.gemm(&ones(&[1 << 31, 0]), &ones(&[0, 0])).submit(), "is 2147483648");

    let conv = || rt.conv(&x, &w).groups(2);
    refused(rt.conv(&x, &w).submit(), "input [1, 4, 5, 5], filter [6, 2, 3, 3] and 1 group(s)");
    refused(rt.conv(&matrix, &matrix).submit(), "one to three spatial");
    refused(conv().groups(0).submit(), "the groups must divide");
    refused(conv().stride([1, 0]).submit(), "the stride is [1, 0]");
    refused(conv().padding([1]).submit(), "the padding is [1], but 2 value(s)");
    refused(conv().padding([HUGE, 0]).submit(), "the padding is");
    refused(conv().padding([1 << 20; 2]).submit(), "that the output spans");
    refused(conv().dilation([1, 3]).submit(), "along axis 3, the filter [6, 2, 3, 3] spans 7");
    refused(conv().bias(&matrix).submit(), "the bias is [2, 3], but [6] is needed");
    refused(conv().residual(&x).submit(), "but [1, 6, 3, 3] is needed");
    refused(rt.conv(&x, &ones(&[4, 4, 1, 1])).overwrite(&x).submit(), "overlaps the input");

    let spec = RnnSpec::new(Cell::Gru, 3, 2);
    let weights = RnnWeights::new(spec, &ones(&[spec.weight_count().unwrap()])).unwrap();
    let rnn = || rt.rnn(&ones(&[4, 2, 3]), &weights);
    refused(spec.layers(0).weight_count(), "the number of layers is 0");
    refused(
        RnnSpec::new(Cell::Lstm, 1 << 30, 1 << 30).layers(1 << 30).weight_count(),
        "number of weights",
    );
    refused(RnnWeights::new(spec, &matrix), "is [2, 3], but [42] is needed");
    refused(weights.part(0, Direction::Backward, Part::InputBias), "no layer 0 that runs Backward");
    refused(weights.gate(0, Direction::Forward, Part::InputBias, 3), "no gate 3");
    refused(rt.rnn(&matrix, &weights).submit(), "[steps, batch, 3] is needed");
    refused(rt.rnn(&ones(&[65_536, 0, 3]), &weights).submit(), "steps is 65536");
    refused(rnn().lengths([1]).submit(), "1 lengths for 2 sequences");
    refused(rnn().final_cell().submit(), "Gru has no cell state");
    refused(rnn().initial_hidden(&matrix).submit(), "but [1, 2, 2] is needed");

    let op = host_op("mine", || Ok(()));
    refused(rt.custom(&CustomOp::new("hollow")).submit(), "hollow: it has no body");
    refused(
        rt.custom(&op).reads(&matrix).updates(&matrix).submit(),
        "operand 1 overlaps operand 0",
    );
    refused(rt.custom(&op).scratch(HUGE).submit(), "out of memory");

    drop(gate);
    assert_eq!(read(&queued), [2.0; 6]);
    rt.flush().wait().unwrap();
}

#[test]
fn settings_are_checked() {
    let cpu = || Runtime::builder().device(DeviceKind::Cpu);
    refused(cpu().lanes(0).build(), "lanes: 0 is not between 1 and 62");
    refused(cpu().lanes(63).build(), "lanes: 63");
    refused(cpu().queue_capacity(usize::MAX).build(), "queue_capacity");
    refused(cpu().plan_limit(0).build(), "plan_limit: 0");
    refused(cpu().memory_limit(100).build(), "100 bytes is less than one page");
    refused(cpu().memory_limit(usize::MAX).build(), "memory_limit");
    refused("cuda:x".parse::<DeviceKind>(), r#""cuda:x" is not auto"#);
    assert_eq!(cpu().lanes(62).build().unwrap().lanes(), 62);
}

#[test]
fn asking_for_cuda_never_gives_the_cpu() {
    let gpus = Installation::probe(None).unwrap().gpus.map_or(0, |gpus| gpus.len());
    let missing = Runtime::builder().device(DeviceKind::Cuda(gpus)).build();
    assert!(matches!(missing, Err(Error::Unavailable { .. })), "{missing:?}");
    if gpus == 0 {
        let auto = Runtime::builder().build().unwrap();
        assert!(auto.device_kind() == DeviceKind::Cpu && auto.fallback_reason().is_some());
    }
}
