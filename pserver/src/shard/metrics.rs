//! The calls that a shard has answered.

use std::time::Duration;

use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, exponential_buckets};
use prost::Message;
use tonic::Status;

use crate::proto::CopyRequest;

#[derive(Clone)]
pub(crate) struct CallMetrics {
    pub seconds: HistogramVec,
    pub errors: IntCounterVec,
    pub copied: IntCounterVec,
}

impl CallMetrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let help = "Time to answer a call, waiting for other ranks included.";
        let seconds = HistogramOpts::new("rowferry_call_seconds", help);
        let seconds = seconds.buckets(exponential_buckets(1e-4, 4.0, 10)?);
        let errors =
            Opts::new("rowferry_call_errors_total", "Calls that were answered with an error.");
        let help = "Bytes of the copies by which replicas catch up.";
        let copied = Opts::new("rowferry_replica_copied_bytes_total", help);
        Ok(Self {
            copied: IntCounterVec::new(copied, &["direction"])?,
            seconds: HistogramVec::new(seconds, &["method"])?,
            errors: IntCounterVec::new(errors, &["method", "code"])?,
        })
    }

    pub(crate) fn note_copied(&self, direction: &str, piece: &CopyRequest) {
        self.copied.with_label_values(&[direction]).inc_by(piece.encoded_len() as u64);
    }

    pub(crate) fn record(&self, method: &'static str, took: Duration, error: Option<&Status>) {
        self.seconds.with_label_values(&[method]).observe(took.as_secs_f64());
        if let Some(error) = error {
            self.errors.with_label_values(&[method, &format!("{:?}", error.code())]).inc();
            tracing::warn!(method, code = ?error.code(), reason = ?error.message(), "refused a call");
        }
    }
}
