//! Answers several calls that came as one, and passes on those for other shards of this host.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;
use prost::Message;
use tonic::Status;

use super::service::Call;
use super::state::Shard;
use crate::limits;
use crate::proto::{
    BundleReply, BundleRequest, BundledCall, CommitRequest, ExchangeRequest, PrefetchRequest,
    SendRequest,
};
use crate::transport::{CallQuota, unary};

type Result<T> = std::result::Result<T, Status>;
/// Calls or replies, each with its place in the bundle.
type Numbered<T> = Vec<(usize, T)>;

/// The first refusal ends the bundle, since the other calls may be waiting for the refused one.
pub(super) async fn answer(
    shard: &Shard,
    request: BundleRequest,
    quota: Option<&CallQuota>,
) -> Result<BundleReply> {
    check_limits(&request)?;
    if let Some(quota) = quota {
        quota.share_among_bundle(request.reply_bytes as usize);
    }
    let own_number = shard.catalog.position().map(|position| position.shard);
    let own = FuturesUnordered::new();
    let mut for_others: BTreeMap<u32, Numbered<BundledCall>> = BTreeMap::new();
    for (place, call) in request.calls.into_iter().enumerate() {
        if Some(call.shard) == own_number {
            own.push(async move { Ok((place, answer_one(shard, call, quota).await?)) });
        } else {
            for_others.entry(call.shard).or_default().push((place, call));
        }
    }
    let passed_on: FuturesUnordered<_> =
        for_others.into_iter().map(|(other, calls)| pass_on(shard, other, calls)).collect();
    let (mut replies, others): (Numbered<Bytes>, _) =
        try_join(own.try_collect(), passed_on.try_concat()).await?;
    replies.extend(others);
    replies.sort_unstable_by_key(|&(place, _)| place);
    Ok(BundleReply { replies: replies.into_iter().map(|(_, reply)| reply).collect() })
}

fn check_limits(request: &BundleRequest) -> Result<()> {
    let bytes = request.reply_bytes.max(request.encoded_len() as u64);
    if request.calls.len() <= limits::BUNDLED_CALLS && bytes <= limits::BUNDLE_BYTES as u64 {
        return Ok(());
    }
    Err(Status::out_of_range(format!(
        "a bundle has at most {} calls and {} bytes each way; make the calls one by one",
        limits::BUNDLED_CALLS,
        limits::BUNDLE_BYTES
    )))
}

async fn answer_one(shard: &Shard, call: BundledCall, quota: Option<&CallQuota>) -> Result<Bytes> {
    match call.method.as_str() {
        PrefetchRequest::METHOD => answer_as::<PrefetchRequest>(shard, call.request, quota).await,
        SendRequest::METHOD => answer_as::<SendRequest>(shard, call.request, quota).await,
        CommitRequest::METHOD => answer_as::<CommitRequest>(shard, call.request, quota).await,
        ExchangeRequest::METHOD => answer_as::<ExchangeRequest>(shard, call.request, quota).await,
        _ => Err(Status::invalid_argument("a bundle takes Prefetch, Send, Commit and Exchange")),
    }
}

async fn answer_as<C: Call>(
    shard: &Shard,
    request: Bytes,
    quota: Option<&CallQuota>,
) -> Result<Bytes> {
    let request: C = unary::decode(request)?;
    Ok(request.answer(shard, quota).await?.encode_to_vec().into())
}

async fn pass_on(
    shard: &Shard,
    other: u32,
    calls: Numbered<BundledCall>,
) -> Result<Numbered<Bytes>> {
    if let Some(neighbours) = shard.neighbours.get()
        && let Some(&holder) = neighbours.holders.get(&other)
        && holder != neighbours.own
    {
        let (places, calls): (Vec<usize>, _) = calls.into_iter().unzip();
        let request = BundleRequest { calls, reply_bytes: 0 };
        let reply: BundleReply =
            neighbours.outbox.call(holder, BundleRequest::METHOD, &request).await?;
        return Ok(places.into_iter().zip(reply.replies).collect());
    }
    Err(Status::failed_precondition(format!(
        "a bundled call is for shard {other}, which is not here"
    )))
}
