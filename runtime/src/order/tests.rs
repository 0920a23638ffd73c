//! Compares areas with plain sets of offsets, and counts the work that histories do.

use std::collections::BTreeSet;
use std::sync::mpsc::{Sender, channel};

use gpulanes_device::{Access, Geometry, ShardId};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::RngSeed;
use proptest::test_runner::TestRunner;

use super::area::Area;
use super::index::COMPARISONS;
use super::{Footprint, RecordedHistory};
use crate::{DType, DeviceKind, Error, Runtime, Scope, Tensor, Token};

const LEN: usize = 720;

type Offsets = BTreeSet<usize>;

fn offsets((start, geometry): &(usize, Geometry)) -> Vec<usize> {
    let axes = geometry.dims.iter().zip(&geometry.strides);
    axes.fold(vec![*start], |offsets, (&dim, &stride)| {
        offsets.iter().flat_map(|at| (0..dim).map(move |i| at + i * stride)).collect()
    })
}

/// The offsets of views that must be disjoint.
fn union(views: &[(usize, Geometry)]) -> Offsets {
    let all = Vec::from_iter(views.iter().flat_map(offsets));
    let set = Offsets::from_iter(all.iter().copied());
    assert_eq!(set.len(), all.len());
    set
}

/// Slices, transposes and reshapes of a buffer of [`LEN`] elements.
fn views() -> impl Strategy<Value = (usize, Geometry)> {
    vec((0..4u8, 0..LEN, 0..LEN), 0..8).prop_map(|steps| {
        let (mut start, mut view) = (0, Geometry::contiguous(&[LEN]));
        for (kind, a, b) in steps {
            let (axis, other) = (a % view.dims.len(), b % view.dims.len());
            if kind == 0 {
                let (skipped, step) = (b % view.dims[axis].div_ceil(3), 1 + a / 7 % 5);
                start += skipped * view.strides[axis];
                view.dims[axis] = (view.dims[axis] - skipped).div_ceil(step);
                view.strides[axis] *= step;
            } else if kind == 1 {
                view.dims[axis] -= b % view.dims[axis].div_ceil(2);
                view.dims.swap(axis, other);
                view.strides.swap(axis, other);
            } else {
                let factor = |from, len: usize| (from..=len).find(|n| len.is_multiple_of(*n));
                let outer = factor(1 + a % 30, view.len()).unwrap_or(1);
                let inner = factor(1 + b % 9, view.len() / outer).unwrap_or(1);
                let dims = [outer, view.len() / outer / inner, inner];
                if let Some(reshaped) = view.reshaped(&dims) {
                    assert_eq!(offsets(&(0, reshaped)), offsets(&(0, view)));
                    view = reshaped;
                }
            }
        }
        (start, view)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn areas_behave_as_sets_of_offsets(a in views(), b in views(), divisor in 1..50usize) {
        let [own, other] = [a, b].map(|(start, geometry)| Area::of_view(start, &geometry));
        let [a, b] = [a, b].map(|view| union(&[view]));
        let (mut inside, mut outside) = (Vec::new(), Vec::new());
        own.split(&other, |piece, is_inside| {
            piece.add_views(if is_inside { &mut inside } else { &mut outside });
        });
        prop_assert_eq!(union(&inside), &a & &b);
        prop_assert_eq!(union(&outside), &a - &b);
        prop_assert_eq!(own.overlaps(&other), !a.is_disjoint(&b));
        prop_assert_eq!(own.contains(&other), a.is_superset(&b));
        prop_assert!(a.iter().all(|at| own.remainders(divisor).contains(&(at % divisor))));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(100) })]

    #[test]
    fn a_recording_orders_exactly_the_conflicts(steps in vec((views(), 0..3usize), 1..16)) {
        let mut history = RecordedHistory::new(LEN);
        let (mut written, mut inherited) = (Offsets::new(), Offsets::new());
        let mut earlier = Vec::<(Offsets, Access, BTreeSet<usize>)>::new();
        for (step, (view, access)) in steps.into_iter().enumerate() {
            let access = [Access::Read, Access::Update, Access::Overwrite][access];
            let (footprint, own) = (Footprint::of_view(view.0, &view.1), union(&[view]));
            let mut after = Vec::new();
            history.find_edges(&footprint, access, &mut after);
            let mut ancestors = BTreeSet::from_iter(after.iter().copied());
            ancestors.extend(after.iter().flat_map(|&step| &earlier[step].2));
            for (index, (other, other_access, _)) in earlier.iter().enumerate() {
                match [access, *other_access] != [Access::Read; 2] && !own.is_disjoint(other) {
                    true => prop_assert!(ancestors.contains(&index)),
                    false => prop_assert!(!after.contains(&index)),
                }
            }
            prop_assert_eq!(history.is_written(&footprint), own.is_subset(&written));
            history.add(&footprint, access, step);
            inherited.extend(own.difference(&written).filter(|_| access != Access::Overwrite));
            written.extend(own.iter().filter(|_| access != Access::Read));
            earlier.push((own, access, ancestors));
        }
        prop_assert_eq!(history.overwrites_all(), written.len() == LEN && inherited.is_empty());
        prop_assert_eq!(Offsets::from_iter(history.written().iter().flat_map(offsets)), written);
        prop_assert_eq!(Offsets::from_iter(history.inherited().iter().flat_map(offsets)), inherited);
    }
}

