//! Runs the handshakes of rules 2, 6, 7 and 9 to 14 through the interleavings and stale reads that
//! the memory model allows. The queues, tasks, idle search, waiters, retry signal and locks are the code that
//! ships.
//!
//! `cargo test -p gpulanes-device --features models models::`

use std::future::poll_fn;
use std::panic::Location;
use std::task::Poll;
use std::time::Duration;

use loom::future::block_on;
use loom::thread::{self, JoinHandle};

use super::config::Priority;
use super::error::Need;
use super::finished::FinishedQueues;
use super::idle::IdleSearch;
use super::job::Job;
use super::lock::AdmissionLock;
use super::mailbox::Message;
use super::ready::{LaneKind, Queued};
use super::retry::RetrySignal;
use super::shard_id::{SHARDS, ShardId};
use super::task::{BatchId, Predecessors, ReadyTasks, RemoteTask, Task, TaskId};
use super::waiters::{Room, Waiters};
use crate::backend::{GpuLane, Lanes, Op, Progress, Role};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::sync::handshake::{Mutex, Parker, fence};
use crate::sync::{Arc, Ordering};
use crate::tensor::Operand;

const ONE_LANE: Lanes = Lanes { compute: 1, reserved: 0 };
const WITH_RESERVED: Lanes = Lanes { compute: 1, reserved: 1 };
const BATCH: BatchId = BatchId { lane: 0, number: 1 };

/// An op that does nothing, with its share key.
struct NoOp(Option<u64>);

#[allow(unsafe_code, reason = "implements a trait's unsafe method, and does nothing in it")]
impl Op for NoOp {
    fn name(&self) -> &str {
        "no-op"
    }

