//! `rowferry tables`: the tables of running servers, seen from outside any job.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use rowferry::internal::{declare_table, join};
use rowferry::{Error, Job, Servers};
use rowferry_cluster::{Credentials, Settings, start_threads};
use rowferry_pserver::proto::{Table, TableState};
use rowferry_pserver::{Client, Copies, Listed, PendingCall};
use serde_json::json;

use crate::arguments::{Tables, TablesAction};
use crate::{print, say, token};

const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn run(arguments: &Tables) -> Result<()> {
    let Tables { action, connect, token_file, tls_ca } = arguments;
    let servers = match token::servers(connect, token_file.as_deref(), tls_ca.as_deref())? {
        Some(servers) => servers.over_environment()?,
        None => Servers::from_environment_or(None)?
            .context("no servers are named; pass --connect ADDR,…")?,
    };
    let threads = start_threads(1)?;
    let client = servers.client(TIMEOUT, &threads)?;
    match action {
        TablesAction::List { json } => {
            let tables = list(&client, &[])?;
            if tables.is_empty() {
                say("the servers have no tables");
            }
            let show = if *json { as_json } else { in_words };
            for table in &tables {
                print(show(table))?;
            }
        }
        TablesAction::Save { dir, tables } => {
            let tables = list(&client, tables)?;
            ensure!(!tables.is_empty(), "the servers have no tables to save");
            save(&servers, &tables, dir)?;
            for Listed { table, state, .. } in &tables {
                let what = format!("table {:?} with {} rows", table.name, state.rows);
                print(format_args!("saved {what} in {}", dir.display()))?;
            }
        }
        TablesAction::Accept { tables } => {
            for Listed { table, state, loss, copies } in list(&client, tables)? {
                // It would cost the second copies.
                if loss.is_none() && !copies.is_empty() {
                    print(format_args!("table {:?} has lost nothing", table.name))?;
                    continue;
                }
                // Joining tells a server that has come back empty which shard it is.
                let job = job_of_one(&servers, false)?;
                let version =
                    getrandom::u64().map_err(Error::cannot("name the table's version"))?;
                wait(client.accept(table.clone(), version))?;
                job.finish()?;
                print(format_args!("accepted table {:?} with {} rows", table.name, state.rows))?;
            }
        }
        TablesAction::Drop { tables } => {
            let tables = list(&client, tables)?;
            // A trial first, so that none is dropped if a live job holds any.
            for Listed { table, .. } in &tables {
                wait(client.drop_table(&table.name, true))?;
            }
            for Listed { table, state, .. } in &tables {
                wait(client.drop_table(&table.name, false))?;
                print(format_args!("dropped table {:?} with {} rows", table.name, state.rows))?;
            }
        }
    }
    Ok(())
}

fn wait<T>(call: PendingCall<T>) -> Result<T> {
    Ok(call.wait().map_err(Error::from_client)?)
}

/// The tables with these names, or with none, all of them. They come in the order of their names.
fn list(client: &Client, names: &[String]) -> Result<Vec<Listed>> {
    let mut tables = wait(client.describe())?;
    let known: Vec<&String> = tables.iter().map(|it| &it.table.name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        bail!("the servers have no table {name:?}; they have {:?}", &known[..known.len().min(8)]);
    }
    tables.retain(|it| names.is_empty() || names.contains(&it.table.name));
    Ok(tables)
}

/// It is alone even where a launcher has started this process.
fn job_of_one(servers: &Servers, has_replicas: bool) -> Result<Job> {
    let timeout = Settings::default().with_environment()?.timeout;
    let servers = Some(servers.clone());
    let replicas = has_replicas.then_some(2);
    let settings =
        Settings { servers, timeout, replicas, is_cpu_only: true, ..Settings::default() };
    Ok(join(Some(Credentials::for_first_rank(1, true)?), &settings)?)
}

/// Writes the tables as one checkpoint in a new `folder`. No job can train them meanwhile.
fn save(servers: &Servers, tables: &[Listed], folder: &Path) -> Result<()> {
    let job = job_of_one(servers, tables.iter().any(|it| !it.copies.is_empty()))?;
    if job.checkpoints(folder).read_only(true).open()?.peek()?.is_some() {
        bail!("{} holds checkpoints already; save to a new folder", folder.display());
    }
    for Listed { table, .. } in tables {
        declare_table(&job, table.clone())?;
    }
    let step = tables.iter().map(|it| it.state.steps).max().unwrap_or(0);
    job.checkpoints(folder).open()?.save_last(step, &[], b"")?;
    Ok(job.finish()?)
}

fn as_json(Listed { table, state, loss, copies }: &Listed) -> String {
    let Table { name, width, .. } = table;
    let TableState { rows, bytes, steps, holder, saved_in, .. } = state;
    json!({
        "name": name, "width": width, "optimizer": table.rule().label(), "rows": rows,
        "bytes": bytes, "steps": steps, "holder": holder, "saved_in": saved_in,
        "problem": loss.as_ref().map(ToString::to_string),
        "copies": (!copies.is_empty()).then(|| Vec::from_iter(copies.iter().map(|it| match it {
            Copies::Two => "two",
            Copies::CatchingUp(..) => "catching up",
            Copies::One => "one",
        }))),
    })
    .to_string()
}

fn in_words(Listed { table, state, loss, copies }: &Listed) -> String {
    let Table { name, width, .. } = table;
    let TableState { rows, steps, .. } = state;
    let optimizer = table.rule().label();
    let bytes = ByteSize(state.bytes);
    let mut text =
        format!("{name:?}: {rows} rows of width {width}, {optimizer}, {steps} steps, {bytes}");
    if let Some(holder) = &state.holder {
        text += &format!("\n  in use by {holder}");
    }
    if !copies.is_empty() && copies.iter().all(|&copies| copies == Copies::Two) {
        text += "\n  every shard has two copies";
    }
    for (shard, copies) in copies.iter().enumerate() {
        match copies {
            Copies::Two => {}
            Copies::CatchingUp(done, all) => {
                text += &format!(
                    "\n  shard {shard} has one copy, and the second has caught up with {done} of {all} rows"
                );
            }
            Copies::One => text += &format!("\n  shard {shard} has only one copy"),
        }
    }
    match &state.saved_in {
        Some(folder) => text += &format!("\n  saved in {folder}"),
        None if state.is_empty => {}
        None => text += "\n  has changes that are in no checkpoint",
    }
    if let Some(loss) = loss {
        text += &format!("\n  {loss}");
    }
    text
}
