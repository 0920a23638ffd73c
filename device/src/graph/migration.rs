//! Moves a family's instances off its outgrown arenas, so that those are freed (graph rule 6).

use std::sync::Weak;

use super::replayer::{Discarded, Replayer};

impl Replayer {
    /// Moves the instances of `members`. On a GPU it returns at once, and goes on in the background. It queues
    /// one capture at a time, so an instance that a submitter needs waits for at most one.
    pub(super) fn migrate(mut members: Vec<Weak<Self>>) {
        while let Some(member) = members.last() {
            match member.upgrade().filter(|member| member.move_an_instance()) {
                Some(member) if member.scheduler.is_gpu() => {
                    return member.capturer.thread.run_later(move || Self::migrate(members));
                }
                Some(_) => {}
                None => _ = members.pop(),
            }
        }
    }

    /// Starts replacing an instance on an outgrown arena. Returns whether to call this again, once the
    /// captures that are queued have finished.
    fn move_an_instance(&self) -> bool {
        let mut discarded = Discarded::default();
        let state = &mut *self.state.lock();
        if !state.all_arenas().any(|arena| arena.is_closed()) {
            return false;
        }
        // An instance that cannot be made again stays where it is.
        if self.adopt_instances(state, &mut discarded).is_err() {
            return false;
        }
        if !state.capturing.is_empty() {
            return true;
        }
        if !state.arenas.iter().any(|arena| arena.is_closed()) {
            return false;
        }
        if let Some(arena) = self.join_arena(state, &mut discarded) {
            self.start_instance(state, arena);
            return true;
        }
        // No arena is left to move to, so the spare instances go.
        let kept = state.arenas.iter().position(|arena| !arena.is_closed());
        let kept = kept.unwrap_or(state.arenas.len() - 1);
        state.change_instances(|at, it| it.is_closed() && at != kept, None, &mut discarded);
        false
    }
}
