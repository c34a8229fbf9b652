//! The backend for ranks on one host.

mod allreduce;
mod barrier;
mod board;
mod segment;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

pub use board::Mailbox;
use board::{Board, TRAY_DATA};
pub(crate) use segment::Segment;
pub use segment::SegmentAddress;
use segment::SegmentFile;

use crate::buffer::Region;
use crate::{Backend, Fold, Result, Signature, WaitPolicy, chunks, clip};

/// Collectives through memory that all ranks map.
pub struct SharedMemory {
    board: Board,
    /// The buffers from `allocate`, by their address in this process.
    regions: BTreeMap<usize, Weak<Region>>,
}

impl SharedMemory {
    /// Maps every rank's mailbox. `addresses` is in rank order and includes this rank's own.
    pub fn open(
        own: Mailbox,
        rank: usize,
        addresses: &[SegmentAddress],
        wait_policy: WaitPolicy,
    ) -> Result<Self> {
        Ok(Self {
            board: Board::open(own, rank, addresses, wait_policy)?,
            regions: BTreeMap::new(),
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.board.rank
    }

    /// The allocated buffer that holds `data`, and the offset of `data` in it.
    fn region_of(&self, data: &[u8]) -> Option<(Arc<Region>, usize)> {
        let start = data.as_ptr().addr();
        let region = self.regions.range(..=start).next_back()?.1.upgrade()?;
        let addresses = region.own().addresses();
        (start + data.len() <= addresses.end).then(|| (region, start - addresses.start))
    }

    /// Reduces `data` by the fold that `decide` derives from the ranks' signatures.
    fn reduce_by(
        &mut self,
        call: &Signature,
        data: &mut [u8],
        decide: impl FnOnce(&[Signature]) -> Result<Fold>,
    ) -> Result<Fold> {
        let shared = self.region_of(data);
        let loan =
            shared.as_ref().map(|(region, offset)| region.lend(*offset..offset + data.len()));
        let board = &mut self.board;
        match &shared {
            Some((region, offset)) => {
                board.post(&call.with_note([region.id, *offset as u64]), |_| {})?
            }
            None => allreduce::post_first(board, call, data)?,
        }
        let ranks = board.signatures();
        let fold = decide(&ranks)?;
        let regions = || ranks.iter().map(|rank| rank.note[0]);
        if let Some((region, _)) =
            shared.as_ref().filter(|(own, _)| regions().all(|id| id == own.id))
        {
            let offsets = ranks.iter().map(|rank| rank.note[1] as usize);
            allreduce::in_place(board, call, &fold, region, offsets, data)?;
        } else {
            if regions().any(|id| id != 0) {
                // Some ranks hoped to reduce in place and posted no data.
                allreduce::post_first(board, call, data)?;
            }
            allreduce::through_trays(board, call, &fold, data)?;
        }
        if let Some(loan) = loan {
            loan.end();
        }
        Ok(fold)
    }

    /// Posts `own[range]` as far as it exists, then shows `take` each rank's same part.
    fn publish(
        &mut self,
        call: &Signature,
        own: &[u8],
        range: Range<usize>,
        take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        self.board.swap(call, &own[clip(&range, own.len())], range.len(), take)
    }
}

impl Backend for SharedMemory {
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>> {
        self.board.post(call, |_| {})?;
        let ranks = self.board.signatures();
        Signature::compare(&ranks)?;
        Ok(ranks)
    }

    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()> {
        self.reduce_by(call, data, |_| Ok(fold.clone())).map(drop)
    }

    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        self.reduce_by(call, data, |ranks| Signature::compare(ranks).map(|()| Fold::agreed(ranks)))
    }

    fn broadcast(&mut self, call: &Signature, root: usize, data: &mut [u8]) -> Result<()> {
        for range in chunks(data.len(), TRAY_DATA) {
            if self.board.rank == root {
                self.publish(call, data, range, |_, _| {})?;
            } else {
                let chunk = &mut data[range.clone()];
                self.publish(call, &[], range, |rank, posted| {
                    if rank == root {
                        chunk.copy_from_slice(posted);
                    }
                })?;
            }
        }
        Ok(())
    }

    fn allgather(
        &mut self,
        call: &Signature,
        data: &[u8],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        let longest = outputs.iter().map(|output| output.len()).max().unwrap_or(0);
        for range in chunks(longest, TRAY_DATA) {
            self.publish(call, data, range.clone(), |rank, posted| {
                let part = clip(&range, outputs[rank].len());
                outputs[rank][part.clone()].copy_from_slice(&posted[..part.len()]);
            })?;
        }
        Ok(())
    }

    fn all_to_all(&mut self, call: &Signature, data: &[u8], output: &mut [u8]) -> Result<()> {
        let (rank, size) = (self.board.rank, self.board.size());
        let part_len = data.len() / size;
        // In pass `shift`, every rank serves the rank that many places after it.
        for shift in 0..size {
            let (receiver, sender) = ((rank + shift) % size, (rank + size - shift) % size);
            let outgoing = &data[receiver * part_len..][..part_len];
            let incoming = &mut output[sender * part_len..][..part_len];
            for range in chunks(part_len, TRAY_DATA) {
                self.publish(call, outgoing, range.clone(), |rank, posted| {
                    if rank == sender {
                        incoming[range.clone()].copy_from_slice(posted);
                    }
                })?;
            }
        }
        Ok(())
    }

    fn allocate(&mut self, call: &Signature, bytes: usize) -> Result<Option<Arc<Region>>> {
        let file = SegmentFile::create(bytes)?;
        self.board.post(&call.with_note(file.address()), |_| {})?;
        let segments = self.board.signatures().into_iter().map(|rank| Segment::open(rank.note));
        let segments = segments.collect::<Result<_>>()?;
        // The file must stay open until every rank has mapped it.
        self.board.barrier(call)?;
        let region = Arc::new(Region { id: call.sequence(), rank: self.board.rank, segments });
        self.regions.retain(|_, region| region.strong_count() > 0);
        self.regions.insert(region.own().addresses().start, Arc::downgrade(&region));
        Ok(Some(region))
    }
}
