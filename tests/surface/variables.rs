//! The environment variables that the product's code names.

use std::collections::BTreeSet;

use walkdir::WalkDir;

use super::assert_is_as_recorded;
use super::modules::CRATES;
use crate::support::workspace;

const PREFIX: &str = "ROWFERRY_";

fn named_in(folder: String) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in WalkDir::new(workspace().join(folder)) {
        let path = entry.unwrap().into_path();
        if !path.extension().is_some_and(|kind| kind == "rs" || kind == "py" || kind == "md") {
            continue;
        }
        for after in std::fs::read_to_string(path).unwrap().split(PREFIX).skip(1) {
            let is_part = |c: &char| c.is_ascii_uppercase() || c.is_ascii_digit() || *c == '_';
            let rest: String = after.chars().take_while(is_part).collect();
            if !rest.is_empty() {
                names.insert(format!("{PREFIX}{rest}"));
            }
        }
    }
    names
}

#[test]
fn the_variables_are_as_recorded_and_as_the_docs_say() {
    let folders = CRATES
        .map(|(_, folder)| folder)
        .into_iter()
        .chain(["dataset", "ctr", "launcher", "python"]);
    let folders = folders.map(|folder| format!("{folder}/src")).chain(["python/rowferry".into()]);
    let in_code: BTreeSet<String> = folders.flat_map(named_in).collect();
    assert_is_as_recorded("variables.txt", in_code.clone());
    let in_docs = named_in("docs".to_owned());
    let on_one_side: Vec<_> = in_code.symmetric_difference(&in_docs).collect();
    assert!(on_one_side.is_empty(), "only in the code or only in docs/: {on_one_side:?}");
}
