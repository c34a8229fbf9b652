//! Which processes reach each other's shards through shared memory: a pure function of what they found.

use crate::collective::Collective;
use crate::host::HostInfo;

/// All processes, in groups that share memory. Each group is in order, and so has its workers first.
pub(crate) fn neighbourhoods(infos: &[HostInfo]) -> Vec<Vec<usize>> {
    let may_share = |info: &HostInfo| {
        info.no_shared_memory.is_none() && infos[0].requested != Collective::Pserver
    };
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (process, info) in infos.iter().enumerate() {
        let shares_with = |other: &HostInfo| {
            may_share(info) && may_share(other) && other.memory_domain() == info.memory_domain()
        };
        match groups.iter_mut().find(|group| shares_with(&infos[group[0]])) {
            Some(group) => group.push(process),
            None => groups.push(vec![process]),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_processes_that_can_map_each_others_memory_are_neighbours() {
        let info = |machine: char| HostInfo { machine: machine.into(), ..HostInfo::default() };
        let mut infos: Vec<HostInfo> = "ababaa".chars().map(info).collect();
        infos[0].no_shared_memory = Some("forbidden".to_owned());
        infos[5].container = "another".to_owned();
        assert_eq!(neighbourhoods(&infos), [vec![0], vec![1, 3], vec![2, 4], vec![5]]);
        infos[0].requested = Collective::Pserver;
        assert_eq!(neighbourhoods(&infos).len(), infos.len());
    }
}