#[test]
fn the_pieces_of_a_slice_do_not_grow_with_its_gaps() {
    let every = |step: usize| {
        let mut geometry = Geometry::contiguous(&[(1usize << 40).div_ceil(step)]);
        geometry.strides[0] = step;
        Area::of_view(0, &geometry)
    };
    for (a, b) in [(1, 2), (2, 3), (3, 2), (2, 1_000_003), (1_000_003, 2), (1, 1 << 20)] {
        let mut pieces = 0;
        every(a).split(&every(b), |_, _| pieces += 1);
        assert!(pieces < 12, "steps {a} and {b} give {pieces} pieces");
    }
}

/// Returns one of `count` disjoint parts of a vector of `16 * count` elements.
type Part = fn(&Tensor, usize, usize) -> Tensor;

const PARTS: [(&str, Part); 3] = [
    ("rows", |flat, _, index| flat.narrow(0, 16 * index, 16).unwrap()),
    ("columns", |flat, count, index| {
        flat.reshape([16, count]).unwrap().narrow(1, index, 1).unwrap()
    }),
    ("tiles", |flat, count, index| {
        let band = flat.reshape([40, count / 10 * 4]).unwrap().narrow(0, index % 10 * 4, 4);
        band.unwrap().narrow(1, index / 10 * 4, 4).unwrap()
    }),
];

/// Each kind of part is written, read and written again, in a scattered order.
#[test]
fn the_comparisons_for_each_task_do_not_grow_with_the_number_of_parts() {
    const COUNT: usize = 2000;
    let rt = Runtime::builder().device(DeviceKind::Cpu).lanes(2).queue_capacity(4 * COUNT);
    let rt = rt.build().unwrap();
    for (name, part) in PARTS {
        for mode in ["running", "pending", "recorded"] {
            let (recording, (pending, open)) = (rt.record(), gated(&rt));
            let scope = match mode {
                "running" => rt.scope(),
                "pending" => pending,
                _ => recording.scope(),
            };
            let flat = scope.empty(DType::F32, [16 * COUNT]).submit().unwrap();
            let parts = Vec::from_iter((0..COUNT).map(|at| part(&flat, COUNT, at * 773 % COUNT)));
            COMPARISONS.set(0);
            parts.iter().for_each(|part| drop(scope.fill(part, 1.0).submit().unwrap()));
            parts.iter().for_each(|part| drop(scope.copy(part).submit().unwrap()));
            parts.iter().for_each(|part| drop(scope.fill(part, 2.0).submit().unwrap()));
            scope.copy(&flat).submit().unwrap();
            let per_task = COMPARISONS.get() / (3 * COUNT);
            assert!(per_task < 40, "{mode} {name}: {per_task} comparisons for each task");
            drop(open);
            rt.flush().wait().unwrap();
        }
    }
}

