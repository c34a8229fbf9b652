//! What an operator can see of a shard, in Prometheus's text format.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus::{Counter, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use rowferry_table::DiskUsage;
use tokio::runtime::Handle;

use crate::proto::Standing;
use crate::shard::Shard;
use crate::transport::Acceptor;

fn render(shard: &Shard) -> prometheus::Result<String> {
    let by_table = |name, help| IntGaugeVec::new(Opts::new(name, help), &["table"]);
    let rows = by_table("rowferry_table_rows", "Rows that are stored.")?;
    let bytes =
        by_table("rowferry_table_bytes", "Size of rows, optimizer state, counts and indexes.")?;
    for entry in shard.catalog.entries() {
        let table = entry.table.read();
        rows.with_label_values(&[entry.name()]).set(table.stored_rows() as i64);
        bytes.with_label_values(&[entry.name()]).set(table.bytes() as i64);
    }
    let by_copy = |name, help| IntGaugeVec::new(Opts::new(name, help), &["table", "replica"]);
    let copy_rows = by_copy("rowferry_replica_rows", "Rows in this server's copy of a table.")?;
    let help = "2 if this copy is in step with the other, 1 if it is alone, 0 if it is catching up or behind.";
    let copies = by_copy("rowferry_replica_copies", help)?;
    for (replica, shard) in ["0", "1"].into_iter().zip(shard.replicas()) {
        for entry in shard.catalog.entries() {
            let count = match entry.standing.lock().known {
                Standing { is_fenced: true, .. } => 0,
                Standing { term: 0, .. } => continue,
                Standing { is_alone, .. } => 2 - i64::from(is_alone),
            };
            let labels = [entry.name(), replica];
            copies.with_label_values(&labels).set(count);
            copy_rows.with_label_values(&labels).set(entry.table.read().stored_rows() as i64);
        }
    }
    let jobs = IntGauge::new("rowferry_jobs", "Jobs that have joined and not left.")?;
    jobs.set(shard.jobs.count() as i64);
    let help = "Calls that wait for other ranks to reach a round.";
    let waiting = IntGauge::new("rowferry_waiting_ranks", help)?;
    waiting.set(shard.replicas().map(|it| it.jobs.waiting_ranks() as i64).sum());

    let registry = Registry::new();
    for (replica, shard) in ["0", "1"].into_iter().zip(shard.replicas()) {
        for entry in shard.catalog.entries() {
            let Some(usage) = entry.table.read().disk_usage() else { continue };
            register_disk_usage(
                &registry,
                usage,
                &[("table", entry.name()), ("replica", replica)],
            )?;
        }
    }
    registry.register(Box::new(rows))?;
    registry.register(Box::new(bytes))?;
    registry.register(Box::new(copy_rows))?;
    registry.register(Box::new(copies))?;
    registry.register(Box::new(shard.calls.copied.clone()))?;
    registry.register(Box::new(jobs))?;
    registry.register(Box::new(waiting))?;
    registry.register(Box::new(shard.calls.seconds.clone()))?;
    registry.register(Box::new(shard.calls.errors.clone()))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}

/// Adds the metrics of a table that spills, with these labels.
pub fn register_disk_usage(
    registry: &Registry,
    usage: DiskUsage,
    labels: &[(&str, &str)],
) -> prometheus::Result<()> {
    let named = |name: &str, help: &str| {
        let opts = Opts::new(format!("rowferry_spill_{name}"), help);
        labels.iter().fold(opts, |opts, &(label, value)| opts.const_label(label, value))
    };
    let sizes = [
        ("memory_bytes", "Memory of hot rows and the index.", usage.memory_bytes),
        ("file_bytes", "Size of the spill file.", usage.file_bytes),
    ];
    for (name, help, bytes) in sizes {
        let gauge = IntGauge::with_opts(named(name, help))?;
        gauge.set(bytes as i64);
        registry.register(Box::new(gauge))?;
    }
    let totals = [
        ("lookups_total", "Stored rows that were looked up.", usage.lookups as f64),
        ("misses_total", "Those of them that came from the disk.", usage.misses as f64),
        ("read_bytes_total", "Bytes read from the disk.", usage.read_bytes as f64),
        ("written_bytes_total", "Bytes written to the disk.", usage.written_bytes as f64),
        ("wait_seconds_total", "Time that calls waited for the disk.", usage.wait_seconds),
    ];
    for (name, help, total) in totals {
        let counter = Counter::with_opts(named(name, help))?;
        counter.inc_by(total);
        registry.register(Box::new(counter))?;
    }
    Ok(())
}

/// Serves `GET /metrics` on `listener` for as long as `runtime` lives.
pub fn serve_metrics(shard: Arc<Shard>, listener: TcpListener, runtime: &Handle) -> io::Result<()> {
    let _context = runtime.enter();
    let listener = Acceptor::new(listener)?;
    // Rendering waits for table locks, so it stays off the I/O threads.
    let page = move || async move {
        let text =
            tokio::task::spawn_blocking(move || render(&shard)).await.ok().and_then(Result::ok);
        // Nobody authenticates here, so a connection that was kept would be cut in some later scrape.
        let headers =
            [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT), (header::CONNECTION, "close")];
        text.map(|text| (headers, text)).ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    let router = axum::Router::new().route("/metrics", get(page));
    runtime.spawn(axum::serve(listener, router).into_future());
    Ok(())
}
