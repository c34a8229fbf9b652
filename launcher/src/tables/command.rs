//! Each action, and what it prints.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rowferry_pserver::Listed;
use rowferry_pserver::proto::{Table, TableState};
use serde_json::json;

use super::administrator::Administrator;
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
            for table in &tables {
                print(show(table))?;
            }
        }
        TablesAction::Save { dir, tables } => {
            let tables = administrator.list(tables)?;
            ensure!(!tables.is_empty(), "the servers have no tables to save");
            administrator.save(&tables, dir)?;
            for Listed { table, state, .. } in &tables {
                let folder = dir.display();
                print(format_args!(
                    "saved table {:?} with {} rows in {folder}",
                    table.name, state.rows
                ))?;
            }
        }
        TablesAction::Accept { tables } => {
            for Listed { table, state, .. } in administrator.list(tables)? {
                administrator.accept(&table)?;
                print(format_args!("accepted table {:?} with {} rows", table.name, state.rows))?;
            }
        }
        TablesAction::Drop { tables } => {
            let tables = administrator.list(tables)?;
            for Listed { table, .. } in &tables {
                administrator.check_may_drop(&table.name)?;
            }
            for Listed { table, .. } in &tables {
                let rows = administrator.drop_table(&table.name)?.rows;
                print(format_args!("dropped table {:?} with {rows} rows", table.name))?;
            }
        }
    }
    Ok(())
}

fn as_json(Listed { table, state, loss }: &Listed) -> String {
    let Table { name, width, .. } = table;
    let TableState { rows, bytes, steps, holder, saved_in, .. } = state;
    json!({
        "name": name, "width": width, "optimizer": table.rule().label(), "rows": rows,
        "bytes": bytes, "steps": steps, "holder": holder, "saved_in": saved_in,
        "problem": loss.as_ref().map(ToString::to_string),
    })
    .to_string()
}

fn in_words(Listed { table, state, loss }: &Listed) -> String {
    let Table { name, width, .. } = table;
    let TableState { rows, steps, .. } = state;
    let optimizer = table.rule().label();
    let bytes = ByteSize(state.bytes);
    let mut lines = vec![format!(
        "{name:?}: {rows} rows of width {width}, {optimizer}, {steps} steps, {bytes}"
    )];
    if let Some(holder) = &state.holder {
        lines.push(format!("in use by {holder}"));
    }
    match &state.saved_in {
        Some(folder) => lines.push(format!("saved in {folder}")),
        None if state.is_empty => {}
        None => lines.push("has changes that are in no checkpoint".to_owned()),
    }
    if let Some(loss) = loss {
        lines.push(loss.to_string());
    }
    lines.join("\n  ")
}