#[test]
fn recorded_columns_are_bound_as_one_view() {
    let (mut history, mut column) = (RecordedHistory::new(256 * 200), Geometry::contiguous(&[256]));
    column.strides[0] = 200;
    for step in 0..200 {
        history.add(&Footprint::of_view(step * 77 % 200, &column), Access::Update, step);
    }
    assert_eq!([history.written().len(), history.inherited().len()], [1, 1]);
}

#[test]
fn recorded_slices_with_many_different_steps_are_bound_as_few_views() {
    const LEN: usize = 1 << 30;
    let mut history = RecordedHistory::new(LEN);
    for step in 2..100 {
        let mut slice = Geometry::contiguous(&[LEN.div_ceil(step)]);
        slice.strides[0] = step;
        history.add(&Footprint::of_view(0, &slice), Access::Update, step);
    }
    assert!(!history.is_written(&Footprint::whole(LEN)));
    assert!(history.written().len() < 100 && history.inherited().len() < 2000);
}

/// The inherited and written elements of a recording that overwrites `views` and then reads all.
fn bound_after_overwrites(len: usize, views: &[(usize, Geometry)]) -> [Offsets; 2] {
    let mut history = RecordedHistory::new(len);
    for (step, (start, geometry)) in views.iter().enumerate() {
        history.add(&Footprint::of_view(*start, geometry), Access::Overwrite, step);
    }
    history.add(&Footprint::whole(len), Access::Read, views.len());
    [history.inherited(), history.written()].map(|it| it.iter().flat_map(offsets).collect())
}

#[test]
fn a_recording_inherits_nothing_from_the_boxes_and_short_slices_that_it_overwrites() {
    let line = |start, len, stride| {
        let mut geometry = Geometry::contiguous(&[len]);
        geometry.strides[0] = stride;
        (start, geometry)
    };
    let grid = |side: usize| {
        let rows = (0..side).step_by(4).map(|at| line(at * side, side, 1));
        Vec::from_iter(rows.chain((0..side).step_by(4).map(|at| line(at, side, side))))
    };
    let slices = Vec::from_iter((40..70).map(|step| line(0, 10_000 / step, step)));
    for (len, views) in [(128 * 128, grid(128)), (300 * 300, grid(300)), (10_000, slices)] {
        let [inherited, written] = bound_after_overwrites(len, &views);
        assert!(written == views.iter().flat_map(offsets).collect());
        assert!(inherited.is_disjoint(&written) && inherited.len() + written.len() == len);
    }
}

fn runtime() -> Runtime {
    Runtime::builder().device(DeviceKind::Cpu).lanes(2).queue_capacity(4096).build().unwrap()
}

/// Returns a scope whose tasks are not issued until the sender is dropped.
fn gated(rt: &Runtime) -> (Scope, Sender<()>) {
    let (token, (open, gate)) = (Token::new(), channel::<()>());
    let gate = parking_lot::Mutex::new(gate);
    let wait = rt.writing(&token).host_task("gate", move |_| {
        _ = gate.lock().recv();
        Ok(())
    });
    wait.unwrap().submit().unwrap();
    // A lane may issue one task behind the running gate.
    rt.writing(&token).host_task("spacer", |_| Ok(())).unwrap().submit().unwrap();
    (rt.scope().reading(&token), open)
}

fn entries(tensor: &Tensor) -> usize {
    tensor.0.buffer.history.entries()
}

#[test]
fn accepting_after_each_pending_write_adds_one_entry() {
    const ROWS: usize = 200;
    let rt = runtime();
    let table = rt.full(DType::F32, [ROWS, 4], 1.0).submit().unwrap();
    let (request, open) = gated(&rt);
    COMPARISONS.set(0);
    for index in 0..ROWS {
        let row = table.narrow(0, index, 1).unwrap();
        request.fill(&row, 9.0).submit().unwrap();
        (0..2).for_each(|_| table.accept_old_contents().unwrap());
        drop(row.ready());
    }
    assert!(entries(&table) <= 2 * ROWS + 1, "{} entries", entries(&table));
    assert!(COMPARISONS.get() < 100 * ROWS, "{} comparisons", COMPARISONS.get());
    let reading = table.read::<f32>();
    request.cancel();
    drop(open);
    assert_eq!(reading.wait().unwrap(), [1.0; 4 * ROWS]);
}

