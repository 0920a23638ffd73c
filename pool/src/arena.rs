//! A range of offsets cut into segments, with split and merge in constant time.
//!
//! The segments tile the range. Two neighbours are never both free or both unmapped.

use std::iter::successors;
use std::ops::Range;

use slab::Slab;

use crate::classes::{Heads, class_of};

/// The two kinds of segment that nobody has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vacancy {
    /// Mapped and ready for use.
    Free,
    /// Addresses alone. Always whole pages.
    Unmapped,
}

struct Segment<T> {
    offset: usize,
    len: usize,
    vacancy: Option<Vacancy>,
    below: Option<u32>,
    above: Option<u32>,
    /// Neighbours in the list of the size class, while vacant.
    earlier: Option<u32>,
    later: Option<u32>,
    tenant: T,
}

/// Segments that carry a `T` each.
pub(crate) struct Arena<T> {
    segments: Slab<Segment<T>>,
    vacant: [Heads; 2],
}

impl<T: Default> Arena<T> {
    /// An arena that is one unmapped segment.
    pub(crate) fn new(range: Range<usize>) -> Self {
        let mut arena = Self { segments: Slab::new(), vacant: [Heads::new(), Heads::new()] };
        let whole = arena.insert(range, None, None);
        arena.vacate(whole, Vacancy::Unmapped);
        arena
    }

    pub(crate) fn range(&self, key: u32) -> Range<usize> {
        let segment = self.at(key);
        segment.offset..segment.offset + segment.len
    }

    pub(crate) fn tenant(&mut self, key: u32) -> &mut T {
        &mut self.at_mut(key).tenant
    }

    /// Takes `len` bytes from a vacant segment that fits them well.
    pub(crate) fn take(&mut self, len: usize, from: Vacancy) -> Option<u32> {
        let key = self.find(len, from)?;
        let offset = self.at(key).offset;
        Some(self.carve(key, offset..offset + len))
    }

    /// The segment that [`Arena::take`] would take from.
    #[inline]
    pub(crate) fn find(&self, len: usize, from: Vacancy) -> Option<u32> {
        let heads = &self.vacant[from as usize];
        let class = class_of(len);
        let fits = |key: &u32| self.at(*key).len >= len;
        // The request's own class holds shorter segments too, so only a last resort searches it.
        (heads.get(class).filter(fits))
            .or_else(|| heads.get(heads.first_from(class + 1)?))
            .or_else(|| self.list(from, class).find(fits))
    }

    /// Takes `part` out of the vacant segment `key`, and leaves the rest as it was.
    pub(crate) fn carve(&mut self, mut key: u32, part: Range<usize>) -> u32 {
        let whole = self.range(key);
        let Some(vacancy) = self.unlist(key) else {
            unreachable!("segment {key} is taken");
        };
        if part.start > whole.start {
            let front = key;
            key = self.split(front, part.start);
            self.enlist(front, vacancy);
        }
        if part.end < whole.end {
            let back = self.split(key, part.end);
            self.enlist(back, vacancy);
        }
        key
    }

    /// Cuts a taken segment at offset `at`, and returns the upper part.
    pub(crate) fn split(&mut self, key: u32, at: usize) -> u32 {
        let (whole, above) = (self.range(key), self.at(key).above);
        let upper = self.insert(at..whole.end, Some(key), above);
        if let Some(above) = above {
            self.at_mut(above).below = Some(upper);
        }
        let lower = self.at_mut(key);
        lower.len = at - whole.start;
        lower.above = Some(upper);
        upper
    }

    /// Gives a taken segment up, and merges it with neighbours of the same kind.
    pub(crate) fn vacate(&mut self, mut key: u32, vacancy: Vacancy) {
        self.at_mut(key).tenant = T::default();
        let alike = |other: &u32| self.at(*other).vacancy == Some(vacancy);
        let (below, above) = (self.at(key).below.filter(alike), self.at(key).above.filter(alike));
        if let Some(above) = above {
            self.unlist(above);
            self.merge(key, above);
        }
        if let Some(below) = below {
            self.unlist(below);
            self.merge(below, key);
            key = below;
        }
        self.enlist(key, vacancy);
    }

    /// The free segments that may be `len` bytes or longer.
    pub(crate) fn free_segments(&self, len: usize) -> impl Iterator<Item = u32> {
        let heads = &self.vacant[Vacancy::Free as usize];
        successors(heads.first_from(class_of(len)), |class| heads.first_from(class + 1))
            .flat_map(|class| self.list(Vacancy::Free, class))
    }

    fn list(&self, vacancy: Vacancy, class: usize) -> impl Iterator<Item = u32> {
        successors(self.vacant[vacancy as usize].get(class), |&key| self.at(key).later)
    }

    fn merge(&mut self, lower: u32, upper: u32) {
        let upper = self.segments.remove(upper as usize);
        if let Some(above) = upper.above {
            self.at_mut(above).below = Some(lower);
        }
        let lower = self.at_mut(lower);
        lower.len += upper.len;
        lower.above = upper.above;
    }

    fn enlist(&mut self, key: u32, vacancy: Vacancy) {
        let class = class_of(self.at(key).len);
        let heads = &mut self.vacant[vacancy as usize];
        let later = heads.get(class);
        heads.set(class, Some(key));
        if let Some(later) = later {
            self.at_mut(later).earlier = Some(key);
        }
        let segment = self.at_mut(key);
        (segment.vacancy, segment.earlier, segment.later) = (Some(vacancy), None, later);
    }

    fn unlist(&mut self, key: u32) -> Option<Vacancy> {
        let segment = self.at_mut(key);
        let vacancy = segment.vacancy.take()?;
        let (earlier, later, len) = (segment.earlier, segment.later, segment.len);
        match earlier {
            Some(earlier) => self.at_mut(earlier).later = later,
            None => self.vacant[vacancy as usize].set(class_of(len), later),
        }
        if let Some(later) = later {
            self.at_mut(later).earlier = earlier;
        }
        Some(vacancy)
    }

    fn insert(&mut self, range: Range<usize>, below: Option<u32>, above: Option<u32>) -> u32 {
        let key = self.segments.insert(Segment {
            offset: range.start,
            len: range.len(),
            vacancy: None,
            below,
            above,
            earlier: None,
            later: None,
            tenant: T::default(),
        });
        // 2^32 segments would be a terabyte of the smallest blocks.
        key as u32
    }

    fn at(&self, key: u32) -> &Segment<T> {
        &self.segments[key as usize]
    }

    fn at_mut(&mut self, key: u32) -> &mut Segment<T> {
        &mut self.segments[key as usize]
    }
}
