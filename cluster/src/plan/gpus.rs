//! Which GPU each rank gets, and whether NCCL joins them: a pure function of what all ranks found.

use std::collections::HashMap;

use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::host::HostInfo;

/// Each rank's GPU, by its number in that rank's process. The ranks of a host take its GPUs in turn,
/// unless they have chosen.
pub(super) fn assign(infos: &[HostInfo]) -> Vec<Option<usize>> {
    let mut seen = HashMap::new();
    let gpu_of = |info: &HostInfo| {
        let local_rank = seen.entry(info.machine.clone()).and_modify(|n| *n += 1).or_insert(0usize);
        info.gpus.chosen.unwrap_or(*local_rank).checked_rem(info.gpus.uuids.len())
    };
    infos.iter().map(gpu_of).collect()
}

fn why_not_nccl(infos: &[HostInfo]) -> Option<String> {
    let mut owners = HashMap::new();
    for (rank, (info, gpu)) in infos.iter().zip(assign(infos)).enumerate() {
        let who = format!("rank {rank} on {}", info.host);
        let found = &info.gpus;
        let Some(gpu) = gpu else { return Some(format!("{who} has no GPU: {}", found.why_none)) };
        if let Some(why) = &found.no_nccl {
            return Some(format!("{who} has no NCCL: {why}"));
        }
        let device = (&found.uuids[gpu], &found.nccl_host);
        if let Some(other) = owners.insert(device, rank).filter(|_| !found.may_share) {
            return Some(format!("{who} has no GPU of its own: it shares one with rank {other}"));
        }
    }
    None
}

/// Whether NCCL is used, and a clause that says why or why not.
pub(super) fn choose(infos: &[HostInfo]) -> Result<(bool, String)> {
    match (infos[0].requested, why_not_nccl(infos)) {
        (Collective::Nccl, Some(why)) => Err(Error::invalid(format!(
            "`nccl` was asked for, but {why}; with the collective `auto`, rowferry finds a route that works"
        ))),
        (Collective::Auto, Some(why)) => Ok((false, why)),
        (Collective::Auto, None) => Ok((true, "every rank has a GPU and the library".to_owned())),
        (requested, _) => {
            Ok((requested == Collective::Nccl, format!("`{requested}` was asked for")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Gpus;

    /// Each rank as its host, a colon, and a letter for each GPU that it sees.
    fn infos(ranks: &str) -> Vec<HostInfo> {
        let info = |rank: &str| {
            let (host, uuids) = rank.split_once(':').unwrap();
            let gpus = Gpus { uuids: uuids.chars().map(String::from).collect(), ..Gpus::default() };
            HostInfo { host: host.into(), machine: host.into(), gpus, ..HostInfo::default() }
        };
        ranks.split(' ').map(info).collect()
    }

    #[test]
    fn nccl_needs_a_gpu_of_its_own_for_every_rank() {
        let cases = [
            ("x:ab x:ab y:c", vec![Some(0), Some(1), Some(0)], None),
            ("x:b x:a", vec![Some(0), Some(0)], None),
            ("x:ab x:ab x:ab", vec![Some(0), Some(1), Some(0)], Some("shares one with rank 0")),
            ("x:ab x:ba", vec![Some(0), Some(1)], Some("shares one with rank 0")),
            ("x:a y:", vec![Some(0), None], Some("rank 1 on y has no GPU")),
        ];
        for (ranks, gpus, phrase) in cases {
            let (uses_nccl, why) = choose(&infos(ranks)).unwrap();
            assert_eq!((assign(&infos(ranks)), uses_nccl), (gpus, phrase.is_none()), "{ranks}");
            assert!(why.contains(phrase.unwrap_or("every rank")), "{why}");
        }
    }
}
