//! `Attention` and `RotaryEmbedding`. Both are spelled out, and a pass then recognises the attention.

use super::call::Call;
use super::operator::{Operator, many, one};
use super::products::matmul;
use super::slicing::one_side;
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::{Function, Value};

pub(super) const OPERATORS: &[Operator] =
    &[many("Attention", attention), one("RotaryEmbedding", rotate)];

/// An input as `[batch, heads, steps, size]`. One of three axes has as many heads as the attribute `count` says.
fn heads<'a>(call: &Call<'a>, index: usize, count: &str) -> Result<Value<'a>> {
    let x = call.input(index)?;
    match x.shape()[..] {
        [_, _, _, _] => Ok(x),
        [batch, steps, all] => {
            let heads = call.count(count, None)?;
            x.reshape(&[batch, steps, heads, all / heads])?.permute(&[0, 2, 1, 3])
        }
        ref shape => Err(invalid!("its input {index} is {shape:?}, but needs three or four axes")),
    }
}

/// Undoes [`heads`] for a result that is to be like the first input.
fn joined_heads<'a>(call: &Call<'a>, y: Value<'a>) -> Result<Value<'a>> {
    let shape = y.shape();
    match call.x()?.rank() {
        3 => y.permute(&[0, 2, 1, 3])?.reshape(&[shape[0], shape[2], shape[1] * shape[3]]),
        _ => Ok(y),
    }
}

fn attention<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let queries = heads(call, 0, "q_num_heads")?;
    let with_past = |index: usize| {
        let new = heads(call, index, "kv_num_heads")?;
        let past = call.optional(index + 3);
        require!(past.is_none_or(|it| it.rank() == 4), "its past keys and values need four axes");
        Value::concat(&Vec::from_iter(past.into_iter().chain([new])), 2)
    };
    let (keys, values, count) = (with_past(1)?, with_past(2)?, queries.shape()[1]);
    let repeated = |x: Value<'a>| {
        let mut shape = x.shape();
        let own = std::mem::replace(&mut shape[1], count);
        require!(
            own > 0 && count.is_multiple_of(own),
            "{own} heads do not divide the {count} of its queries"
        );
        x.with_axis(2)?.expand(&[shape[0], own, count / own, shape[2], shape[3]])?.reshape(&shape)
    };
    let scale = call.float("scale", (queries.shape()[3] as f32).sqrt().recip())?;
    let scaled = matmul(queries * scale, repeated(keys)?.permute(&[0, 1, 3, 2])?)?;
    let cap = call.float("softcap", 0.0)?;
    let capped = if cap > 0.0 { (scaled / cap).map(Function::Tanh) * cap } else { scaled };
    let masked = masks(call, &capped.shape())?
        .into_iter()
        .reduce(|a, b| a + b)
        .map_or(capped, |mask| capped + mask);
    let precision = call.element("softmax_precision")?.unwrap_or(masked.element());
    let weights = masked.typed(precision).softmax(3, false)?.typed(masked.element());
    let y = joined_heads(call, matmul(weights, repeated(values)?)?)?;
    let (mode, stages) = (call.int("qk_matmul_output_mode", 0)?, [scaled, capped, masked, weights]);
    let shown =
        stages.get(mode as usize).ok_or_else(|| invalid!("its qk_matmul_output_mode is {mode}"))?;
    Ok(vec![y, keys, values, *shown])
}

/// What is added to scores of this `shape`.
fn masks<'a>(call: &Call<'a>, shape: &[usize]) -> Result<Vec<Value<'a>>> {
    let (zero, mut masks) = (call.builder.full(call.x()?.element(), &[], 0.0)?, Vec::new());
    let additive = |is_seen: Value<'a>| is_seen.select(zero, f64::NEG_INFINITY);
    if let Some(mask) = call.optional(3) {
        let mask = if mask.element() == ElementType::Bool {
            additive(mask)
        } else {
            mask.typed(zero.element())
        };
        let mut widths = vec![[0; 2]; mask.rank()];
        // A mask that is too short hides the remaining keys.
        if let Some((last, &len)) = widths.last_mut().zip(mask.shape().last()) {
            last[1] = shape[3].saturating_sub(len);
        }
        masks.push(mask.pad(&widths, f64::NEG_INFINITY)?);
    }
    if call.flag("is_causal")? {
        let past = call.optional(4).map_or(0, |keys| keys.shape()[2]);
        let diagonal = call.builder.full(ElementType::I64, &[], past as f64)?;
        masks.push(additive(one_side([shape[2], shape[3]], diagonal, false)?));
    }
    if let Some(lengths) = call.optional(6) {
        masks.push(additive(
            call.builder.counting(shape[3])?.less(lengths.flattened()?.trailing(3)?),
        ));
    }
    masks.iter().try_for_each(|mask| mask.expand(shape).map(drop))?;
    Ok(masks)
}

fn rotate<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let x = heads(call, 0, "num_heads")?;
    let size = x.shape()[3];
    let half = match call.int("rotary_embedding_dim", 0)? {
        0 => size / 2,
        _ => call.count("rotary_embedding_dim", None)? / 2,
    };
    let angles = |index| {
        let table = call.input(index)?;
        require!(
            table.rank() >= 2,
            "its input {index} is {:?}, but needs two axes or more",
            table.shape()
        );
        let own = call.optional(3).map_or(Ok(table), |positions| table.gather(0, positions))?;
        require!(
            own.rank() == 3 && own.shape()[2] == half,
            "its angles {:?} do not fit {half} pairs",
            own.shape()
        );
        own.with_axis(1)
    };
    let (cos, sin, is_interleaved) = (angles(1)?, angles(2)?, call.flag("interleaved")?);
    let [a, b] = [0, 1].map(|it| {
        if is_interleaved { x.slice(3, it, half, 2) } else { x.narrow(3, it * half, half) }
    });
    let (a, b) = (a?, b?);
    let mut parts = vec![cos * a - sin * b, sin * a + cos * b];
    if is_interleaved {
        let pairs = Value::concat(&[parts[0].trailing(1)?, parts[1].trailing(1)?], 4)?;
        parts = vec![pairs.reshape(&[&x.shape()[..3], &[2 * half]].concat())?];
    }
    parts.push(x.narrow(3, 2 * half, size.saturating_sub(2 * half))?);
    joined_heads(call, Value::concat(&parts, 3)?)
}