/// The log of writes grows past the length at which it gets an index, and shrinks again.
#[test]
fn a_pending_write_is_found_however_many_others_settle() {
    let (rt, random) = (runtime(), &mut TestRunner::deterministic());
    for _ in 0..200 {
        let table = rt.full(DType::F32, [16, 4], 1.0).submit().unwrap();
        let rows = table.split(0, [1; 16]).unwrap();
        let (held, open) = gated(&rt);
        let mut brief = gated(&rt);
        held.fill(&rows[0], 2.0).submit().unwrap();
        for step in 0..60 {
            match (0..16u8).new_tree(random).unwrap().current() {
                0 => drop(held.fill(&rows[0], 2.0).submit().unwrap()),
                1 => {
                    let (scope, open) = std::mem::replace(&mut brief, gated(&rt));
                    drop(open);
                    scope.flush().wait().unwrap();
                }
                2..7 => drop(table.ready()),
                _ => drop(brief.0.fill(&rows[1 + step % 15], 3.0).submit().unwrap()),
            }
            let ready = rows[0].ready();
            assert!(!ready.is_finished(), "step {step}");
        }
        drop((open, brief));
        rt.flush().wait().unwrap();
    }
}

const SIEVE_LEN: usize = 1 << 24;

/// The multiples of each step from 2 to 39, without the step itself.
fn sieve(x: &Tensor) -> impl Iterator<Item = Tensor> {
    (2..40).map(|step| x.slice(0, 2 * step..SIEVE_LEN, step).unwrap())
}

#[track_caller]
fn assert_few_entries(x: &Tensor) {
    assert!(entries(x) < 700, "{} entries", entries(x));
}

fn ready_at(x: &Tensor, offset: usize) -> Result<(), Error> {
    x.narrow(0, offset, 1).unwrap().ready().wait()
}

#[test]
fn cancelled_slices_with_different_steps_leave_few_entries() {
    let rt = runtime();
    let x = rt.full(DType::F32, [SIEVE_LEN], 1.0).submit().unwrap();
    // There are enough rounds to pass the limit if layers that are hidden stay in the log.
    for slice in (0..20).flat_map(|_| sieve(&x)) {
        let (request, open) = gated(&rt);
        request.fill(&slice, 0.0).submit().unwrap();
        request.cancel();
        drop(open);
        _ = rt.flush().wait();
        assert_few_entries(&x);
    }
    assert!(ready_at(&x, 41 * 43).is_ok());
    assert!(matches!(ready_at(&x, 37 * 41), Err(Error::Cancelled { .. })));
    x.accept_old_contents().unwrap();
    COMPARISONS.set(0);
    x.ready().wait().unwrap();
    assert!(COMPARISONS.get() < 200_000, "{} comparisons", COMPARISONS.get());
}

#[test]
fn slices_with_different_steps_of_an_empty_tensor_leave_few_entries() {
    let rt = runtime();
    let x = rt.empty(DType::F32, [SIEVE_LEN]).submit().unwrap();
    for slice in sieve(&x) {
        rt.fill(&slice, 0.0).submit().unwrap();
        slice.ready().wait().unwrap();
        assert_few_entries(&x);
    }
    assert!(ready_at(&x, 37 * 41).is_ok());
    assert!(matches!(ready_at(&x, 41 * 43), Err(Error::NeverWritten { .. })));
    for start in 0..2 {
        rt.fill(&x.slice(0, start..SIEVE_LEN, 2).unwrap(), 0.0).submit().unwrap();
    }
    COMPARISONS.set(0);
    x.ready().wait().unwrap();
    assert!(COMPARISONS.get() < 200_000, "{} comparisons", COMPARISONS.get());
}

