//! The records that are in memory, and where every other one is. Nothing here does I/O.
//!
//! A clock hand goes round the frames and takes one use from each. A frame that has none left is
//! given up, so a row that is read often outlasts one that was read once.

use std::io;

use rowferry_kernels::{ABSENT, prefetch};

use super::segments::Segments;
use crate::pages::Pages;

/// A slot's place is 0 while it has no record, a frame's number with this bit, or a position plus 1.
const IN_FRAME: u32 = 1 << 31;
const MOST_USES: u8 = 7;
/// The hand moves at most this far while others wait for the lock.
const MOST_TURNS: usize = 1 << 15;
/// How many slots ahead a place is requested from memory.
const LOOK_AHEAD: usize = 16;

#[derive(Clone, Copy)]
struct Frame {
    /// `ABSENT` in a free frame.
    slot: u32,
    /// Where the disk has the same record, or `ABSENT`.
    position: u32,
    uses: u8,
    is_pinned: bool,
    /// It is on its way to the disk, and has not changed since.
    is_being_written: bool,
}

const FREE: Frame =
    Frame { slot: ABSENT, position: ABSENT, uses: 0, is_pinned: false, is_being_written: false };

/// A record that is only on the disk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Miss {
    pub position: u32,
    pub slot: u32,
    pub version: u32,
}

/// Changed records that go to the disk together.
pub(super) struct Batch {
    frames: Vec<u32>,
    pub positions: Vec<u32>,
    pub records: Vec<f32>,
    pub has_others: bool,
}

pub(super) struct Frames {
    stride: usize,
    places: Pages<u32>,
    pub values: Pages<f32>,
    frames: Vec<Frame>,
    free: Vec<u32>,
    hand: usize,
    pub pinned: usize,
    pub segments: Segments,
}

impl Frames {
    pub(super) fn new(stride: usize, per_segment: usize) -> Self {
        Self {
            stride,
            places: Pages::tight(),
            values: Pages::tight(),
            frames: Vec::new(),
            free: Vec::new(),
            hand: 0,
            pinned: 0,
            segments: Segments::new(per_segment),
        }
    }

    pub(super) fn frame_bytes(stride: usize) -> u64 {
        (stride * size_of::<f32>() + size_of::<Frame>()) as u64
    }

