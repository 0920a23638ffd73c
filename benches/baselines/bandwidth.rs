//! Measures the bandwidth of large element-wise ops and reductions against the driver's
//! device-to-device copy.
#![allow(unsafe_code, reason = "the baseline calls the driver")]

use anyhow::Result;
use cudarc::driver::sys;
use gpulanes::ops::CustomOp;
use gpulanes::{DType, Error, Tensor};

use crate::{compare, on_gpu, time_per_task};

const BYTES: usize = 1 << 30;
const COUNT: usize = 8;

/// An op's name, the bytes that it moves as a multiple of one tensor's size, and a function that
/// submits it.
type Row<'a> = (&'a str, f64, &'a dyn Fn() -> Result<Tensor, Error>);

pub fn run() -> Result<()> {
    let rt = &on_gpu(1).build()?;
    let generator = rt.upload([1i64, 0], [2])?;
    // SAFETY: the op copies its first operand to its second, and both are dense and have `BYTES`
    // bytes.
    let copy = unsafe {
        CustomOp::new("copy").on_cuda(|task| {
            let [from, to] =
                [0, 1].map(|index| task.pointer(index).map_or(0, |at| at.as_ptr() as u64));
            Ok(sys::cuMemcpyDtoDAsync_v2(to, from, BYTES, task.stream().as_ptr().cast())
                .result()?)
        })
    };
    println!("{:<24}dtype   GB/s  copy GB/s  share", "1 GiB tensors");
    for dtype in [DType::F32, DType::F16] {
        let random =
            || rt.normal(dtype, [BYTES / dtype.size() / 4096, 4096], 0.0, 1.0, &generator).submit();
        let (x, y, z) = (&random()?, &random()?, &random()?);
        let row = &y.narrow(0, 0, 1)?;
        let rows: [Row<'_>; _] = [
            ("relu", 2.0, &|| rt.relu(x).overwrite(z).submit()),
            ("exp", 2.0, &|| rt.exp(x).overwrite(z).submit()),
            ("add", 3.0, &|| rt.add(x, y).overwrite(z).submit()),
            ("mul by a row", 2.0, &|| rt.mul(x, row).overwrite(z).submit()),
            ("tanh_backward", 3.0, &|| rt.tanh_backward(x, y).overwrite(z).submit()),
            ("sgd", 3.0, &|| rt.sgd(z, x, 0.01).submit()),
            ("sum of all", 1.0, &|| rt.sum(x, [0, 1]).submit()),
            ("sum of each row", 1.0, &|| rt.sum(x, [1]).submit()),
            ("sum of each column", 1.0, &|| rt.sum(x, [0]).submit()),
            ("max of each row", 1.0, &|| rt.max(x, [1]).submit()),
            ("argmax of each row", 1.0, &|| rt.argmax(x, [1]).submit()),
        ];
        for (name, tensors, submit) in rows {
            let [ours, copy] = compare(
                3,
                [&mut || time_per_task(rt, COUNT, |_| Ok(submit().map(drop)?)), &mut || {
                    time_per_task(rt, COUNT, |_| {
                        Ok(rt.custom(&copy).reads(x).overwrites(z).submit().map(drop)?)
                    })
                }],
            )?;
            let [ours, copy] = [tensors / ours, 2.0 / copy].map(|rate| rate * BYTES as f64 / 1e3);
            println!("{name:<24}{dtype:<5}{ours:>7.0}{copy:>11.0}{:>6.0}%", 100.0 * ours / copy);
        }
    }
    Ok(rt.shutdown(None)?)
}