#[test]
fn accepting_slices_with_different_steps_leaves_few_entries() {
    let rt = runtime();
    let [x, y] = [(); 2].map(|()| rt.full(DType::F32, [SIEVE_LEN], 1.0).submit().unwrap());
    let (request, open) = gated(&rt);
    for slice in sieve(&x) {
        request.fill(&slice, 0.0).submit().unwrap();
        x.accept_old_contents().unwrap();
        assert_few_entries(&x);
    }
    request.fill(&y, 0.0).submit().unwrap();
    let ready = x.ready();
    request.cancel();
    drop(open);
    ready.wait().unwrap();
    _ = rt.flush().wait();
    for slice in sieve(&y) {
        slice.accept_old_contents().unwrap();
        assert_few_entries(&y);
    }
    assert!(ready_at(&y, 37 * 41).is_ok());
    assert!(matches!(ready_at(&y, 41 * 43), Err(Error::Cancelled { .. })));
}

#[test]
fn only_the_first_read_compares_hidden_rows_with_the_columns_over_them() {
    const SIDE: usize = 100;
    let rt = runtime();
    let matrix = rt.empty(DType::F32, [SIDE, SIDE]).submit().unwrap();
    let (scope, _open) = gated(&rt);
    for (axis, index) in (0..2).flat_map(|axis| (0..SIDE).map(move |index| (axis, index))) {
        scope.fill(&matrix.narrow(axis, index, 1).unwrap(), 1.0).submit().unwrap();
    }
    scope.copy(&matrix).submit().unwrap();
    COMPARISONS.set(0);
    scope.copy(&matrix).submit().unwrap();
    assert!(COMPARISONS.get() < 20 * SIDE, "{} comparisons", COMPARISONS.get());
}

/// Runs `body` on a new thread whose shard is not the caller's.
fn in_another_shard<T: Send>(body: impl Fn() -> T + Sync) -> T {
    let own = ShardId::current();
    let attempt = || (ShardId::current() != own).then(&body);
    let on_new_thread = || std::thread::scope(|scope| scope.spawn(attempt).join().unwrap());
    std::iter::repeat_with(on_new_thread).flatten().next().unwrap()
}

fn share(rt: &Runtime, weights: &Tensor) {
    while !weights.0.buffer.history.is_shared() {
        in_another_shard(|| drop(rt.copy(weights).submit().unwrap()));
        rt.copy(weights).submit().unwrap();
    }
}

/// This thread stays in the middle of an admission, so the other one could not take the admission lock.
#[test]
fn threads_that_share_only_weights_do_not_wait_for_each_other() {
    let rt = runtime();
    let weights = rt.full(DType::F32, [4], 1.0).submit().unwrap();
    share(&rt, &weights);
    let chain = || {
        let sum = rt.full(DType::F32, [4], 0.0).submit().unwrap();
        let add = |sum: Tensor, _| rt.add(&sum, &weights).submit().unwrap();
        let sum = (0..100).fold(sum, add);
        rt.add(&sum, &weights).overwrite(&sum).submit().unwrap().read::<f32>().wait().unwrap()
    };
    chain();
    let mut sums = Vec::new();
    rt.device().admit_in_shard(&[], &mut Default::default(), |_| {
        sums = in_another_shard(chain);
        true
    });
    assert_eq!(sums, [101.0; 4]);

    rt.fill(&weights, 2.0).submit().unwrap();
    assert!(!weights.0.buffer.history.is_shared() && entries(&weights) < 10);
}

#[test]
fn the_reads_of_threads_that_come_and_go_are_forgotten() {
    let rt = runtime();
    let both = rt.full(DType::F32, [2, 4], 1.0).submit().unwrap();
    let [read, written] = [0, 1].map(|row| both.narrow(0, row, 1).unwrap());
    for _ in 0..400 {
        in_another_shard(|| drop(rt.copy(&read).overwrite(&written).submit().unwrap()));
        rt.flush().wait().unwrap();
    }
    assert!(entries(&both) < 40, "{} entries", entries(&both));
}
