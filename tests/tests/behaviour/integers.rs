//! Tensors of integers and booleans.

use std::fmt::Debug;

use gpulanes::ops::Expr;
use gpulanes::{DType, Element, Layout, Scope, Tensor};
use gpulanes_tests::{Fixture, on_every_device};

on_every_device!(
    every_type_moves_through_any_view,
    signed_arithmetic_is_exact_and_wraps,
    unsigned_arithmetic_is_exact_and_wraps,
    fractions_are_computed_in_floats,
    floats_saturate_and_integers_wrap_in_a_cast,
    reductions_are_exact,
    an_image_of_bytes_is_converted_in_a_graph,
    any_byte_is_a_boolean,
    plain_literals_serve_as_labels_generators_and_steps,
);

fn list<T: Element>(rt: &Scope, elements: &[T]) -> Tensor {
    rt.upload(elements.to_vec(), [elements.len()]).unwrap()
}

fn read<T: Element>(tensor: Result<Tensor, gpulanes::Error>) -> Vec<T> {
    tensor.unwrap().read().wait().unwrap()
}

fn evaluated<T: Element>(rt: &Scope, expression: Expr, len: usize) -> Vec<T> {
    read(rt.evaluate(expression, T::DTYPE, [len]).submit())
}

fn every_type_moves_through_any_view(fixture: &Fixture) {
    fn check<T: Element + PartialEq + Debug>(rt: &Scope, of: fn(usize) -> T) {
        let (rows, columns) = (7, 37);
        let x = rt.upload(Vec::from_iter((0..rows * columns).map(of)), [rows, columns]).unwrap();
        let part = x.narrow(1, 1, 33).unwrap().transpose(0, 1).unwrap();
        let expected =
            Vec::from_iter((0..33 * rows).map(|at| of(at % rows * columns + 1 + at / rows)));
        assert_eq!(read::<T>(Ok(part.clone())), expected);
        assert_eq!(read::<T>(rt.copy(&part).submit()), expected);
        assert_eq!(read::<T>(rt.evaluate(&part, T::DTYPE, [33, rows]).submit()), expected);
        let flat = x.reshape([rows * columns]).unwrap();
        assert_eq!(
            read::<T>(rt.gather(&flat, 0, &list(rt, &[3i32, -1, 999])).submit()),
            [of(3), of(258), of(0)]
        );

        // The neighbours of a view that starts at an odd byte stay as they are.
        rt.fill(&flat.narrow(0, 3, 2).unwrap(), 1).submit().unwrap();
        rt.prepare_upload([of(1), of(0)], [2])
            .overwrite(&flat.slice(0, 7..10, 2).unwrap())
            .submit()
            .unwrap();
        assert_eq!(read::<T>(flat.narrow(0, 2, 9)), [2, 1, 1, 5, 6, 1, 8, 0, 10].map(of));
    }
    let rt = &fixture.with_lanes(2);
    check(rt, |at| at % 3 == 1);
    check(rt, |at| at as u8);
    check(rt, |at| at as i8);
    check(rt, |at| at as u16);
    check(rt, |at| at as i16);
    check(rt, |at| at.pow(4) as u32);
    check(rt, |at| at.pow(4) as i32);
    check(rt, |at| at.wrapping_pow(9) as u64);
    check(rt, |at| at.wrapping_pow(9) as i64);
}

/// Every pair of these values is tried, in packets and in the rest after them.
macro_rules! check_all_pairs {
    ($rt:expr, $integer:ty, $values:expr) => {{
        let (rt, values): (&Scope, Vec<$integer>) = ($rt, $values.into());
        let pairs =
            Vec::from_iter(values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))));
        let (left, right): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let (x, y) = (list(rt, &left), list(rt, &right));
        let (a, b) = (|| Expr::from(&x), || Expr::from(&y));
        let check = |found: Vec<$integer>, expected: fn($integer, $integer) -> $integer| {
            assert_eq!(found, Vec::from_iter(pairs.iter().map(|&(a, b)| expected(a, b))));
        };
        let of = |expression| evaluated(rt, expression, pairs.len());
        check(read(rt.add(&x, &y).submit()), <$integer>::wrapping_add);
        check(read(rt.sub(&x, &y).submit()), <$integer>::wrapping_sub);
        check(read(rt.mul(&x, &y).submit()), <$integer>::wrapping_mul);
        check(read(rt.minimum(&x, &y).submit()), Ord::min);
        check(read(rt.div(&x, &y).submit()), |a, b| match (a, b) {
            (0, 0) => 0,
            (_, 0) => [<$integer>::MIN, <$integer>::MAX][usize::from(a > 0)],
            _ => a.wrapping_div(b),
        });
        check(of((a() * b() + 7.0) % b()), |a, b| {
            a.wrapping_mul(b).wrapping_add(7).checked_rem(b).unwrap_or(0)
        });
        check(of(a().less(b()).select(-a(), a().equals(b()))), |a, b| {
            if a < b { a.wrapping_neg() } else { (a == b).into() }
        });
        check(of((a() & b()) ^ (a() | 5.0)), |a, b| (a & b) ^ (a | 5));
        check(of(a() << b()), |a, b| if (0..64).contains(&b) { a << b } else { 0 });
        check(of(a() >> b()), |a, b| if (0..64).contains(&b) { a >> b } else { a >> 63 >> 1 });
        check(of(a().pow(b() & 63.0)), |a, b| a.wrapping_pow((b & 63) as u32));
    }};
}

