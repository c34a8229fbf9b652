//! Collectives through the parameter servers, for jobs with no shared memory or MPI among all ranks.
//!
//! Data is cut into chunks and each chunk into one slice for every shard, so all shards share the
//! work. Shards fold in rank order with the same kernel as shared memory, and give the same bits.
//!
//! The I/O thread borrows the caller's buffer for the whole collective. It writes each reply there
//! from the frame that it arrived in. A slice is copied just before it is sent, because HTTP/2 may
//! keep it after a failed call has returned.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rowferry_collective::{
    Backend, CollectiveError, Fold, Result, Signature, WaitPolicy, chunks, clip, slice_of,
};
use rowferry_pserver::proto::Combine;
use rowferry_pserver::{Client, ClientError, ExchangeChannel, PendingCall, run_scoped};
use rowferry_serialization::Envelope;
use rowferry_tensor::{DType, ReduceOp};
use tokio::runtime::Handle;

/// Chunks in flight, so that the network and the CPUs work at the same time.
const CHANNELS: usize = 2;
/// What one shard gets of a chunk. Its copies then stay in the cache.
const SLICE_BYTES: usize = 512 << 10;
/// About what one shard gets from all ranks before another shard is called on.
const SHARD_BYTES: usize = 1 << 20;
/// The most that one message holds when it has a slice from or for every rank.
const GATHERED_BYTES: usize = 4 << 20;

pub(super) struct Fallback {
    channels: Vec<ExchangeChannel>,
    runtime: Handle,
    rank: usize,
    size: usize,
    shards: usize,
    wait_policy: WaitPolicy,
}

/// How to exchange `len` bytes of something.
struct Method {
    combine: Combine,
    share: f32,
    dtype: DType,
    len: usize,
    slice_bytes: usize,
}

/// The smallest slice that is worth a call. A shard gets one from every rank, so with many ranks
/// more shards must share the work.
fn least_slice(slice_bytes: usize, ranks: usize) -> usize {
    (slice_bytes / 8).min((SHARD_BYTES / ranks).max(4 << 10))
}

fn transport_error(why: impl ToString) -> CollectiveError {
    CollectiveError::Transport(why.to_string())
}

/// Copies a shard's reply from `source` over `target`.
fn unpack(reply: &[Envelope], source: usize, target: &mut [u8]) -> Result<(), ClientError> {
    Ok(reply.get(source).unwrap_or(&Envelope::default()).copy_values(target)?)
}

fn pack(dtype: DType, bytes: Bytes) -> Result<Envelope, ClientError> {
    Ok(Envelope::dense("", dtype, &[bytes.len() / dtype.size()], bytes)?)
}

/// The timeout counts from the last `progress`.
fn wait<T>(
    wait_policy: &WaitPolicy,
    call: &Signature,
    pending: &PendingCall<T>,
    progress: &AtomicBool,
) -> Result<T> {
    let mut deadline = wait_policy.deadline(call);
    let mut outcome = pending.wait_eagerly(WaitPolicy::POLL);
    loop {
        match outcome {
            Some(Ok(replies)) => return Ok(replies),
            Some(Err(error)) if error.is_timeout() => return Err(deadline.expired(Vec::new())),
            Some(Err(error)) => return Err(transport_error(format!("{call}: {error}"))),
            None if progress.swap(false, Relaxed) => deadline = wait_policy.deadline(call),
            None => {}
        }
        deadline.check(Vec::new)?;
        outcome = pending.wait_for(WaitPolicy::POLL);
    }
}

impl Fallback {
    pub(super) fn new(
        client: &Client,
        runtime: Handle,
        rank: usize,
        size: usize,
        wait_policy: WaitPolicy,
    ) -> Self {
        let channels =
            (0..CHANNELS).map(|channel| client.exchange_channel(channel.to_string())).collect();
        Self { channels, runtime, rank, size, shards: client.shards(), wait_policy }
    }

    /// For data of any type that is only moved. The wire has no type for plain bytes.
    fn method_for_bytes(&self, combine: Combine, len: usize) -> Method {
        let slice_bytes = (GATHERED_BYTES / self.size).clamp(64, SLICE_BYTES) / 64 * 64;
        Method { combine, share: 0.0, dtype: DType::F16, len: len.next_multiple_of(2), slice_bytes }
    }

    /// Cuts `0..len` into slices. For each, sends what `offer` makes of `data`, and hands the
    /// shard's reply to `accept`.
    fn exchange<D: Send + ?Sized>(
        &mut self,
        call: &Signature,
        method: Method,
        data: &mut D,
        offer: impl Fn(&D, Range<usize>) -> Bytes + Sync,
        accept: impl Fn(&mut D, Range<usize>, &[Envelope]) -> Result<(), ClientError> + Sync,
    ) -> Result<()> {
        let Method { combine, share, dtype, len, slice_bytes } = method;
        let data = Mutex::new(data);
        let progress = AtomicBool::new(false);
        let shards = self.shards;
        let least = least_slice(slice_bytes, self.size);
        let run_channel = async |(first, channel): (usize, &mut ExchangeChannel)| {
            for chunk in chunks(len, slice_bytes * shards).skip(first).step_by(CHANNELS) {
                let slices = slices_of(chunk, shards, least);
                let offer = |slice: &Range<usize>| pack(dtype, offer(&data.lock(), slice.clone()));
                let offers = slices.iter().map(offer).collect::<Result<_, _>>()?;
                let replies = channel.exchange(combine, share, offers).await?;
                for (slice, reply) in slices.into_iter().zip(replies) {
                    accept(&mut data.lock(), slice, &reply)?;
                }
                progress.store(true, Relaxed);
            }
            Ok(())
        };
        let work = try_join_all(self.channels.iter_mut().enumerate().map(&run_channel));
        run_scoped(&self.runtime, work, |pending| wait(&self.wait_policy, call, pending, &progress))
            .map(drop)
    }
}

