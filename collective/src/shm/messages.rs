//! Every rank sends a message of any length to every other.
//!
//! A slot starts with the length of its owner's longest message. It then has a lane for each other
//! rank, with the length of that rank's message and as much of it as fits.

use prost::bytes::Buf;
use rowferry_serialization::Rope;

use super::mailbox::{Mailboxes, SLOT_DATA};
use crate::{Result, Signature};

const LENGTH: usize = size_of::<usize>();

pub(super) fn exchange(
    mailboxes: &mut Mailboxes,
    call: &Signature,
    mut outgoing: Vec<Rope>,
) -> Result<Option<Vec<Vec<u8>>>> {
    let rank = mailboxes.rank;
    let size = mailboxes.size();
    let lane_bytes = (SLOT_DATA - LENGTH) / (size - 1).max(1);
    let capacity = lane_bytes - LENGTH;
    let lane_start = |sender: usize, receiver: usize| {
        LENGTH + (receiver - usize::from(receiver > sender)) * lane_bytes
    };
    let others = || (0..size).filter(|&other| other != rank);
    let mut incoming = vec![Vec::new(); size];
    let mut has_any = false;
    loop {
        let slots = mailboxes.post_and_view(call, |slot| {
            let longest = others().map(|other| outgoing[other].remaining()).max().unwrap_or(0);
            slot[..LENGTH].copy_from_slice(&longest.to_ne_bytes());
            for receiver in others() {
                let message = &mut outgoing[receiver];
                let (length, lane) = slot[lane_start(rank, receiver)..].split_at_mut(LENGTH);
                length.copy_from_slice(&message.remaining().to_ne_bytes());
                message.copy_to_slice(&mut lane[..message.remaining().min(capacity)]);
            }
        })?;
        for sender in others() {
            let lane = &slots[sender][lane_start(sender, rank)..];
            let left = length_at(lane);
            incoming[sender].reserve_exact(left);
            incoming[sender].extend_from_slice(&lane[LENGTH..][..left.min(capacity)]);
        }
        let longest = slots.iter().map(|slot| length_at(slot)).max().unwrap_or(0);
        has_any |= longest > 0;
        if longest <= capacity {
            return Ok(has_any.then_some(incoming));
        }
    }
}

fn length_at(bytes: &[u8]) -> usize {
    bytemuck::pod_read_unaligned(&bytes[..LENGTH])
}