fn signed_arithmetic_is_exact_and_wraps(fixture: &Fixture) {
    let values = [
        0,
        1,
        -1,
        2,
        51,
        64,
        -1000,
        123_456_789,
        2_654_435_761,
        (1 << 53) + 1,
        i64::MAX,
        i64::MIN,
        -7,
    ];
    let rt = &fixture.with_lanes(1);
    check_all_pairs!(rt, i64, values);
    let (bases, exponent) = (list(rt, &[2i64, 1, -1, 0]), list(rt, &[-3i64]));
    assert_eq!(read::<i64>(rt.pow(&bases, &exponent).submit()), [0, 1, -1, i64::MAX]);
    assert_eq!(read::<i8>(rt.add(&list(rt, &[100i8, -128]), 100.0).submit()), [-56, -28]);
}

fn unsigned_arithmetic_is_exact_and_wraps(fixture: &Fixture) {
    check_all_pairs!(
        &fixture.with_lanes(1),
        u64,
        [0, 1, 3, 63, 64, (1 << 53) + 1, 1 << 63, u64::MAX - 1, u64::MAX]
    );
}

fn fractions_are_computed_in_floats(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let x = || Expr::from(&list(rt, &[7i64, -7]));
    assert_eq!(evaluated::<i64>(rt, x() / 2.0 * 4.0, 2), [14, -14]);
    assert_eq!(evaluated::<i64>(rt, x() * 1.5, 2), [10, -10]);
    assert_eq!(evaluated::<f32>(rt, x() / 2.0, 2), [3.5, -3.5]);
}

fn floats_saturate_and_integers_wrap_in_a_cast(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let floats = list(rt, &[-1e30f32, -1.9, 0.0, 0.5, 255.9, 1e30, f32::NAN]);
    assert_eq!(read::<u8>(rt.cast(&floats, DType::U8).submit()), [0, 0, 0, 0, 255, 255, 0]);
    assert_eq!(
        read::<i32>(rt.cast(&floats, DType::I32).submit()),
        [i32::MIN, -1, 0, 0, 255, i32::MAX, 0]
    );
    assert_eq!(read::<u64>(rt.cast(&floats, DType::U64).submit()), [0, 0, 0, 0, 255, u64::MAX, 0]);
    assert_eq!(
        read::<bool>(rt.cast(&floats, DType::Bool).submit()),
        [true, true, false, true, true, true, true]
    );
    let integers = list(rt, &[-1, 256, (1i64 << 60) + 1]);
    assert_eq!(read::<u8>(rt.cast(&integers, DType::U8).submit()), [255, 0, 1]);
    assert_eq!(
        read::<u64>(rt.cast(&integers, DType::U64).submit()),
        [u64::MAX, 256, (1 << 60) + 1]
    );
    assert_eq!(read::<bool>(rt.cast(&integers, DType::Bool).submit()), [true; 3]);
    assert_eq!(read::<f64>(rt.cast(&list(rt, &[u64::MAX]), DType::F64).submit()), [2f64.powi(64)]);
}

