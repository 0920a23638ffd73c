//! The thread of one lane: what it issues next, and how it waits when there is nothing.

use std::time::{Duration, Instant};

use super::board::{Board, Mail};
use super::handle::Shared;
use super::meter::Meter;
use super::seeker::Seeker;
use super::task::Task;
use super::timeline::Timeline;
use crate::backend::{Role, Stream};
use crate::sync::CachePadded;
use crate::sync::handshake::Parker;
use crate::threads::{self, CROWDED_SPIN};

/// A chain gives way to waiting ones after this much work, each task counting at least `TURN_STEP`.
const TURN: Duration = Duration::from_millis(8);
const TURN_STEP: Duration = Duration::from_micros(125);
/// While nobody waits, an idle worker lets this pass before it records or polls an event. More
/// work usually arrives first, and driver calls slow the other lanes down.
const LINGER: Duration = Duration::from_micros(20);
/// How long an idle worker stays awake, unless cores are short.
const SPIN: Duration = Duration::from_micros(200);
/// The same while someone waits for its work.
const WATCHED_SPIN: Duration = Duration::from_millis(2);
/// After that it polls between naps, each an eighth of the time waited so far, or less while someone
/// waits for its work.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

pub(super) struct Worker<'a> {
    board: &'a Board,
    lane: usize,
    role: Role,
    timeline: Timeline<'a>,
    seeker: Seeker<'a>,
    /// While one of these lanes is busy, this worker does not go to sleep. Load is when a reserved lane
    /// matters, and waking its worker takes several times as long as a small kernel.
    stands_by_for: &'a [CachePadded<Meter>],
    has_own_core: bool,
    stays_awake: bool,
    is_only_lane: bool,
    is_synchronous: bool,
    /// The ready heir of the last task issued.
    heir: Option<Task>,
    /// The work done for the current chain.
    turn: Duration,
    idle_since: Option<Instant>,
    last_poll: Instant,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        lane: usize,
        stream: &'a mut dyn Stream,
        parker: Parker,
    ) -> Self {
        let (board, lanes) = (&*shared.board, shared.config.lanes);
        let role = lanes.role(lane);
        let has_own_core = threads::has_cores_for(lanes.total());
        let stands_by = role == Role::Reserved && has_own_core && !shared.synchronous;
        Self {
            board,
            lane,
            role,
            timeline: Timeline::new(shared, lane, stream),
            seeker: Seeker::new(board, role, lane, parker),
            stands_by_for: if stands_by { &shared.meters[..lanes.compute] } else { &[] },
            has_own_core,
            // A CPU device needs its cores for the work.
            stays_awake: match shared.synchronous {
                true => has_own_core,
                false => threads::has_shared_cores_for(lanes.total()),
            },
            is_only_lane: role == Role::Compute && lanes.compute == 1,
            is_synchronous: shared.synchronous,
            heir: None,
            turn: Duration::ZERO,
            idle_since: None,
            last_poll: Instant::now(),
        }
    }

    pub(super) fn run(mut self) {
        while !self.board.is_stopping() {
            self.read_mail();
            let task = self.next_task();
            if self.role == Role::Reserved {
                let is_about_to_be_busy = task.is_some() && self.is_synchronous;
                self.seeker.publish(self.is_free() && !is_about_to_be_busy);
            }
            let Some(task) = task else {
                self.idle();
                continue;
            };
            self.idle_since = None;
            self.seeker.turn_to_work();
            let (cost, heir) = self.timeline.issue(task);
            self.turn += cost.max(TURN_STEP);
            self.heir = heir;
        }
    }

    fn read_mail(&mut self) {
        let mail = self.board.take_mail(self.lane);
        if mail & Mail::WATCHED != 0 && !self.timeline.is_idle() {
            self.timeline.watched = true;
            self.timeline.mark();
        }
        if mail & Mail::HEIR != 0 && self.heir.is_none() {
            self.heir = self.timeline.tail().and_then(Task::take_heir);
        }
    }

    fn next_task(&mut self) -> Option<Task> {
        if self.heir.as_ref().is_some_and(|heir| self.must_give_way(heir)) {
            let heir = self.heir.take();
            self.seeker.withdraw();
            self.start_turn(heir);
        }
        if let Some(heir) = &self.heir {
            let may_issue = match heir.0.exclusive {
                true => self.is_nearly_done(),
                false => self.timeline.has_room() && self.timeline.is_shallow(),
            };
            return self.heir.take_if(|_| may_issue);
        }
        if !self.is_free() {
            return None;
        }
        let task = self.board.take_ready(self.role)?;
        self.start_turn(None);
        Some(task)
    }

    /// Whether the lane is to leave the chain that `heir` would continue.
    fn must_give_way(&self, heir: &Task) -> bool {
        let is_turn_over = self.turn >= TURN;
        match heir.is_urgent() {
            true => is_turn_over && self.board.has_urgent(self.role),
            false => {
                self.role == Role::Reserved
                    || self.board.has_urgent(self.role)
                    || (is_turn_over && self.board.has_ready(self.role))
            }
        }
    }

    fn start_turn(&mut self, heir: Option<Task>) {
        // Leaving may enqueue an heir, and this worker is not the one to be counted on for it.
        self.seeker.set_searching(false);
        self.timeline.leave_chain(heir);
        self.turn = Duration::ZERO;
    }

    /// Rule 4.
    fn is_free(&self) -> bool {
        self.is_nearly_done() && !self.timeline.has_lighter_peer()
    }

    /// The only lane keeps a second task queued, since no other can fill its gaps.
    fn is_nearly_done(&self) -> bool {
        let keeps_ahead = self.is_only_lane && self.timeline.in_flight() < 2;
        self.timeline.has_room() && (self.timeline.has_short_backlog() || keeps_ahead)
    }

    fn idle(&mut self) {
        self.timeline.pause();
        let now = Instant::now();
        let waited = now - *self.idle_since.get_or_insert(now);
        let available = self.heir.is_none() && self.is_free();
        if !available {
            self.seeker.withdraw();
        }
        let spin = match (self.stays_awake, self.timeline.watched) {
            (true, true) => WATCHED_SPIN,
            (true, false) => SPIN,
            (false, _) => CROWDED_SPIN,
        };
        let drowsy = waited >= spin;

        if drowsy || !available || waited >= LINGER {
            self.timeline.mark();
        }
        if drowsy || self.timeline.watched || now - self.last_poll >= LINGER {
            self.last_poll = now;
            if self.timeline.poll() {
                self.idle_since = None;
                return;
            }
        }
        if !drowsy {
            self.seeker.set_searching(available);
            return threads::relax(self.has_own_core);
        }
        if self.timeline.is_idle() && self.stands_by_for.iter().any(|lane| lane.is_busy()) {
            self.idle_since = None;
            return;
        }
        let share = if self.timeline.watched { 64 } else { 8 };
        let nap =
            (!self.timeline.is_idle()).then(|| (waited / share).clamp(SHORTEST_NAP, LONGEST_NAP));
        if self.seeker.sleep(available, nap) && nap.is_none() {
            // Work that woke this lane may go to another. More is likely to follow.
            self.idle_since = None;
        }
    }
}
