//! The metrics that a server shows, with their types and the names of their labels.

use std::collections::BTreeSet;

use rowferry::{Reader, Servers};

use super::assert_is_as_recorded;
use crate::serve::Fleet;

fn outline(line: &str) -> Option<String> {
    if line.starts_with('#') {
        return line.strip_prefix("# TYPE ").map(str::to_owned);
    }
    let (name, labels) = line.split_once('{')?;
    let labels: Vec<&str> = labels.split(',').filter_map(|it| it.split('=').next()).collect();
    Some(format!("{name} by {}", labels.join(" ")))
}

#[test]
fn the_metrics_are_as_recorded() {
    // Some metrics appear only with a table, and after a refused call.
    let fleet = Fleet::start(&[""]);
    let job = fleet.job();
    job.table("items", 1).build().and_then(|_| job.finish()).unwrap();
    Reader::connect(&Servers::at(&fleet.addresses).token("wrong")).unwrap_err();

    let lines: BTreeSet<String> = fleet.metrics(0).lines().filter_map(outline).collect();
    assert_is_as_recorded("metrics.txt", lines);
}
