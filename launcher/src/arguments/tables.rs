//! The flags of `rowferry tables`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

#[derive(Args)]
pub(crate) struct Tables {
    #[command(subcommand)]
    pub action: TablesAction,
    /// The running servers, in the order in which their jobs list them
    #[arg(long, global = true, value_name = "ADDR,…", value_delimiter = ',')]
    pub connect: Vec<String>,
    /// A file with the token of those servers
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Use TLS to those servers, and trust the authority in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum TablesAction {
    /// Show each table's size, the job that holds it, and the checkpoint that has its rows
    List {
        /// Print one JSON object for each table
        #[arg(long)]
        json: bool,
    },
    /// Write tables that no job is training as one checkpoint
    Save {
        /// A new folder below the servers' --checkpoint-root
        dir: PathBuf,
        /// The tables to save [default: all]
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
    },
    /// Let jobs go on with tables as they are, although a server has lost some of their steps
    Accept {
        /// The tables to go on with
        #[arg(value_name = "TABLE", required = true)]
        tables: Vec<String>,
    },
    /// Remove tables that no job holds, with all their rows
    Drop {
        /// The tables to remove
        #[arg(value_name = "TABLE", required = true)]
        tables: Vec<String>,
    },
}