/// Cuts `chunk` for up to so many `shards`, each of which gets about the `least` bytes or more.
fn slices_of(chunk: Range<usize>, shards: usize, least: usize) -> Vec<Range<usize>> {
    let shards = shards.min(chunk.len().div_ceil(least));
    let slices = (0..shards).map(|shard| slice_of(chunk.len(), shard, shards));
    slices.map(|slice| chunk.start + slice.start..chunk.start + slice.end).collect()
}

/// The bytes of `data` in `range`, filled up to a whole number of 16-bit words.
fn words(data: &[u8], range: &Range<usize>) -> Vec<u8> {
    let mut words = data[clip(range, data.len())].to_vec();
    words.resize(words.len().next_multiple_of(2), 0);
    words
}

impl Backend for Fallback {
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>> {
        let mut ranks = vec![*call; self.size];
        let gather = async {
            let own = pack(DType::I64, Bytes::copy_from_slice(bytemuck::bytes_of(call)))?;
            let reply = self.channels[0].exchange(Combine::Gather, 0.0, vec![own]).await?.concat();
            for (rank, signature) in ranks.iter_mut().enumerate() {
                unpack(&reply, rank, bytemuck::bytes_of_mut(signature))?;
            }
            Ok(())
        };
        run_scoped(&self.runtime, gather, |pending| {
            wait(&self.wait_policy, call, pending, &AtomicBool::new(false))
        })?;
        Signature::compare(&ranks).map(|()| ranks)
    }

    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()> {
        let (combine, share) = match fold {
            Fold::Weighted { shares, .. } => (Combine::Weighted, shares[self.rank]),
            Fold::Plain(ReduceOp::Sum) => (Combine::Sum, 0.0),
            Fold::Plain(ReduceOp::Mean) => (Combine::Mean, 0.0),
            Fold::Plain(ReduceOp::Min) => (Combine::Min, 0.0),
            Fold::Plain(ReduceOp::Max) => (Combine::Max, 0.0),
            Fold::Plain(ReduceOp::Product) => (Combine::Product, 0.0),
            Fold::Plain(other) => {
                return Err(transport_error(format!("the servers cannot take the {other}")));
            }
        };
        let dtype = call.wire_dtype();
        let method = Method { combine, share, dtype, len: data.len(), slice_bytes: SLICE_BYTES };
        let offer = |data: &[u8], slice: Range<usize>| Bytes::copy_from_slice(&data[slice]);
        self.exchange(call, method, data, offer, |data, slice, reply| {
            unpack(reply, 0, &mut data[slice])
        })
    }

    fn broadcast(&mut self, call: &Signature, root: usize, data: &mut [u8]) -> Result<()> {
        let method = self.method_for_bytes(Combine::Gather, data.len());
        let is_root = self.rank == root;
        let offer = |data: &[u8], slice: Range<usize>| {
            if is_root { Bytes::copy_from_slice(&data[slice]) } else { Bytes::new() }
        };
        self.exchange(call, method, data, offer, |data, slice, reply| {
            unpack(reply, root, &mut data[slice])
        })
    }

    fn allgather(
        &mut self,
        call: &Signature,
        data: &[u8],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        let longest = outputs.iter().map(|output| output.len()).max().unwrap_or(0);
        let accept = |outputs: &mut [&mut [u8]], slice: Range<usize>, reply: &[Envelope]| {
            for (rank, output) in outputs.iter_mut().enumerate() {
                let part = clip(&slice, output.len());
                let mut received = words(output, &slice);
                unpack(reply, rank, &mut received)?;
                output[part.clone()].copy_from_slice(&received[..part.len()]);
            }
            Ok(())
        };
        let method = self.method_for_bytes(Combine::Gather, longest);
        self.exchange(call, method, outputs, |_, slice| words(data, &slice).into(), accept)
    }

    fn all_to_all(&mut self, call: &Signature, data: &[u8], output: &mut [u8]) -> Result<()> {
        let part_len = data.len() / self.size;
        let offer = |_: &[u8], slice: Range<usize>| {
            let parts: Vec<_> = data.chunks(part_len).map(|part| &part[slice.clone()]).collect();
            parts.concat().into()
        };
        let accept = |output: &mut [u8], slice: Range<usize>, reply: &[Envelope]| {
            let mut parts = output.chunks_mut(part_len).enumerate();
            parts.try_for_each(|(rank, part)| unpack(reply, rank, &mut part[slice.clone()]))
        };
        let method = self.method_for_bytes(Combine::Scatter, part_len);
        self.exchange(call, method, output, offer, accept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_256_ranks_no_shard_sums_more_than_a_mebibyte_while_others_idle() {
        for ranks in 1..=256 {
            assert!(ranks * least_slice(SLICE_BYTES, ranks) <= 1 << 20, "{ranks}");
        }
    }
}
