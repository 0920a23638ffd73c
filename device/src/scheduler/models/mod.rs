//! Runs the handshakes of rules 2, 6, 7, 9 and 10 through the interleavings and stale reads that the
//! memory model allows. Boards, tasks, seekers and the room are the shipping code.
//!
//! `cargo test -p gpulanes-device --features models models::`

use std::future::poll_fn;
use std::panic::Location;
use std::task::Poll;

use loom::future::block_on;
use loom::thread::{self, JoinHandle};

use super::board::{Board, LaneKind, Mail};
use super::remote::RemoteTask;
use super::seeker::Seeker;
use super::signal::RetrySignal;
use super::task::{Job, Predecessors, Priority, Stamp, Task, TaskId};
use crate::backend::{Lanes, Op, Progress, Role};
use crate::cpu::Host;
use crate::cuda::GpuLane;
use crate::error::DeviceError;
use crate::sync::Arc;
use crate::sync::handshake::Parker;
use crate::tensor::Operand;

const ONE_LANE: Lanes = Lanes { compute: 1, reserved: 0 };
const WITH_RESERVED: Lanes = Lanes { compute: 1, reserved: 1 };
const STAMP: Stamp = Stamp { lane: 0, mark: 1 };

struct NoOp;

#[allow(unsafe_code, reason = "implements a trait's unsafe method, and does nothing in it")]
impl Op for NoOp {
    fn name(&self) -> &str {
        "no-op"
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

fn new_board(lanes: Lanes) -> (Arc<Board>, Vec<Parker>) {
    let parkers = Vec::from_iter((0..lanes.for_kernels()).map(|_| Parker::new()));
    let unparkers = parkers.iter().map(|parker| parker.unparker().clone());
    (Arc::new(Board::new(lanes, [4, 4], RetrySignal::default(), unparkers)), parkers)
}

fn new_task(place: u64, priority: Priority, predecessors: Predecessors) -> Task {
    let job = Job {
        op: Arc::new(NoOp),
        operands: Vec::new(),
        kind: LaneKind::Compute,
        cost: None,
        exclusive: false,
        priority,
        is_auxiliary: false,
        group: Arc::default(),
        location: Location::caller(),
        waited: Default::default(),
    };
    Task::new(TaskId { place, slot: 0 }, job, predecessors, None)
}

fn lone_task(place: u64, priority: Priority) -> Task {
    new_task(place, priority, Predecessors::default())
}

/// A worker that takes one task, which then keeps it for ever.
fn spawn_taker(board: &Arc<Board>, role: Role, lane: usize, parker: Parker) -> JoinHandle<Task> {
    let board = board.clone();
    thread::spawn(move || {
        let mut seeker = Seeker::new(&board, role, lane, parker);
        seeker.set_searching(true);
        loop {
            if let Some(task) = board.take_ready(role) {
                seeker.turn_to_work();
                return task;
            }
            seeker.sleep(true, None);
        }
    })
}

fn complete(board: &Board, task: &Task) {
    task.set_visible().into_iter().for_each(|follower| board.release(follower));
    task.set_complete().into_iter().for_each(std::task::Waker::wake);
}

#[test]
fn no_ready_task_waits_beside_a_sleeping_worker() {
    check(|| {
        let (board, parkers) = new_board(Lanes { compute: 2, reserved: 0 });
        let spawn = |(lane, parker)| spawn_taker(&board, Role::Compute, lane, parker);
        let workers = Vec::from_iter(parkers.into_iter().enumerate().map(spawn));
        (0..2).for_each(|place| board.release(lone_task(place, Priority::Normal)));
        let taken = workers.into_iter().map(|worker| worker.join().unwrap().id().place);
        assert_eq!(taken.sum::<u64>(), 1);
    });
}

#[test]
fn a_reserved_lane_that_turns_busy_hands_urgent_tasks_on() {
    check(|| {
        let (board, mut parkers) = new_board(WITH_RESERVED);
        let (reserved, for_reserved) = (parkers.remove(1), board.clone());
        let normal = spawn_taker(&board, Role::Compute, 0, parkers.remove(0));
        thread::spawn(move || {
            Seeker::new(&for_reserved, Role::Reserved, 1, reserved).publish(false)
        });
        board.release(lone_task(0, Priority::Urgent));
        assert!(normal.join().unwrap().is_urgent());
    });
}

#[test]
fn a_task_that_turns_urgent_as_it_turns_ready_reaches_the_reserved_lane() {
    check(|| {
        let (board, mut parkers) = new_board(WITH_RESERVED);
        let earlier = lone_task(0, Priority::Normal);
        let waits = [earlier.clone()].into_iter().collect();
        let task = new_task(1, Priority::Urgent, Predecessors { waits, ..Default::default() });
        let (worker, releaser) =
            (spawn_taker(&board, Role::Reserved, 1, parkers.remove(1)), board.clone());
        thread::spawn(move || releaser.release(earlier));
        RemoteTask { board, task }.hasten_predecessors();
        assert_eq!(worker.join().unwrap().id().place, 0);
    });
}

#[test]
fn an_heir_is_handed_over_exactly_once() {
    check(|| {
        let ((board, _parkers), parent) = (new_board(ONE_LANE), lone_task(0, Priority::Normal));
        let (for_submitter, predecessor) = (board.clone(), parent.clone());
        let submitter = thread::spawn(move || {
            let links = Predecessors { parent: Some(predecessor.clone()), ..Default::default() };
            let heir = new_task(1, Priority::Normal, links);
            predecessor.add_heir(&heir);
            for_submitter.release(heir);
        });
        let direct = parent.set_issued(STAMP).0.filter(Task::unblock);
        let by_mail = (board.take_mail(0) & Mail::HEIR != 0).then(|| parent.take_heir()).flatten();
        parent.leave_tail().into_iter().for_each(|heir| board.disinherit(&parent, heir));
        complete(&board, &parent);
        submitter.join().unwrap();
        let queued = std::iter::from_fn(|| board.take_ready(Role::Compute));
        assert_eq!(queued.chain(direct).chain(by_mail).count(), 1);
    });
}

/// The worker completes the task only once it has heard that somebody waits.
#[test]
fn a_waiter_reaches_the_lane_and_is_woken() {
    check(|| {
        let ((board, mut parkers), task) = (new_board(ONE_LANE), lone_task(0, Priority::Normal));
        let (for_worker, issued, parker) = (board.clone(), task.clone(), parkers.remove(0));
        thread::spawn(move || {
            let mut seeker = Seeker::new(&for_worker, Role::Compute, 0, parker);
            let is_watched = issued.set_issued(STAMP).1;
            while !is_watched && for_worker.take_mail(0) & Mail::WATCHED == 0 {
                seeker.sleep(false, None);
            }
            complete(&for_worker, &issued);
        });
        block_on(poll_fn(|context| task.poll(&board, context.waker())));
        assert!(task.succeeded());
    });
}

#[test]
fn a_blocked_submitter_hears_of_room() {
    check(|| {
        let (board, _parkers) = new_board(ONE_LANE);
        for place in 0..2 {
            let board = board.clone();
            thread::spawn(move || {
                board.return_finished(&lone_task(place, Priority::Normal), None);
                board.retry.notify();
            });
        }
        let mut finished = 0;
        block_on(board.retry.until(|| {
            finished += std::iter::from_fn(|| board.take_finished()).count();
            if finished == 2 { Poll::Ready(()) } else { Poll::Pending }
        }));
    });
}

#[test]
fn a_task_is_released_once_its_predecessor_on_another_device_is_complete() {
    check(|| {
        let [(there, _), (here, mut parkers)] = [(); 2].map(|()| new_board(ONE_LANE));
        let earlier = RemoteTask { board: there, task: lone_task(0, Priority::Normal) };
        let later = RemoteTask { board: here.clone(), task: lone_task(1, Priority::Normal) };
        let (worker, running) =
            (spawn_taker(&here, Role::Compute, 0, parkers.remove(0)), earlier.clone());
        let other_worker = thread::spawn(move || {
            running.task.set_issued(STAMP);
            complete(&running.board, &running.task);
        });
        later.follow(&earlier);
        here.release(later.task);
        worker.join().unwrap();
        assert!(earlier.task.is_complete());
        other_worker.join().unwrap();
        assert!(!here.has_ready(Role::Compute));
    });
}
