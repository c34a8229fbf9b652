//! The operations of a backend, on the ranks' mailboxes.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rowferry_serialization::Rope;
use rowferry_shm::{SegmentAddress, SegmentFile};

use super::mailbox::{Mailbox, Mailboxes, SLOT_DATA, open_all};
use super::{allreduce, messages};
use crate::backend::{SliceUpdate, needs_shared_memory};
use crate::buffer::Region;
use crate::{Backend, CollectiveError, Fold, Result, Signature, WaitPolicy, chunks, clip};

/// Collectives through memory that all ranks map.
pub struct SharedMemory {
    mailboxes: Mailboxes,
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
            mailboxes: Mailboxes::open(own, rank, addresses, wait_policy)?,
            regions: BTreeMap::new(),
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.mailboxes.rank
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
        update: Option<SliceUpdate<'_>>,
        decide: impl FnOnce(&[Signature]) -> Result<Fold>,
    ) -> Result<Fold> {
        let shared = self.region_of(data);
        let mailboxes = &mut self.mailboxes;
        let mut access = None;
        if let Some((region, offset)) = &shared {
            access = Some(region.grant_access(*offset..offset + data.len()));
            mailboxes.post(&call.with_backend_data([region.id, *offset as u64]), |_| {})?;
        } else {
            allreduce::post_first(mailboxes, call, data)?;
        }
        let ranks = mailboxes.signatures();
        let fold = decide(&ranks)?;
        let regions = || ranks.iter().map(|rank| rank.backend_data[0]);
        if let Some((region, _)) = &shared
            && regions().all(|id| id == region.id)
        {
            let offsets = ranks.iter().map(|rank| rank.backend_data[1] as usize);
            allreduce::in_place(mailboxes, call, &fold, region, offsets, data, update)?;
        } else if update.is_some() {
            return Err(needs_shared_memory(call));
        } else {
            if regions().any(|id| id != 0) {
                // Some ranks expected to reduce in place and posted no data.
                allreduce::post_first(mailboxes, call, data)?;
            }
            allreduce::through_slots(mailboxes, call, &fold, data)?;
        }
        if let Some(access) = access {
            access.end();
        }
        Ok(fold)
    }
}

fn agreed_fold(ranks: &[Signature]) -> Result<Fold> {
    Signature::compare(ranks).map(|()| Fold::agreed(ranks))
}

impl Backend for SharedMemory {
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>> {
        self.mailboxes.post(call, |_| {})?;
        let ranks = self.mailboxes.signatures();
        Signature::compare(&ranks)?;
        Ok(ranks)
    }

    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()> {
        self.reduce_by(call, data, None, |_| Ok(fold.clone())).map(drop)
    }

    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        self.reduce_by(call, data, None, agreed_fold)
    }

    fn update_slices(
        &mut self,
        call: &Signature,
        data: &mut [u8],
        update: SliceUpdate<'_>,
    ) -> Result<Fold> {
        self.reduce_by(call, data, Some(update), agreed_fold)
    }

    fn broadcast(&mut self, call: &Signature, root: usize, data: &mut [u8]) -> Result<()> {
        for range in chunks(data.len(), SLOT_DATA) {
            if self.mailboxes.rank == root {
                self.mailboxes.exchange(call, data, range, |_, _| {})?;
            } else {
                let chunk = &mut data[range.clone()];
                self.mailboxes.exchange(call, &[], range, |rank, posted| {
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
        for range in chunks(longest, SLOT_DATA) {
            self.mailboxes.exchange(call, data, range.clone(), |rank, posted| {
                let part = clip(&range, outputs[rank].len());
                outputs[rank][part.clone()].copy_from_slice(&posted[..part.len()]);
            })?;
        }
        Ok(())
    }

    fn all_to_all(&mut self, call: &Signature, data: &[u8], output: &mut [u8]) -> Result<()> {
        let rank = self.mailboxes.rank;
        let size = self.mailboxes.size();
        let part_len = data.len() / size;
        // In pass `shift`, every rank serves the rank that many places after it.
        for shift in 0..size {
            let receiver = (rank + shift) % size;
            let sender = (rank + size - shift) % size;
            let outgoing = &data[receiver * part_len..][..part_len];
            let incoming = &mut output[sender * part_len..][..part_len];
            for range in chunks(part_len, SLOT_DATA) {
                self.mailboxes.exchange(call, outgoing, range.clone(), |rank, posted| {
                    if rank == sender {
                        incoming[range.clone()].copy_from_slice(posted);
                    }
                })?;
            }
        }
        Ok(())
    }

    fn exchange_messages(
        &mut self,
        call: &Signature,
        outgoing: Vec<Rope>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        messages::exchange(&mut self.mailboxes, call, outgoing)
    }

    fn allocate(&mut self, call: &Signature, bytes: usize) -> Result<Option<Arc<Region>>> {
        let file = SegmentFile::create(bytes).map_err(CollectiveError::no_shared_memory)?;
        self.mailboxes.post(&call.with_backend_data(file.address()), |_| {})?;
        let segments =
            open_all(self.mailboxes.signatures().into_iter().map(|rank| rank.backend_data))?;
        // The file must stay open until every rank has mapped it.
        self.mailboxes.barrier(call)?;
        let region = Arc::new(Region { id: call.sequence(), rank: self.mailboxes.rank, segments });
        self.regions.retain(|_, region| region.strong_count() > 0);
        self.regions.insert(region.own().addresses().start, Arc::downgrade(&region));
        Ok(Some(region))
    }
}
