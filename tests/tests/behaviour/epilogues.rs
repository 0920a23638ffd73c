//! An epilogue gives what the same expression gives as a task of its own.

use gpulanes::ops::Expr;
use gpulanes::{DType, Error, Layout, Runtime, Scope, Tensor};
use gpulanes_tests::values::{FLOATS, Placed, Placement, assert_close, random, read, tolerance};
use gpulanes_tests::{Fixture, on_every_device};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::refusals::refused;

on_every_device!(
    convolutions_apply_it_wherever_their_operands_lie,
    products_apply_it_and_then_accumulate,
    it_may_read_the_output,
    it_follows_the_order_of_the_calls,
    it_applies_where_there_is_nothing_to_multiply,
    integers_keep_their_precision,
    the_bias_is_added_as_it_is_without_one,
    a_maximum_keeps_nan,
    mistakes_are_refused,
);

const LAST: Placement = Placement::Whole(Layout::ChannelsLast);

/// Makes random operands.
struct Operands<'a>(&'a Runtime, StdRng);

impl<'a> Operands<'a> {
    fn on(rt: &'a Runtime) -> Self {
        Self(rt, StdRng::seed_from_u64(0))
    }

    fn placed(&mut self, placement: Placement, dtype: DType, shape: &[usize]) -> Placed {
        placement.place(self.0, dtype, shape, &random(&mut self.1, shape, 0.5))
    }

    fn plain(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.placed(Placement::ROW_MAJOR, dtype, shape).tensor
    }
}

/// It uses its argument several times, and has numbers, a comparison and a function.
fn activation(y: Expr) -> Expr {
    y.clone().less(0.25).select(y.clone() * 0.125, y.clone() / (1.0 + (-y).exp()))
}

fn evaluated(scope: &Scope, expression: Expr, like: &Tensor) -> Vec<f32> {
    read(&scope.evaluate(expression, DType::F32, like.shape()).submit().unwrap())
}

fn convolutions_apply_it_wherever_their_operands_lie(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let mut new = Operands::on(&rt);
    // A comparison would magnify the rounding of the reference, so this function is smooth.
    let silu = |y: Expr| y.clone() / (1.0 + (-y).exp());
    for (index, placement) in Placement::ALL.into_iter().enumerate() {
        for dtype in FLOATS {
            let (shape, groups) = ([2, 16, 5, 4], [1, 1, 16][index % 3]);
            let x = new.placed(placement, dtype, &shape).tensor;
            let w = new.placed(LAST, dtype, &[16, 16 / groups, 3, 3]).tensor;
            let [residual, gate, y] = [(); 3].map(|()| new.placed(placement, dtype, &shape));
            let (bias, gain) = (new.plain(dtype, &[16]), new.plain(DType::F32, &[16, 1, 1]));
            let conv = rt.conv(&x, &w).padding([1, 1]).groups(groups).bias(&bias);
            let conv = conv.residual(&residual.tensor);
            let function = |y| silu(y) * &gain + &gate.tensor;

            let plain = conv.clone().submit().unwrap();
            let expected = evaluated(&rt, function(Expr::from(&plain)), &plain);
            conv.epilogue(function).overwrite(&y.tensor).submit().unwrap();
            assert_close(&y.read(), &expected, 2.0 * tolerance(dtype), (placement, dtype));
        }
    }
}

fn products_apply_it_and_then_accumulate(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let mut new = Operands::on(&rt);
    for dtype in FLOATS {
        let close = |found: &Tensor, expected: Vec<f32>, case: &str| {
            assert_close(&read(found), &expected, 2.0 * tolerance(dtype), (case, dtype));
        };
        let (a, b) = (new.plain(dtype, &[3, 5, 8]), new.plain(dtype, &[8, 7]));
        let (shift, c) = (new.plain(DType::F32, &[3, 1, 7]), new.plain(dtype, &[3, 5, 7]));
        let (gemm, function) = (rt.gemm(&a, &b).alpha(0.5), |y: Expr| y.tanh() + &shift);
        let result = function(Expr::from(&gemm.clone().submit().unwrap()));
        let gemm = gemm.epilogue(function);
        close(&gemm.clone().submit().unwrap(), evaluated(&rt, result.clone(), &c), "gemm");
        let expected = evaluated(&rt, result + Expr::from(&c) * -2.0, &c);
        close(&gemm.beta(-2.0).accumulate(&c).submit().unwrap(), expected, "accumulating gemm");

        let (w, bias) = (new.plain(dtype, &[6, 8]), new.plain(dtype, &[6]));
        for shape in [&[8][..], &[4, 8]] {
            let linear = rt.linear(&new.plain(dtype, shape), &w).bias(&bias);
            let plain = linear.clone().submit().unwrap();
            let (result, linear) = (Expr::from(&plain).abs(), linear.epilogue(Expr::abs));
            close(
                &linear.clone().submit().unwrap(),
                evaluated(&rt, result.clone(), &plain),
                "linear",
            );
            let expected = evaluated(&rt, result + &plain, &plain);
            close(&linear.accumulate(&plain).submit().unwrap(), expected, "accumulating linear");
        }
    }
}

