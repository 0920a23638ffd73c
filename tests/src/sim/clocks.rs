//! Vector clocks that track which launches are ordered after which, and which have finished.

use std::collections::{HashMap, HashSet, VecDeque};

use rand::RngExt;
use rand::rngs::StdRng;

/// For each lane, how many of its launches come before some moment.
pub(super) type Clock = Vec<u64>;

#[derive(Default)]
pub(super) struct Clocks {
    /// For each lane, the clock that its next launch runs after.
    streams: Vec<Clock>,
    /// The clock of each event, by lane and event. An event that was never recorded orders nothing,
    /// as in CUDA.
    events: HashMap<(usize, usize), Clock>,
    /// For each lane, the name of each unfinished launch and the clock that it runs after.
    running: Vec<VecDeque<(String, Clock)>>,
    finished: Clock,
    /// What the host has seen finish. Everything that it issues afterwards runs after this.
    pub(super) observed: Clock,
    pub(super) held: HashSet<String>,
    pub(super) has_trapped: bool,
}

fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
}

fn is_within(clock: &Clock, other: &Clock) -> bool {
    clock.iter().zip(other).all(|(own, other)| own <= other)
}

impl Clocks {
    pub(super) fn open(&mut self, lanes: usize) {
        self.streams = vec![vec![0; lanes]; lanes];
        self.running = vec![VecDeque::new(); lanes];
        (self.finished, self.observed) = (vec![0; lanes], vec![0; lanes]);
    }

    /// Adds a launch, and returns the clock that it runs after.
    pub(super) fn launch(&mut self, lane: usize, name: &str) -> Clock {
        join(&mut self.streams[lane], &self.observed);
        let follows = self.streams[lane].clone();
        self.streams[lane][lane] += 1;
        self.running[lane].push_back((name.into(), follows.clone()));
        follows
    }

    pub(super) fn record(&mut self, lane: usize, event: usize) {
        self.events.insert((lane, event), self.streams[lane].clone());
    }

    pub(super) fn wait(&mut self, waiter: usize, lane: usize, event: usize) {
        if let Some(clock) = self.events.get(&(lane, event)) {
            join(&mut self.streams[waiter], clock);
        }
    }

    /// Finishes a random number of the launches that are neither held nor waiting for another.
    pub(super) fn advance(&mut self, rng: &mut StdRng) {
        for lane in 0..self.running.len() {
            let count = if rng.random_ratio(1, 4) { rng.random_range(1..12) } else { 0 };
            for _ in 0..count {
                let is_free = |(name, follows): &(String, Clock)| {
                    !self.held.contains(name) && is_within(follows, &self.finished)
                };
                match self.running[lane].front().filter(|launch| is_free(launch)) {
                    Some((name, _)) if name == super::TRAP => self.has_trapped = true,
                    Some(_) => {
                        self.running[lane].pop_front();
                        self.finished[lane] += 1;
                    }
                    None => break,
                }
            }
        }
    }

    /// Whether the event has finished. If so, the host has now observed that.
    pub(super) fn observe(&mut self, lane: usize, event: usize) -> bool {
        let clock = &self.events[&(lane, event)];
        let finished = is_within(clock, &self.finished);
        if finished {
            join(&mut self.observed, clock);
        }
        finished
    }
}
