//! Keeps the files that trainers ask for inside the server's `--checkpoint-root`.

use std::path::{Component, Path, PathBuf};

use crate::names;

/// Where a table's file goes under the canonical `root`. Makes its folders.
pub(super) fn confine(root: &Path, given: &Path) -> Result<PathBuf, String> {
    let outside = || format!("it is not under {}, this server's --checkpoint-root", root.display());
    let inside = given.strip_prefix(root).unwrap_or(given);
    if !inside.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let folders = inside.parent().filter(|folders| folders.ends_with(names::LOOKUP_TABLES));
    let (Some(folders), Some(file)) = (folders, inside.file_name()) else {
        return Err(format!("a table's file must be in a folder named {}", names::LOOKUP_TABLES));
    };
    let mut folder = root.to_owned();
    for name in folders {
        // One at a time, so that nothing is made behind a link that leads outside.
        folder.push(name);
        let made = std::fs::create_dir_all(&folder).and_then(|()| folder.canonicalize());
        folder = made.map_err(|why| format!("cannot make its folder: {why}"))?;
        if !folder.starts_with(root) {
            return Err(outside());
        }
    }
    Ok(folder.join(file))
}