fn it_may_read_the_output(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let mut new = Operands::on(&rt);
    for dtype in [DType::F32, DType::F16] {
        let [x, y] = [(); 2].map(|()| new.placed(LAST, dtype, &[1, 8, 6, 6]).tensor);
        let conv = rt.conv(&x, &new.placed(LAST, dtype, &[8, 8, 1, 1]).tensor);
        let product = Expr::from(&conv.clone().submit().unwrap());
        let expected = evaluated(&rt, product.clone() * &y, &y);
        conv.clone().epilogue(|sum| sum * &y).overwrite(&y).submit().unwrap();
        assert_close(&read(&y), &expected, tolerance(dtype), dtype);
        let expected = evaluated(&rt, product * &y + &y, &y);
        conv.epilogue(|sum| sum * &y).accumulate(&y).submit().unwrap();
        assert_close(&read(&y), &expected, tolerance(dtype), dtype);

        let [a, c] = [(); 2].map(|()| new.plain(dtype, &[4, 4]));
        let c = c.permute([1, 0]).unwrap();
        let expected = evaluated(&rt, Expr::from(&rt.gemm(&a, &a).submit().unwrap()) - &c, &c);
        rt.gemm(&a, &a).epilogue(|sum| sum - &c).overwrite(&c).submit().unwrap();
        assert_close(&read(&c), &expected, tolerance(dtype), dtype);
    }
}

fn it_follows_the_order_of_the_calls(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let x = rt.upload([-2f32, 0.125, 3.0], [1, 1, 3]).unwrap();
    let conv = || rt.conv(&x, &rt.upload([1f32], [1, 1, 1]).unwrap());
    let values = |conv: gpulanes::ops::Conv| read(&conv.submit().unwrap());
    assert_eq!(values(conv().relu().epilogue(|y| y - 1.0)), [-1.0, -0.875, 2.0]);
    assert_eq!(values(conv().epilogue(|y| y - 1.0).relu()), [0.0, 0.0, 2.0]);
    assert_eq!(values(conv().epilogue(|y| y)), [-2.0, 0.125, 3.0]);
    assert_eq!(values(conv().epilogue(|_| 7.0.into())), [7.0; 3]);
    // These two differ only in a number, so they share a kernel but must not share a plan.
    assert_eq!(values(conv().epilogue(|y| y * 2.0)), [-4.0, 0.25, 6.0]);
    assert_eq!(values(conv().epilogue(|y| y * 4.0)), [-8.0, 0.5, 12.0]);
    let expected = evaluated(&rt, activation(Expr::from(&x)), &x);
    assert_close(&values(conv().epilogue(activation)), &expected, tolerance(DType::F32), "select");
}

fn it_applies_where_there_is_nothing_to_multiply(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let empty = |shape: &[usize]| rt.full(DType::F32, shape, 0.0).submit().unwrap();
    let (bias, function) = (rt.upload([1f32, 2.0], [2]).unwrap(), |y: Expr| y * 2.0 + 1.0);
    let conv = rt.conv(&empty(&[1, 0, 2]), &empty(&[2, 0, 1])).epilogue(function);
    assert_eq!(read(&conv.clone().submit().unwrap()), [1.0; 4]);
    assert_eq!(read(&conv.bias(&bias).submit().unwrap()), [3.0, 3.0, 5.0, 5.0]);
    let linear =
        |rows| rt.linear(&empty(&[rows, 0]), &empty(&[2, 0])).bias(&bias).epilogue(function);
    assert_eq!(read(&linear(1).submit().unwrap()), [3.0, 5.0]);
    assert!(read(&linear(0).submit().unwrap()).is_empty());
}

