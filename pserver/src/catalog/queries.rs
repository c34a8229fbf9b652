//! Calls that read a table's optimizer state, or compute with all of its rows.

use rowferry_kernels::first_non_finite;
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tonic::Status;

use super::entry::Entry;
use crate::limits;
use crate::proto::{GetStateReply, MeasureReply, Norms, TopKReply, TopKRequest};

pub(crate) fn get_state(entry: &Entry, ids: &[u64]) -> Result<GetStateReply, Status> {
    let table = entry.read()?;
    let state = table.read_state(ids).map_err(|why| entry.failed(why))?;
    let shape = [ids.len(), entry.spec.state_width()];
    let state = Envelope::dense(entry.name(), DType::F32, &shape, bytes_of(state));
    let state = state.map_err(|error| Status::internal(error.to_string()))?;
    Ok(GetStateReply { state: Some(state), steps: table.steps() })
}

pub(crate) fn measure(entry: &Entry) -> Result<MeasureReply, Status> {
    let table = entry.read()?;
    entry.check_pass(&table)?;
    let norms = table.norms().map_err(|why| entry.failed(why))?;
    Ok(MeasureReply { norms: Some(Norms::of(entry.name(), &norms)) })
}

pub(crate) fn top_k(entry: &Entry, request: TopKRequest) -> Result<TopKReply, Status> {
    let refuse = |why: String| Status::invalid_argument(format!("table {:?}: {why}", entry.name()));
    let queries = request.queries.unwrap_or_default().values::<f32>();
    let queries = queries.map_err(|error| refuse(error.to_string()))?;
    let (width, count) = (entry.spec.width, request.count as usize);
    if queries.len() % width != 0 || first_non_finite(&queries).is_some() {
        return Err(refuse(format!("a query must be {width} finite values")));
    }
    if count == 0 || queries.len() / width * count > limits::MATCHES {
        let most = limits::MATCHES;
        return Err(refuse(format!("one call finds 1 to {most} rows, over all of its queries")));
    }
    let table = entry.read()?;
    entry.check_pass(&table)?;
    let found = table.top_k(&queries, count, request.is_cosine).map_err(|why| entry.failed(why))?;
    let (ids, scores) = found.into_iter().flatten().map(|it| (it.id, it.score)).unzip();
    Ok(TopKReply { ids, scores })
}
