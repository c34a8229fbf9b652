//! The `rowferry` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let itself = std::env::current_exe().map_or("rowferry".into(), Into::into);
    rowferry_cli::main(std::env::args_os().skip(1).collect(), vec![itself]).into()
}