    pub(super) fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        self.places.grow_to(slots)
    }

    /// The frames that take memory.
    pub(super) fn len(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn used(&self) -> usize {
        self.frames.len() - self.free.len()
    }

    pub(super) fn record(&self, frame: u32) -> &[f32] {
        &self.values[frame as usize * self.stride..][..self.stride]
    }

    /// The frame of each slot, or `ABSENT`.
    pub(super) fn find(&self, slots: &[u32]) -> Vec<u32> {
        let places = &*self.places;
        let frame_of = |(at, &slot): (usize, &u32)| {
            if let Some(&ahead) = slots.get(at + LOOK_AHEAD) {
                prefetch(places.as_ptr().wrapping_add(ahead as usize));
            }
            let place = places.get(slot as usize).copied().unwrap_or(0);
            if place & IN_FRAME == 0 { ABSENT } else { place ^ IN_FRAME }
        };
        slots.iter().enumerate().map(frame_of).collect()
    }

    pub(super) fn miss(&self, slot: u32) -> Option<Miss> {
        let place = *self.places.get(slot as usize)?;
        let position = place.checked_sub(1).filter(|_| place & IN_FRAME == 0)?;
        Some(Miss { position, slot, version: self.segments.version_at(position) })
    }

    /// Gives the slots in memory so many more `uses`, and at least one. Returns the others.
    pub(super) fn touch(&mut self, slots: &[u32], uses: u8) -> Vec<u32> {
        let mut others = Vec::new();
        for (&slot, frame) in slots.iter().zip(self.find(slots)) {
            match self.frames.get_mut(frame as usize) {
                Some(frame) => frame.uses = (frame.uses + uses).clamp(1, MOST_USES),
                None if slot == ABSENT => {}
                None => others.push(slot),
            }
        }
        others
    }

    /// Pins the slots in memory, and adds those that were not pinned to `pinned`. Returns the others.
    pub(super) fn pin(&mut self, slots: &[u32], pinned: &mut Vec<u32>) -> Vec<u32> {
        let mut others = Vec::new();
        for (&slot, frame) in slots.iter().zip(self.find(slots)) {
            match self.frames.get_mut(frame as usize) {
                Some(frame) if frame.is_pinned => {}
                Some(frame) => {
                    frame.is_pinned = true;
                    frame.uses = frame.uses.max(1);
                    self.pinned += 1;
                    pinned.push(slot);
                }
                None if slot == ABSENT => {}
                None => others.push(slot),
            }
        }
        others
    }

    pub(super) fn unpin(&mut self, slots: &[u32]) {
        for frame in self.find(slots) {
            if let Some(frame) = self.frames.get_mut(frame as usize) {
                self.pinned -= usize::from(std::mem::take(&mut frame.is_pinned));
            }
        }
    }

    /// Gives a slot that has none a frame, with the record at a position or else with zeros.
    pub(super) fn admit(&mut self, slot: u32, from: Option<(u32, &[f32])>) -> io::Result<()> {
        let frame = self.free.pop().unwrap_or(self.frames.len() as u32);
        if frame as usize == self.frames.len() {
            self.values.grow_to((frame as usize + 1) * self.stride)?;
            self.frames.push(FREE);
        }
        let values = &mut self.values[frame as usize * self.stride..][..self.stride];
        match from {
            Some((_, record)) => values.copy_from_slice(record),
            None => values.fill(0.0),
        }
        let position = from.map_or(ABSENT, |(position, _)| position);
        self.frames[frame as usize] = Frame { slot, position, uses: 1, ..FREE };
        self.places[slot as usize] = frame | IN_FRAME;
        Ok(())
    }

    /// What the disk has of these frames is out of date.
    pub(super) fn note_changed(&mut self, frames: &[u32]) {
        for &frame in frames {
            let Some(frame) = self.frames.get_mut(frame as usize) else { continue };
            frame.is_being_written = false;
            if frame.position != ABSENT {
                self.segments.release(std::mem::replace(&mut frame.position, ABSENT));
            }
        }
    }

    pub(super) fn discard(&mut self, slot: u32) {
        let place = self.places[slot as usize];
        if place & IN_FRAME != 0 {
            self.unpin(&[slot]);
            self.note_changed(&[place ^ IN_FRAME]);
            self.give_up(place ^ IN_FRAME);
        } else if place != 0 {
            self.segments.release(place - 1);
            self.places[slot as usize] = 0;
        }
    }

    fn give_up(&mut self, frame: u32) {
        let Frame { slot, position, .. } =
            std::mem::replace(&mut self.frames[frame as usize], FREE);
        self.places[slot as usize] = position.wrapping_add(1);
        self.free.push(frame);
    }

    /// Moves the hand on, and gives up cold frames. Those that have changed must be written first.
    pub(super) fn evict(&mut self, most_unchanged: usize) -> io::Result<Option<Batch>> {
        let (room, mut unchanged) = (self.segments.room(), 0);
        let mut frames = Vec::new();
        // It turns on for a batch that has begun, since a write costs the same however little it holds.
        for turn in 0..self.frames.len() {
            let is_enough = unchanged >= most_unchanged || turn >= MOST_TURNS;
            if frames.len() == room || is_enough && (frames.is_empty() || turn >= 8 * MOST_TURNS) {
                break;
            }
            self.hand = if self.hand + 1 < self.frames.len() { self.hand + 1 } else { 0 };
            let frame = &mut self.frames[self.hand];
            if frame.slot == ABSENT || frame.is_pinned {
                continue;
            }
            if frame.uses > 0 {
                frame.uses -= 1;
            } else if frame.position == ABSENT {
                frames.push(self.hand as u32);
            } else {
                self.give_up(self.hand as u32);
                unchanged += 1;
            }
        }
        if frames.is_empty() {
            return Ok(None);
        }
        let (positions, has_others) = self.segments.take(frames.len())?;
        let mut records = Vec::with_capacity(frames.len() * self.stride);
        for &frame in &frames {
            self.frames[frame as usize].is_being_written = true;
            records.extend_from_slice(self.record(frame));
        }
        Ok(Some(Batch { frames, positions, records, has_others }))
    }

    /// Ends what `evict` began. If the write failed, every record stays where it was.
    pub(super) fn end_batch(&mut self, batch: &Batch, is_written: bool) {
        for (&number, &position) in batch.frames.iter().zip(&batch.positions) {
            let frame = &mut self.frames[number as usize];
            if !(std::mem::take(&mut frame.is_being_written) && is_written) {
                self.segments.release(position);
                continue;
            }
            frame.position = position;
            if frame.uses == 0 && !frame.is_pinned {
                self.give_up(number);
            }
        }
    }

    /// Gives back the memory of free frames, down to `frames`. No batch may be under way.
    pub(super) fn shrink_to(&mut self, frames: usize) {
        let kept = frames.max(self.used());
        self.free.retain(|&frame| (frame as usize) < kept);
        for from in kept..self.frames.len() {
            let frame = self.frames[from];
            let Some(to) = self.free.pop_if(|_| frame.slot != ABSENT) else { continue };
            let stride = self.stride;
            self.values.copy_within(from * stride..(from + 1) * stride, to as usize * stride);
            self.frames[to as usize] = frame;
            self.places[frame.slot as usize] = to | IN_FRAME;
        }
        self.frames.truncate(kept);
        self.values.zero_from(self.frames.len() * self.stride);
    }
}