fn integers_keep_their_precision(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let ones =
        |shape| rt.full(DType::F16, shape, 1.0).layout(Layout::ChannelsLast).submit().unwrap();
    let large = rt.upload([(1i64 << 40) + 3], [1]).unwrap();
    let conv = rt.conv(&ones([1, 8, 2, 2]), &ones([8, 8, 1, 1]));
    let y = conv.epilogue(|y| y + Expr::from(&large) % 16.0).submit().unwrap();
    assert_eq!(read(&y), [11.0; 32]);
}

/// Each product is 2048.25, which `f16` would round to 2048. So the sum with the bias is 0.25 or 0,
/// depending on where the library rounds, and an epilogue must not change that.
fn the_bias_is_added_as_it_is_without_one(fixture: &Fixture) {
    // Under this cap the convolution is cuDNN's, and the epilogue a kernel of its own.
    let rt = fixture.runtime(Runtime::builder().max_compute_capability(7, 5));
    let full = |shape: &[usize], value| rt.full(DType::F16, shape, value).submit().unwrap();
    let row = (0..64).map(|index| [2048.0, 0.25].get(index).copied().unwrap_or(0.0));
    let (values, bias) = (Vec::from_iter(row).repeat(64), full(&[64], -2048.0));
    let w = Placement::ROW_MAJOR.place(&rt, DType::F16, &[64, 64], &values).tensor;
    let linear = rt.linear(&full(&[8, 64], 1.0), &w).bias(&bias);
    let x = LAST.place(&rt, DType::F16, &[1, 64, 8, 8], &[1.0; 64 * 64]).tensor;
    let conv = rt.conv(&x, &w.reshape([64, 64, 1, 1]).unwrap()).bias(&bias);
    for (plain, negated) in [
        (linear.clone().submit(), linear.epilogue(|y| -y).submit()),
        (conv.clone().submit(), conv.epilogue(|y| -y).submit()),
    ] {
        let expected = Vec::from_iter(read(&plain.unwrap()).iter().map(|value| -value));
        assert_eq!(read(&negated.unwrap()), expected);
    }
}

fn a_maximum_keeps_nan(fixture: &Fixture) {
    let rt = fixture.with_lanes(1);
    for (dtype, groups) in [(DType::F32, 1), (DType::F32, 16), (DType::F16, 1), (DType::F16, 16)] {
        let full = |shape: &[usize], value| rt.full(dtype, shape, value).submit().unwrap();
        let conv = rt.conv(&full(&[1, 16, 8, 8], f32::NAN), &full(&[16, 16 / groups, 3, 3], 1.0));
        let y = conv.groups(groups).bias(&full(&[16], 1.0)).epilogue(|y| y.max(0.0));
        assert!(read(&y.submit().unwrap()).iter().all(|value| value.is_nan()), "{dtype} {groups}");
    }
}

fn mistakes_are_refused(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let ones = |shape: &[usize]| rt.full(DType::F32, shape, 1.0).submit().unwrap();
    let (a, terms) = (ones(&[2, 2]), Vec::from_iter((0..13).map(|_| ones(&[2]))));
    let gemm = || rt.gemm(&a, &a);
    let with_terms = |count| gemm().epilogue(|y| terms[..count].iter().fold(y, |y, term| y + term));
    let linear = rt.linear(&a, &a).bias(&ones(&[2]));
    let largest = linear.epilogue(|y| terms[..12].iter().fold(y, |y, term| y + term));
    assert_eq!(read(&largest.accumulate(&ones(&[2, 2])).submit().unwrap()), [16.0; 4]);
    refused(with_terms(13).submit(), "the number of the epilogue's tensors is 13");
    refused(gemm().epilogue(|y| y + &ones(&[3, 2, 2])).submit(), "does not broadcast to [2, 2]");
    refused(gemm().epilogue(|y| (0..300).fold(y, |y, _| y.sin())).submit(), "more than 256 parts");

    let c = ones(&[2, 2]);
    let row = c.narrow(0, 0, 1).unwrap();
    let overlapping = gemm().epilogue(|y| y + &row).overwrite(&c).submit();
    assert!(matches!(overlapping, Err(Error::Overlap { .. })), "{overlapping:?}");
    let mut escaped = None;
    drop(gemm().epilogue(|y| escaped.insert(y).clone()));
    refused(rt.evaluate(escaped.unwrap(), DType::F32, [2]).submit(), "means nothing outside it");
}
