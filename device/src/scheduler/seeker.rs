//! A worker's half of rule 7: how it looks for ready tasks and sleeps, so that none is overlooked.
//!
//! Whoever makes a task ready wakes nobody while a worker searches. So a worker that stops searching
//! either recruits another, or looks once more after it has said that it sleeps.

use std::time::Duration;

use super::board::Board;
use crate::backend::Role;
use crate::sync::handshake::Parker;

pub(super) struct Seeker<'a> {
    board: &'a Board,
    role: Role,
    lane: usize,
    parker: Parker,
    is_searching: bool,
    /// What the other lanes were last told of this one, if it is reserved.
    is_free: bool,
}

impl<'a> Seeker<'a> {
    pub(super) fn new(board: &'a Board, role: Role, lane: usize, parker: Parker) -> Self {
        Self { board, role, lane, parker, is_searching: false, is_free: true }
    }

    /// The worker has a task to issue, and leaves any others to the rest.
    pub(super) fn turn_to_work(&mut self) {
        self.set_searching(false);
        self.board.recruit(self.role);
    }

    /// The worker has nothing to issue, and cannot start a chain either.
    pub(super) fn withdraw(&mut self) {
        if self.is_searching {
            self.turn_to_work();
        }
    }

    /// See [`Board::set_reserved_free`].
    pub(super) fn publish(&mut self, is_free: bool) {
        if std::mem::replace(&mut self.is_free, is_free) != is_free {
            self.board.set_reserved_free(self.lane, is_free);
        }
    }

    /// Parks until there is mail, the `nap` is over, or, if it is `available`, a task is ready.
    /// Returns whether it parked.
    pub(super) fn sleep(&mut self, available: bool, nap: Option<Duration>) -> bool {
        self.set_searching(false);
        if available {
            self.board.set_asleep(self.role, self.lane, true);
        }
        let parks = !(available && self.board.has_ready(self.role));
        match nap {
            Some(nap) if parks => self.parker.park_timeout(nap),
            None if parks => self.parker.park(),
            _ => {}
        }
        if available {
            // It may have been recruited, so it searches until it takes a task or finds none.
            self.board.set_asleep(self.role, self.lane, false);
            self.set_searching(true);
        }
        parks
    }

    /// After `false`, call [`Seeker::turn_to_work`].
    pub(super) fn set_searching(&mut self, searching: bool) {
        if std::mem::replace(&mut self.is_searching, searching) != searching {
            self.board.set_searching(self.role, searching);
        }
    }
}