    fn share_key(&self, _: &[Operand]) -> Option<u64> {
        self.0
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        _: &mut GpuLane,
        _: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        Ok(Progress::Issued)
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(2);
    checker.check(model);
}

fn new_queues(lanes: Lanes) -> (Arc<ReadyTasks>, Vec<Parker>) {
    let parkers = Vec::from_iter((0..lanes.for_kernels()).map(|_| Parker::new()));
    let unparkers = Vec::from_iter(parkers.iter().map(|parker| parker.unparker().clone()));
    (Arc::new(ReadyTasks::new(lanes, 4, &unparkers)), parkers)
}

fn new_task(sequence: u64, priority: Priority, predecessors: Predecessors) -> Task {
    keyed_task(sequence, priority, predecessors, None)
}

fn keyed_task(sequence: u64, priority: Priority, links: Predecessors, key: Option<u64>) -> Task {
    let job = Job {
        op: Arc::new(NoOp(key)),
        operands: Vec::new(),
        kind: LaneKind::Compute,
        cost: Some(Duration::ZERO),
        exclusive: false,
        priority,
        is_auxiliary: false,
        group: Arc::default(),
        location: Location::caller(),
        waited: Default::default(),
    };
    let mut task = Task::new(job, true);
    task.node_mut().id = TaskId { sequence, ..TaskId::default() };
    task.link(links);
    task
}

fn independent_task(sequence: u64, priority: Priority) -> Task {
    new_task(sequence, priority, Predecessors::default())
}

/// Starts a worker that takes tasks once, as if they ran for ever. It returns the first of them.
fn spawn_worker(
    ready: &Arc<ReadyTasks>,
    role: Role,
    lane: usize,
    parker: Parker,
) -> JoinHandle<Task> {
    let ready = ready.clone();
    thread::spawn(move || {
        let mut search = IdleSearch::new(ready.clone(), role, lane);
        search.set_searching(true);
        loop {
            if let Some(mut tasks) = ready.take_ready(role) {
                search.stop_searching_and_wake_peer();
                return tasks.remove(0);
            }
            if search.begin_sleep(true) {
                parker.park();
            }
            search.end_sleep(true);
        }
    })
}

fn complete(ready: &ReadyTasks, task: &Task) {
    task.set_visible().into_iter().for_each(|successor| successor.release(ready));
    task.set_complete().into_iter().for_each(std::task::Waker::wake);
}

#[test]
fn no_ready_task_waits_beside_a_sleeping_worker() {
    check(|| {
        let (ready, parkers) = new_queues(Lanes { compute: 2, reserved: 0 });
        let spawn = |(lane, parker)| spawn_worker(&ready, Role::Compute, lane, parker);
        let workers = Vec::from_iter(parkers.into_iter().enumerate().map(spawn));
        (0..2).for_each(|sequence| independent_task(sequence, Priority::Normal).release(&ready));
        let taken = workers.into_iter().map(|worker| worker.join().unwrap().id().sequence);
        assert_eq!(taken.sum::<u64>(), 1);
    });
}

/// The worker that takes the first task may pass over the second, and hide it for a moment.
#[test]
fn a_task_that_was_passed_over_reaches_another_worker() {
    check(|| {
        let (ready, parkers) = new_queues(Lanes { compute: 2, reserved: 0 });
        let task = |key| keyed_task(key, Priority::Normal, Predecessors::default(), Some(key));
        let spawn = |(lane, parker)| spawn_worker(&ready, Role::Compute, lane, parker);
        let workers = Vec::from_iter(parkers.into_iter().enumerate().map(spawn));
        (0..2).for_each(|key| task(key).release(&ready));
        let taken = workers.into_iter().map(|worker| worker.join().unwrap().id().sequence);
        assert_eq!(taken.sum::<u64>(), 1);
    });
}

#[test]
fn a_task_that_turns_urgent_as_it_is_passed_over_reaches_the_reserved_lane() {
    check(|| {
        let (ready, mut parkers) = new_queues(WITH_RESERVED);
        let task = |key| keyed_task(key, Priority::Normal, Predecessors::default(), Some(key));
        let earlier = task(1);
        [task(0), earlier.clone()].into_iter().for_each(|task| task.release(&ready));
        let reserved = spawn_worker(&ready, Role::Reserved, 1, parkers.remove(1));
        let normal = spawn_worker(&ready, Role::Compute, 0, parkers.remove(0));
        let waits = [earlier].into_iter().collect();
        let task = new_task(2, Priority::Urgent, Predecessors { waits, ..Default::default() });
        RemoteTask { ready: ready.clone(), task }.propagate_urgency();
        // The normal lane may take the task while the queue is being sorted, which delays nobody.
        let is_taken = normal.join().unwrap().id().sequence == 1;
        if is_taken {
            independent_task(3, Priority::Urgent).release(&ready);
        }
        assert_eq!(reserved.join().unwrap().id().sequence, if is_taken { 3 } else { 1 });
    });
}

/// The first lane's worker never runs, as if the stand-in kept its lane for ever.
#[test]
fn no_ready_task_waits_for_a_lane_that_a_waiter_has_taken() {
    check(|| {
        let (ready, mut parkers) = new_queues(Lanes { compute: 2, reserved: 0 });
        let mut first_lane = IdleSearch::new(ready.clone(), Role::Compute, 0);
        assert!(first_lane.begin_sleep(true));
        let (lone, submitter) = (independent_task(0, Priority::Normal), ready.clone());
        lone.clone().release(&ready);
        let worker = spawn_worker(&ready, Role::Compute, 1, parkers.remove(1));
        thread::spawn(move || independent_task(1, Priority::Normal).release(&submitter));
        if first_lane.take_for_sleeper(&lone).is_none() {
            // The lane goes back to its worker, which looks at the queues as it does after any sleep.
            first_lane.end_sleep(true);
            first_lane.give_up_search();
        }
        worker.join().unwrap();
    });
}

fn new_lock() -> Arc<AdmissionLock> {
    let pool = gpulanes_pool::Pool::new(256, 256);
    Arc::new(AdmissionLock::new(pool, Arc::new(FinishedQueues::new()), 0))
}

/// Loom checks that the write to each cell is ordered against that of the admission lock's holder.
#[test]
fn the_admission_lock_keeps_every_shard_out_and_sees_all_their_tasks() {
    check(|| {
        let (lock, cells) = (new_lock(), std::rc::Rc::new([0; 2].map(loom::cell::Cell::new)));
        let submitters = [0, 1].map(|number| {
            let (lock, cells, id) = (lock.clone(), cells.clone(), ShardId::new(number));
            thread::spawn(move || {
                let shard = lock.lock_shard(id).or_else(|| lock.lend(id, &[], |it| !it.closed));
                let Some(mut shard) = shard.filter(|_| lock.has_slot_for_each_shard(2 * SHARDS))
                else {
                    return 0;
                };
                let mut task = independent_task(0, Priority::Normal);
                task.node_mut().id = shard.next_id(lock.take_sequence());
                shard.add(task, Default::default());
                cells[id.index()].set(1);
                1
            })
        });
        let mut state = lock.lock();
        state.closed = true;
        let seen = [state.pending(), cells.iter().map(loom::cell::Cell::get).sum::<usize>()];
        drop(state);
        assert_eq!(seen, [submitters.map(|it| it.join().unwrap()).iter().sum::<usize>(); 2]);
    });
}

#[test]
fn shards_that_visit_each_other_neither_deadlock_nor_overlap() {
    check(|| {
        let (lock, cell) = (new_lock(), std::rc::Rc::new(loom::cell::Cell::new(0)));
        let visitors = [0, 1].map(|number| {
            let (lock, cell) = (lock.clone(), cell.clone());
            thread::spawn(move || {
                let _own = lock.lend(ShardId::new(number), &[], |_| true).unwrap();
                let visit = lock.while_idle(ShardId::new(1 - number), || cell.set(cell.get() + 1));
                usize::from(visit.is_some())
            })
        });
        drop(lock.lock());
        let visits = visitors.map(|it| it.join().unwrap());
        assert_eq!(cell.get(), visits.iter().sum::<usize>());
    });
}

#[test]
fn a_reserved_lane_that_turns_busy_hands_urgent_tasks_on() {
    check(|| {
        let (ready, mut parkers) = new_queues(WITH_RESERVED);
        let for_reserved = ready.clone();
        let normal = spawn_worker(&ready, Role::Compute, 0, parkers.remove(0));
        thread::spawn(move || IdleSearch::new(for_reserved, Role::Reserved, 1).publish_free(false));
        independent_task(0, Priority::Urgent).release(&ready);
        assert!(normal.join().unwrap().is_urgent());
    });
}

#[test]
fn a_task_that_turns_urgent_as_it_turns_ready_reaches_the_reserved_lane() {
    check(|| {
        let (ready, mut parkers) = new_queues(WITH_RESERVED);
        let earlier = independent_task(0, Priority::Normal);
        let waits = [earlier.clone()].into_iter().collect();
        let task = new_task(1, Priority::Urgent, Predecessors { waits, ..Default::default() });
        let (worker, releaser) =
            (spawn_worker(&ready, Role::Reserved, 1, parkers.remove(1)), ready.clone());
        thread::spawn(move || earlier.release(&releaser));
        RemoteTask { ready, task }.propagate_urgency();
        assert_eq!(worker.join().unwrap().id().sequence, 0);
    });
}

#[test]
fn a_same_lane_successor_is_handed_over_exactly_once() {
    check(|| {
        let ((ready, _parkers), parent) =
            (new_queues(ONE_LANE), independent_task(0, Priority::Normal));
        let (for_submitter, predecessor) = (ready.clone(), parent.clone());
        let submitter = thread::spawn(move || {
            let links = Predecessors { parent: Some(predecessor.clone()), ..Default::default() };
            let successor = new_task(1, Priority::Normal, links);
            predecessor.add_same_lane_successor(&successor);
            successor.release(&for_submitter);
        });
        let direct = parent.set_issued(BATCH).0.filter(Task::unblock);
        let by_message = (ready.mailbox(0).take() & Message::SUCCESSOR != 0)
            .then(|| parent.take_successor())
            .flatten();
        parent
            .leave_tail()
            .into_iter()
            .for_each(|successor| parent.demote_successor(&ready, successor));
        complete(&ready, &parent);
        submitter.join().unwrap();
        let queued = std::iter::from_fn(|| ready.take_ready(Role::Compute)).flatten();
        assert_eq!(queued.chain(direct).chain(by_message).count(), 1);
    });
}

/// The worker completes the task only once it has been told that someone waits.
#[test]
fn a_waiter_reaches_the_lane_and_is_woken() {
    check(|| {
        let ((ready, mut parkers), task) =
            (new_queues(ONE_LANE), independent_task(0, Priority::Normal));
        let (for_worker, issued, parker) = (ready.clone(), task.clone(), parkers.remove(0));
        thread::spawn(move || {
            let has_waiter = issued.set_issued(BATCH).1;
            while !has_waiter && for_worker.mailbox(0).take() & Message::WAITER == 0 {
                parker.park();
            }
            complete(&for_worker, &issued);
        });
        block_on(poll_fn(|context| task.poll(&ready, context.waker())));
        assert!(task.succeeded());
    });
}

#[test]
fn a_blocked_submitter_is_woken_by_completions() {
    check(|| {
        let (queue, retry) = (Arc::new(FinishedQueues::new()), RetrySignal::default());
        for slot in 0..2 {
            let (queue, retry) = (queue.clone(), retry.clone());
            thread::spawn(move || {
                queue.push(ShardId::default(), slot, None);
                retry.notify();
            });
        }
        let mut finished = 0;
        block_on(retry.until(|| {
            finished += std::iter::from_fn(|| queue.pop(ShardId::default())).count();
            if finished == 2 { Poll::Ready(()) } else { Poll::Pending }
        }));
    });
}

/// Two completions are reported at once, so the second waiter depends on the first passing its turn on.
#[test]
fn every_waiter_gets_a_slot_that_is_free() {
    const CAPACITY: usize = 2;
    check(|| {
        let shared = Arc::new((Waiters::new(), FinishedQueues::new(), Mutex::new(CAPACITY)));
        let submit = |shared: &(Waiters, FinishedQueues, Mutex<usize>)| {
            let (waiters, finished, pending) = shared;
            let lock = || {
                let mut pending = pending.lock();
                *pending -= std::iter::from_fn(|| finished.pop(ShardId::default())).count();
                pending
            };
            let pool = gpulanes_pool::Pool::new(256, 256).stats();
            let room = || Room { pending: *lock(), pool, committed: 0 };
            let (ticket, turn) = waiters.add(Priority::Normal, None);
            loop {
                waiters.begin_attempt(ticket);
                let mut pending = lock();
                if waiters.leave_a_slot(ticket, CAPACITY, CAPACITY - *pending) {
                    *pending += 1;
                    break;
                }
                drop(pending);
                if waiters.end_attempt(ticket, Some(Need::Slot { capacity: CAPACITY })) {
                    waiters.pass_on(room());
                }
                block_on(turn.notified());
            }
            if waiters.remove(ticket) {
                waiters.pass_on(room());
            }
        };
        let submitters =
            [shared.clone(), shared.clone()].map(|it| thread::spawn(move || submit(&it)));
        (0..CAPACITY).for_each(|slot| shared.1.push(ShardId::default(), slot as u32, None));
        fence(Ordering::SeqCst);
        shared.0.wake_first();
        submitters.into_iter().for_each(|submitter| submitter.join().unwrap());
        assert_eq!(*shared.2.lock(), CAPACITY);
    });
}

#[test]
fn a_task_is_released_once_its_predecessor_on_another_device_is_complete() {
    check(|| {
        let [(there, _), (here, mut parkers)] = [(); 2].map(|()| new_queues(ONE_LANE));
        let earlier = RemoteTask { ready: there, task: independent_task(0, Priority::Normal) };
        let later = RemoteTask { ready: here.clone(), task: independent_task(1, Priority::Normal) };
        let (worker, running) =
            (spawn_worker(&here, Role::Compute, 0, parkers.remove(0)), earlier.clone());
        let other_worker = thread::spawn(move || {
            running.task.set_issued(BATCH);
            complete(&running.ready, &running.task);
        });
        later.wait_for(&earlier);
        later.task.release(&here);
        worker.join().unwrap();
        assert!(earlier.task.is_complete());
        other_worker.join().unwrap();
        assert!(!here.has_ready(Role::Compute));
    });
}