fn reductions_are_exact(fixture: &Fixture) {
    let (rt, len) = (&fixture.with_lanes(1), fixture.scale(5_001, 3_000_001));
    let values = Vec::from_iter((0..len as i64).map(|at| (1 << 60) + 2 * (at * 7919 % 1009) + 1));
    let (x, largest) = (list(rt, &values), values.iter().copied().max().unwrap());
    assert_eq!(
        read::<i64>(rt.sum(&x, [0]).submit()),
        [values.iter().fold(0, |sum, &it| it.wrapping_add(sum))]
    );
    assert_eq!(
        read::<i64>(rt.product(&x, [0]).submit()),
        [values.iter().fold(1, |all, &it| it.wrapping_mul(all))]
    );
    assert_eq!(read::<i64>(rt.max(&x, [0]).submit()), [largest]);
    assert_eq!(
        read::<i64>(rt.argmax(&x, [0]).submit()),
        [values.iter().position(|&it| it == largest).unwrap() as i64]
    );

    let columns = rt.upload([-128i8, -5, -128, -4, -128, -6], [3, 2]).unwrap();
    assert_eq!(read::<i8>(rt.max(&columns, [0]).submit()), [-128, -4]);
    assert_eq!(read::<i64>(rt.argmax(&columns, [0]).submit()), [0, 1]);
    assert_eq!(read::<i8>(rt.mean(&columns, [1]).submit()), [-66, -66, -67]);
    assert_eq!(read::<bool>(rt.max(&list(rt, &[false, true, false]), [0]).submit()), [true]);
}

fn an_image_of_bytes_is_converted_in_a_graph(fixture: &Fixture) {
    let (rt, shape) = (&fixture.with_lanes(2), [1, 3, 9, 7]);
    let recording = rt.record();
    let image = recording.input(DType::U8, shape, Layout::ChannelsLast).unwrap();
    let scaled = recording
        .evaluate((Expr::from(&image) - 128.0) / 64.0, DType::F32, shape)
        .submit()
        .unwrap();
    let inverted = recording.sub(255.0, &image).submit().unwrap();
    let graph = recording.finish([&scaled, &inverted]).submit().unwrap();

    let mut bytes = rt.pinned::<u8>(189).unwrap();
    bytes.iter_mut().zip(60..).for_each(|(byte, value)| *byte = value);
    let outputs = rt.replay(&graph, [&rt.upload(bytes, shape).unwrap()]).submit().unwrap();
    assert_eq!(
        read::<f32>(Ok(outputs[0].clone())),
        Vec::from_iter((60..249u8).map(|it| f32::from(it) / 64.0 - 2.0))
    );
    assert_eq!(read::<u8>(Ok(outputs[1].clone())), Vec::from_iter((60..249).map(|it| 255 - it)));
}

fn any_byte_is_a_boolean(fixture: &Fixture) {
    let rt = &fixture.with_lanes(1);
    let flags = rt.prepare_upload_bytes([0, 1, 2, 255], DType::Bool, [4]).submit().unwrap();
    assert_eq!(read::<bool>(Ok(flags.clone())), [false, true, true, true]);
    assert_eq!(read::<i32>(rt.cast(&flags, DType::I32).submit()), [0, 1, 1, 1]);
    assert!(rt.add(&flags, &flags).submit().unwrap_err().to_string().contains("bool"));

    let mut reused = rt.pinned::<u8>(100).unwrap();
    reused.fill(7);
    drop(reused);
    assert!(rt.pinned::<bool>(100).unwrap().iter().all(|&flag| u8::from(flag) <= 1));
}

/// Rust infers `i32` for such a literal, and programs that were written when only `i64` existed have them.
fn plain_literals_serve_as_labels_generators_and_steps(fixture: &Fixture) {
    let rt = fixture.with_lanes(2);
    let results = [DType::I32, DType::I64].map(|dtype| {
        let [generator, labels, steps] =
            [rt.upload([-42, 7], [2]), rt.upload([2, 0], [2]), rt.upload([0], [])]
                .map(|it| rt.cast(&it.unwrap(), dtype).submit().unwrap());
        let logits = rt.normal(DType::F32, [2, 3], 0.0, 1.0, &generator).submit().unwrap();
        let [mean, square] = [(); 2].map(|()| rt.full(DType::F32, [2, 3], 0).submit().unwrap());
        for _ in 0..3 {
            let gradient = rt.uniform(DType::F32, [2, 3], -1.0, 1.0, &generator).submit().unwrap();
            rt.adam(&logits, &gradient, 0.1, &mean, &square, &steps).submit().unwrap();
        }
        let counts = [generator, steps].map(|it| read::<i64>(rt.cast(&it, DType::I64).submit()));
        assert_eq!(counts, [vec![-42, 11], vec![3]]);
        (read::<f32>(rt.cross_entropy(&logits, &labels).submit()), read::<f32>(Ok(logits)))
    });
    assert_eq!(results[0], results[1]);
}
