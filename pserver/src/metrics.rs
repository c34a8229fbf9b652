//! What an operator can see of a shard, in Prometheus's text format.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};
use tokio::runtime::Handle;
use tonic::Status;

use crate::Shard;
use crate::server::Acceptor;

/// A shard's state at one moment.
pub(crate) struct Census {
    pub jobs: usize,
    pub waiting_ranks: usize,
    /// Each table's name, rows and bytes.
    pub tables: Vec<(String, u64, u64)>,
}

/// The calls that a shard has answered.
pub(crate) struct Calls {
    seconds: HistogramVec,
    errors: IntCounterVec,
}

impl Default for Calls {
    fn default() -> Self {
        let create = || -> prometheus::Result<Self> {
            let seconds = HistogramOpts::new(
                "rowferry_call_seconds",
                "Time to answer a call, waiting for other ranks included.",
            );
            let errors =
                Opts::new("rowferry_call_errors_total", "Calls that were answered with an error.");
            Ok(Self {
                seconds: HistogramVec::new(
                    seconds.buckets(exponential_buckets(1e-4, 4.0, 10)?),
                    &["method"],
                )?,
                errors: IntCounterVec::new(errors, &["method", "code"])?,
            })
        };
        create().expect("the names and buckets above are valid")
    }
}

impl Calls {
    pub(crate) fn record(&self, method: &'static str, took: Duration, error: Option<&Status>) {
        self.seconds.with_label_values(&[method]).observe(took.as_secs_f64());
        if let Some(error) = error {
            self.errors.with_label_values(&[method, &format!("{:?}", error.code())]).inc();
            tracing::warn!(method, code = ?error.code(), reason = ?error.message(), "refused a call");
        }
    }
}

fn render(shard: &Shard) -> prometheus::Result<String> {
    let census = shard.census();
    let by_table = |name, help| IntGaugeVec::new(Opts::new(name, help), &["table"]);
    let rows = by_table("rowferry_table_rows", "Rows in memory.")?;
    let bytes =
        by_table("rowferry_table_bytes", "Memory of rows, optimizer state, counts and indexes.")?;
    for (table, row_count, byte_count) in &census.tables {
        rows.with_label_values(&[table]).set(*row_count as i64);
        bytes.with_label_values(&[table]).set(*byte_count as i64);
    }
    let jobs = IntGauge::new("rowferry_jobs", "Jobs that have joined and not left.")?;
    jobs.set(census.jobs as i64);
    let waiting = IntGauge::new(
        "rowferry_waiting_ranks",
        "Calls that wait for other ranks to reach a round.",
    )?;
    waiting.set(census.waiting_ranks as i64);

    let Calls { seconds, errors } = &shard.calls;
    let all: [Box<dyn Collector>; 6] = [
        Box::new(rows),
        Box::new(bytes),
        Box::new(jobs),
        Box::new(waiting),
        Box::new(seconds.clone()),
        Box::new(errors.clone()),
    ];
    let registry = Registry::new();
    all.into_iter().try_for_each(|metric| registry.register(metric))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}

/// Serves `GET /metrics` on `listener` for as long as `runtime` lives.
pub fn serve_metrics(shard: Arc<Shard>, listener: TcpListener, runtime: &Handle) -> io::Result<()> {
    let _context = runtime.enter();
    let listener = Acceptor::new(listener)?;
    // The census waits for table locks, so it stays off the I/O threads.
    let page = move || async move {
        let text =
            tokio::task::spawn_blocking(move || render(&shard)).await.ok().and_then(Result::ok);
        // Nobody authenticates here, so a connection that was kept would be cut in some later scrape.
        let headers =
            [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT), (header::CONNECTION, "close")];
        text.map(|text| (headers, text)).ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    runtime.spawn(
        axum::serve(listener, axum::Router::new().route("/metrics", get(page))).into_future(),
    );
    Ok(())
}
