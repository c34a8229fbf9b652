//! `rowferry tables`.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rowferry::internal::Administrator;
use rowferry_pserver::Listed;
use rowferry_pserver::proto::{Table, TableState};
use serde_json::json;

use crate::arguments::{Tables, TablesAction};
use crate::{print, say, token};

pub(crate) fn run(arguments: &Tables) -> Result<()> {
    let Tables { action, connect, token_file, tls_ca } = arguments;
    let servers = token::servers(connect, token_file.as_deref(), tls_ca.as_deref())?;
    let administrator = Administrator::connect(servers)?;
    match action {
        TablesAction::List { json } => {
            let tables = administrator.list(&[])?;
            if tables.is_empty() {
                say("the servers have no tables");
            }
            let show = if *json { as_json } else { in_words };
            tables.iter().try_for_each(|table| print(show(table)))
        }
        TablesAction::Save { dir, tables } => {
            let tables = administrator.list(tables)?;
            ensure!(!tables.is_empty(), "the servers have no tables to save");
            administrator.save(&tables, dir)?;
            tables.iter().try_for_each(|Listed { table, state, .. }| {
                print(format_args!(
                    "saved table {:?} with {} rows in {}",
                    table.name,
                    state.rows,
                    dir.display()
                ))
            })
        }
        TablesAction::Accept { tables } => administrator.list(tables)?.iter().try_for_each(|it| {
            administrator.accept(it)?;
            print(format_args!("accepted table {:?} with {} rows", it.table.name, it.state.rows))
        }),
        TablesAction::Drop { tables } => {
            let tables = administrator.list(tables)?;
            tables
                .iter()
                .try_for_each(|Listed { table, .. }| administrator.check_may_drop(&table.name))?;
            tables.iter().try_for_each(|Listed { table, .. }| {
                let rows = administrator.drop_table(&table.name)?.rows;
                print(format_args!("dropped table {:?} with {rows} rows", table.name))
            })
        }
    }
}

fn as_json(Listed { table, state, loss }: &Listed) -> String {
    let (Table { name, width, .. }, TableState { rows, bytes, steps, holder, saved_in, .. }) =
        (table, state);
    json!({
        "name": name, "width": width, "optimizer": table.rule().label(), "rows": rows,
        "bytes": bytes, "steps": steps, "holder": holder, "saved_in": saved_in,
        "problem": loss.as_ref().map(ToString::to_string),
    })
    .to_string()
}

fn in_words(Listed { table, state, loss }: &Listed) -> String {
    let (Table { name, width, .. }, TableState { rows, steps, .. }) = (table, state);
    let (optimizer, bytes) = (table.rule().label(), ByteSize(state.bytes));
    let mut lines = vec![format!(
        "{name:?}: {rows} rows of width {width}, {optimizer}, {steps} steps, {bytes}"
    )];
    lines.extend(state.holder.as_ref().map(|holder| format!("in use by {holder}")));
    match &state.saved_in {
        Some(folder) => lines.push(format!("saved in {folder}")),
        None if state.is_empty => {}
        None => lines.push("has changes that are in no checkpoint".to_owned()),
    }
    lines.extend(loss.as_ref().map(ToString::to_string));
    lines.join("\n  ")
}
