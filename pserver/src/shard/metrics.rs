//! The calls that a shard has answered.

use std::time::Duration;

use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, exponential_buckets};
use tonic::Status;

pub(crate) struct CallMetrics {
    pub seconds: HistogramVec,
    pub errors: IntCounterVec,
}

impl CallMetrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let help = "Time to answer a call, waiting for other ranks included.";
        let seconds = HistogramOpts::new("rowferry_call_seconds", help);
        let seconds = seconds.buckets(exponential_buckets(1e-4, 4.0, 10)?);
        let errors =
            Opts::new("rowferry_call_errors_total", "Calls that were answered with an error.");
        Ok(Self {
            seconds: HistogramVec::new(seconds, &["method"])?,
            errors: IntCounterVec::new(errors, &["method", "code"])?,
        })
    }

    pub(crate) fn record(&self, method: &'static str, took: Duration, error: Option<&Status>) {
        self.seconds.with_label_values(&[method]).observe(took.as_secs_f64());
        if let Some(error) = error {
            self.errors.with_label_values(&[method, &format!("{:?}", error.code())]).inc();
            tracing::warn!(method, code = ?error.code(), reason = ?error.message(), "refused a call");
        }
    }
}
