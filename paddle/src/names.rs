//! What Paddle says through the names of its variables.

use crate::config::Mode;

pub(crate) const BATCH_BARRIER: &str = "BATCH_BARRIER@RECV";
pub(crate) const FETCH_BARRIER: &str = "FETCH_BARRIER@RECV";
pub(crate) const COMPLETE: &str = "COMPLETE@RECV";
pub(crate) const TERMINATE: &str = "TERMINATE@RECV";
pub(crate) const WITHOUT_BARRIER: &str = "@WITHOUT_BARRIER@RECV";
/// The folder in which a checkpoint has its distributed tables.
pub(crate) const LOOKUP_TABLES: &str = "__lookup_table__";

/// `name` without a suffix such as `.block3`, and the number in it.
fn numbered<'a>(name: &'a str, marker: &str) -> (&'a str, Option<usize>) {
    let split = name.rsplit_once(marker).and_then(|(stem, n)| Some((stem, n.parse().ok()?)));
    split.map_or((name, None), |(stem, number)| (stem, Some(number)))
}

/// `emb` and `.block1` for `emb.block1`.
pub(crate) fn split_block(name: &str) -> (&str, &str) {
    name.split_at(numbered(name, ".block").0.len())
}

/// The name of a parameter's optimizer state, such as `emb_moment1_0`. That of a block has no suffix.
pub(crate) fn state_of(parameter: &str, state: &str) -> String {
    format!("{}_{state}_0", split_block(parameter).0)
}

/// The parameter that a sent variable changes, and the trainer that its name gives.
pub(crate) fn target_of(
    sent: &str,
    mode: Mode,
    trainers: usize,
) -> Result<(String, usize), String> {
    let (stem, trainer) = numbered(numbered(sent, ".pserver_").0, ".trainer_");
    let (whole, block) = split_block(stem);
    let (target, fits) = match (stem.strip_suffix(".delta"), whole.strip_suffix("@GRAD")) {
        (Some(target), _) => (target.to_owned(), mode == Mode::Geo),
        (_, Some(whole)) => {
            let is_sync = trainer.is_some() || trainers == 1;
            let fits =
                if mode == Mode::Sync { is_sync } else { mode == Mode::Async && trainer.is_none() };
            (format!("{whole}{block}"), fits)
        }
        _ => return Err("it is neither a gradient, NAME@GRAD, nor a change, NAME.delta".to_owned()),
    };
    if !fits || trainer.is_some_and(|trainer| trainer >= trainers) {
        return Err(format!(
            "no trainer of this job sends that: the server's config has mode {mode} and {trainers} \
             trainers; transpile the program likewise"
        ));
    }
    Ok((target, trainer.unwrap_or(0)))
}
