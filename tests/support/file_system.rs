//! File systems that lack something or fail, as `file_system.c` makes them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{command, run, workspace};

/// How a file system differs from a local one. A text is part of the paths that it concerns.
#[derive(Clone, Copy, Debug)]
pub enum Quirk<'a> {
    NoFolderRename,
    NoFolderSync,
    NoLocks,
    FailStat(&'a str),
    FailSync(&'a str),
    FailRename(&'a str),
    KillAtRename(&'a str),
    /// A process ends with the line `stats: COUNT` on stderr.
    CountStats,
}

/// What an object store's mount lacks.
pub const OBJECT_STORE: [Quirk; 3] = [Quirk::NoFolderRename, Quirk::NoFolderSync, Quirk::NoLocks];

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let built = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
    let source = workspace().join("tests/support/file_system.c");
    run(command("cc -shared -fPIC -o").arg(&built).arg(source).arg("-ldl")).succeeded();
    // Another run of the tests may be using the old one.
    built.persist(folder.join("file_system.so")).unwrap();
    folder.join("file_system.so")
});

pub fn with_quirks<'c>(command: &'c mut Command, quirks: &[Quirk]) -> &'c mut Command {
    let variable = |quirk: &Quirk| match *quirk {
        Quirk::NoFolderRename => ("FS_NO_FOLDER_RENAME", String::new()),
        Quirk::NoFolderSync => ("FS_NO_FOLDER_SYNC", String::new()),
        Quirk::NoLocks => ("FS_NO_LOCKS", String::new()),
        Quirk::FailStat(part) => ("FS_FAIL_STAT", part.to_owned()),
        Quirk::FailSync(part) => ("FS_FAIL_SYNC", part.to_owned()),
        Quirk::FailRename(part) => ("FS_FAIL_RENAME", part.to_owned()),
        Quirk::KillAtRename(part) => ("FS_KILL_AT_RENAME", part.to_owned()),
        Quirk::CountStats => ("FS_COUNT_STATS", String::new()),
    };
    command.env("LD_PRELOAD", &*LIBRARY).envs(quirks.iter().map(variable))
}
