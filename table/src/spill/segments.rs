//! Which positions of the scratch file are taken.
//!
//! A changed row gives up its position, and later gets a new one among other changed rows. Those fill
//! the holes of a segment that is mostly empty, so no row is ever moved to win space back.

use std::collections::VecDeque;
use std::io;

/// Positions share a word with the numbers of frames.
const MOST_POSITIONS: usize = (1 << 31) - 1;

#[derive(Clone, Copy, Default)]
struct Segment {
    taken: u32,
    /// Grows whenever positions are handed out, so that a slow reader can tell.
    version: u32,
    is_queued: bool,
}

pub(super) struct Segments {
    per_segment: usize,
    segments: Vec<Segment>,
    is_taken: Vec<u64>,
    /// Those that are worth filling. The longer one waits, the emptier it gets.
    roomy: VecDeque<u32>,
}

impl Segments {
    pub(super) fn new(per_segment: usize) -> Self {
        Self { per_segment, segments: Vec::new(), is_taken: Vec::new(), roomy: VecDeque::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.segments.len()
    }

    pub(super) fn version_at(&self, position: u32) -> u32 {
        self.segments[position as usize / self.per_segment].version
    }

    /// How many positions the next `take` can give.
    pub(super) fn room(&self) -> usize {
        self.per_segment
            - self.roomy.front().map_or(0, |&it| self.segments[it as usize].taken as usize)
    }

    /// Takes `count` positions in one segment, and says whether others in it are taken.
    pub(super) fn take(&mut self, count: usize) -> io::Result<(Vec<u32>, bool)> {
        let number = self.roomy.pop_front().map_or(self.segments.len(), |it| it as usize);
        let all = number * self.per_segment..(number + 1) * self.per_segment;
        if number == self.segments.len() {
            if all.end > MOST_POSITIONS {
                let why = "a spill file holds at most 2³¹ rows; add shards";
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
            }
            self.segments.push(Segment::default());
            self.is_taken.resize(all.end.div_ceil(64), 0);
        }
        let holes = all.filter(|at| self.is_taken[at / 64] >> (at % 64) & 1 == 0);
        let positions: Vec<u32> = holes.take(count).map(|at| at as u32).collect();
        for &position in &positions {
            self.is_taken[position as usize / 64] |= 1 << (position % 64);
        }
        let Segment { taken, version, .. } = self.segments[number];
        let version = version.wrapping_add(1);
        self.segments[number] = Segment { taken: taken + count as u32, version, is_queued: false };
        self.queue_if_roomy(number);
        Ok((positions, taken > 0))
    }

    pub(super) fn release(&mut self, position: u32) {
        self.is_taken[position as usize / 64] &= !(1 << (position % 64));
        let number = position as usize / self.per_segment;
        self.segments[number].taken -= 1;
        self.queue_if_roomy(number);
    }

    /// So the file stays under 2.5 times its rows, and a write is at least 60% new rows.
    fn queue_if_roomy(&mut self, number: usize) {
        let segment = &mut self.segments[number];
        if !segment.is_queued && 5 * segment.taken as usize <= 2 * self.per_segment {
            segment.is_queued = true;
            self.roomy.push_back(number as u32);
        }
    }
}
