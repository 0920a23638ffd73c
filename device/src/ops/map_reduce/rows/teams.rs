//! How the threads of the single kernel are divided among the rows. That depends on the shape and on
//! whether the GPU has clusters, and on nothing else, so results are reproducible.

use crate::kernel::LaunchConfig;

/// `kernel.cu` has the same limit.
const MAX_THREADS: usize = 512;
const MIN_THREADS: usize = 128;
const MAX_PACKETS: usize = 256;
/// About this many blocks give every multiprocessor some work.
const ENOUGH_BLOCKS: usize = 128;
/// A GPU runs about this many threads at once. Up to here only latency counts, so each thread gets
/// as few packets as possible.
const RESIDENT_THREADS: usize = 1 << 17;
/// The bytes that a GPU reads from its cache at least.
const SECTOR: usize = 32;

/// The extents of the work, with the innermost axis counted in packets.
#[derive(Clone, Copy)]
pub(super) struct Extents {
    pub(super) kept: usize,
    pub(super) reduced: usize,
    pub(super) packet_bytes: usize,
    /// The innermost axis is reduced.
    pub(super) along_rows: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Teams {
    /// The number of neighbouring threads that take neighbouring packets.
    pub(super) lanes: usize,
    threads: usize,
    /// The blocks of a cluster, which share their rows.
    pub(super) blocks: usize,
    clusters: usize,
    /// The packets of each thread.
    pub(super) packets: usize,
    /// Whether a team has the shared memory through which the blocks of a cluster exchange their totals.
    may_span_blocks: bool,
}

impl Teams {
    /// Returns `None` if several passes are faster, because the rows are very long or very short.
    pub(super) fn of(extents: Extents, has_clusters: bool) -> Option<Self> {
        let Extents { kept, reduced, packet_bytes, along_rows } = extents;
        let is_large = kept * reduced > RESIDENT_THREADS;
        let team_for = |packets: usize| reduced.div_ceil(packets).next_power_of_two();
        let (lanes, team, threads) = if along_rows {
            // A team within one warp needs no barrier.
            let limit = if reduced <= 4 * 32 { 32 } else { MAX_THREADS };
            let team = team_for(if is_large { 4 } else { 1 }).min(limit);
            (team, team, team.max(MIN_THREADS))
        } else if reduced < 8 {
            return None;
        } else {
            let lanes = (kept / ENOUGH_BLOCKS).max(SECTOR / packet_bytes).min(kept);
            let lanes = lanes.next_power_of_two().min(32);
            let team = team_for(if is_large { 8 } else { 4 });
            let team = team.clamp(MIN_THREADS / lanes, MAX_THREADS / lanes);
            (lanes, team, lanes * team)
        };
        let (clusters, packets) = (kept.div_ceil(threads / team), reduced.div_ceil(team));
        let blocks = match has_clusters && packets > 8 && clusters < ENOUGH_BLOCKS {
            true => (packets / 4).min(2 * ENOUGH_BLOCKS / clusters).next_power_of_two().min(8),
            false => 1,
        };
        // A thread adds its packets one after another, so their number also bounds the rounding.
        let (packets, fills_gpu) = (packets.div_ceil(blocks), clusters * blocks >= ENOUGH_BLOCKS);
        let may_span_blocks = !along_rows || team > 32;
        let teams = Self { lanes, threads, blocks, clusters, packets, may_span_blocks };
        (packets <= if fills_gpu { MAX_PACKETS } else { 64 }).then_some(teams)
    }

    /// Returns these teams, and then those that differ only in the size of a cluster.
    pub(super) fn alternatives(self) -> impl Iterator<Item = Self> {
        let resized = move |blocks: usize| {
            let packets = (self.packets * self.blocks).div_ceil(blocks);
            let is_possible = packets <= MAX_PACKETS && (blocks == 1 || self.may_span_blocks);
            (blocks != self.blocks && is_possible).then_some(Self { blocks, packets, ..self })
        };
        std::iter::once(self).chain([1, 2, 4, 8].into_iter().filter_map(resized))
    }

    pub(super) fn config(self) -> LaunchConfig {
        let plain = LaunchConfig::linear(self.clusters * self.blocks, self.threads);
        LaunchConfig { cluster: self.blocks as u32, ..plain.dependent() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_teams_cover_every_packet_as_the_kernel_expects(
            kept in 1..5000usize,
            reduced in prop_oneof![1..200usize, 1..400_000usize],
            size in 1..5u32,
            along_rows: bool,
            has_clusters: bool,
        ) {
            let extents = Extents { kept, reduced, packet_bytes: 1 << size, along_rows };
            let Some(teams) = Teams::of(extents, has_clusters) else { return Ok(()) };
            prop_assert!(teams.blocks == 1 || has_clusters);
            for Teams { lanes, threads, blocks, clusters, packets, .. } in teams.alternatives() {
                let team = if along_rows { lanes } else { threads / lanes };
                prop_assert!(threads.is_power_of_two() && (MIN_THREADS..=MAX_THREADS).contains(&threads));
                prop_assert!(along_rows || lanes <= 32);
                prop_assert!(clusters * threads / team >= kept && packets * team * blocks >= reduced);
                // The blocks of a cluster exchange their totals through shared memory.
                prop_assert!(blocks == 1 || !along_rows || team > 32);
            }
        }
    }
}
