//! What an operator can see of the server, in Prometheus's text format.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    TextEncoder, exponential_buckets,
};
use rowferry_dataset::{Field, Rates};
use rowferry_pserver::{DiskUsage, register_disk_usage};

pub(crate) struct Metrics {
    registry: Registry,
    pub seconds: Histogram,
    pub requests: IntCounterVec,
    pub rows: IntCounter,
    pub step: IntGauge,
    pub loads: IntCounterVec,
    unseen: CounterVec,
    empty: CounterVec,
    /// What those two have yet to count. Finding a label's counter costs more than scoring a cell.
    uncounted: Mutex<BTreeMap<String, Rates>>,
    /// As of the last request, if the model's rows spill.
    pub disk: Mutex<Option<DiskUsage>>,
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let name = |name| format!("rowferry_score_{name}");
        let opts = |short, help: &str| Opts::new(name(short), help);
        let help = "The time from a request's head to its scores.";
        let buckets = exponential_buckets(1.0 / 16384.0, 2.0, 18)?;
        let metrics = Self {
            registry: Registry::new(),
            seconds: Histogram::with_opts(
                HistogramOpts::new(name("seconds"), help).buckets(buckets),
            )?,
            requests: IntCounterVec::new(
                opts("requests_total", "Requests to score, by their answer."),
                &["status"],
            )?,
            rows: IntCounter::with_opts(opts("rows_total", "Rows that were scored."))?,
            step: IntGauge::with_opts(opts("step", "The step of the model that is being served."))?,
            loads: IntCounterVec::new(
                opts("loads_total", "Newer checkpoints, by what became of them."),
                &["outcome"],
            )?,
            unseen: CounterVec::new(
                opts("unseen_total", "Rows whose value the model has no row for."),
                &["column"],
            )?,
            empty: CounterVec::new(opts("empty_total", "Rows that have no value."), &["column"])?,
            uncounted: Mutex::default(),
            disk: Mutex::default(),
        };
        let Self { registry, seconds, requests, rows, step, loads, unseen, empty, .. } = &metrics;
        registry.register(Box::new(seconds.clone()))?;
        registry.register(Box::new(requests.clone()))?;
        registry.register(Box::new(rows.clone()))?;
        registry.register(Box::new(step.clone()))?;
        registry.register(Box::new(loads.clone()))?;
        registry.register(Box::new(unseen.clone()))?;
        registry.register(Box::new(empty.clone()))?;
        Ok(metrics)
    }

    pub(crate) fn add_coverage(&self, fields: &[Field], sums: &[Rates]) {
        let mut uncounted = self.uncounted.lock();
        for (field, sum) in fields.iter().zip(sums).filter(|(_, sum)| **sum != Rates::default()) {
            if let Some(total) = uncounted.get_mut(field.name()) {
                total.unseen += sum.unseen;
                total.empty += sum.empty;
            } else {
                uncounted.insert(field.name().to_owned(), *sum);
            }
        }
    }

    /// Each of `fields` shows, also while its counts are 0.
    pub(crate) fn render(&self, fields: &[String]) -> prometheus::Result<String> {
        let uncounted = std::mem::take(&mut *self.uncounted.lock());
        let zeros = fields.iter().map(|name| (name.clone(), Rates::default()));
        for (name, sums) in zeros.chain(uncounted) {
            self.unseen.with_label_values(&[&name]).inc_by(sums.unseen);
            self.empty.with_label_values(&[&name]).inc_by(sums.empty);
        }
        let of_disk = Registry::new();
        if let Some(usage) = *self.disk.lock() {
            register_disk_usage(&of_disk, usage, &[])?;
        }
        TextEncoder::new().encode_to_string(&[self.registry.gather(), of_disk.gather()].concat())
    }
}
