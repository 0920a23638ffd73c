//! Attention of generated shapes.

use gpulanes::DType;
use gpulanes::ops::Expr;
use gpulanes_tests::values::Placement;

use super::{Draws, assert_agrees_with_the_cpu};

fn attention(draws: &Draws<'_>) -> Vec<f32> {
    let (batch, heads) = (draws.one_of(&[1, 2, 7]), draws.within(1..=6));
    let [queries, keys] = [(); 2].map(|()| draws.one_of(&[1, 5, 16, 33, 64, 128, 197, 300]));
    let key_size = draws.one_of(&[1, 8, 15, 20, 32, 64, 64, 80, 128]);
    let value_size = draws.one_of(&[key_size, key_size, key_size, 6, 40, 128]);
    let placement = draws.one_of(&[
        Placement::ROW_MAJOR,
        Placement::ROW_MAJOR,
        Placement::Misaligned,
        Placement::Reversed,
    ]);
    // The heads lie between the rows and the columns, as they do after a projection.
    let heads_of = |heads, rows, size, scale| {
        let placed = draws.typed(draws.dtype, placement, &[batch, rows, heads, size], scale);
        (placed.tensor.transpose(1, 2).unwrap(), placed)
    };
    let key_heads = draws.one_of(&[heads, heads, 1]);
    let ((q, _), (k, _)) =
        (heads_of(heads, queries, key_size, 4.0), heads_of(key_heads, keys, key_size, 2.0));
    let ((v, _), (y, placed)) =
        (heads_of(key_heads, keys, value_size, 1.0), heads_of(heads, queries, value_size, 1.0));

    let mut task = draws.rt.attention(&q, &k, &v);
    match draws.within(0..=4) {
        0 => task = task.mask(&draws.tensor(Placement::ROW_MAJOR, &[heads, queries, keys])),
        1 => {
            let (signs, low) = (
                draws.floats(&[batch, 1, 1, keys]),
                draws.one_of(&[f64::NEG_INFINITY, f32::MIN.into()]),
            );
            let mask = Expr::from(&signs).less(0.5).select(low, 0.0);
            task = task.mask(&draws.rt.evaluate(mask, DType::F32, signs.shape()).submit().unwrap());
        }
        _ => {}
    }
    if draws.within(0..=2) == 0 {
        task = task.causal();
    }
    task.overwrite(&y).submit().unwrap();
    placed.read()
}

#[test]
fn attention_agrees_with_the_cpu() {
    assert_agrees_with_the_cpu(attention, &[DType::F16, DType::BF16, DType::F16, DType::F32]);
}
