//! The address at which other hosts can reach this one.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use crate::error::{Error, Result};
use crate::variables::{Environment, IFNAME};

/// Networks for the containers or guests of one host. Every host has the same addresses there.
const LOCAL_ONLY: [&str; 9] =
    ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "flannel", "kube-"];

#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
    has_default_route: bool,
    is_hardware: bool,
}

/// The interface that `ROWFERRY_IFNAME` names, or else the likeliest.
pub(crate) fn outward_interface() -> Result<Interface> {
    let found = if_addrs::get_if_addrs().map_err(Error::cannot("list the network interfaces"))?;
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let describe = |found: if_addrs::Interface| Interface {
        address: found.ip(),
        has_default_route: routes.contains(&format!("\n{}\t00000000\t", found.name)),
        is_hardware: Path::new("/sys/class/net").join(&found.name).join("device").exists(),
        name: found.name,
    };
    let usable = found.into_iter().filter(|found| !found.is_link_local());
    choose(usable.map(describe).collect(), Environment::REAL.read::<String>(IFNAME)?.as_deref())
}

/// Where a shard of a job on several hosts listens, given the address by which it reached the coordinator.
pub(crate) fn shard_address(towards_coordinator: IpAddr) -> Result<IpAddr> {
    if towards_coordinator.is_loopback() || Environment::REAL.has(IFNAME) {
        return Ok(outward_interface()?.address);
    }
    Ok(towards_coordinator)
}

/// `requested` is a list of names, of which the first that exists is taken.
fn choose(interfaces: Vec<Interface>, requested: Option<&str>) -> Result<Interface> {
    let preference = |interface: &Interface| match requested {
        Some(requested) => requested.split(',').position(|name| name.trim() == interface.name),
        None => Some(0),
    };
    let drawbacks = |interface: &&Interface| {
        let Interface { name, address, has_default_route, is_hardware } = interface;
        let is_local_only = LOCAL_ONLY.iter().any(|prefix| name.starts_with(prefix));
        let worst_first = [address.is_loopback(), is_local_only, !has_default_route, !is_hardware];
        (preference(interface), worst_first, address.is_ipv6())
    };
    let allowed = interfaces.iter().filter(|interface| preference(interface).is_some());
    allowed.min_by_key(drawbacks).cloned().ok_or_else(|| {
        let names: Vec<&str> = interfaces.iter().map(|interface| interface.name.as_str()).collect();
        let requested = requested.unwrap_or_default();
        let names = names.join(", ");
        Error::invalid(format!(
            "{IFNAME} is {requested:?}, but the interfaces with an address are: {names}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(default_route: &str) -> Vec<Interface> {
        let interface = |(name, address): (&str, &str)| Interface {
            name: name.to_owned(),
            address: address.parse().unwrap(),
            has_default_route: name == default_route,
            is_hardware: false,
        };
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "2001:db8::5"),
            ("eth0", "198.51.100.5"),
            ("ib0", "203.0.113.5"),
        ];
        all.map(interface).to_vec()
    }

    #[test]
    fn the_real_network_beats_loopback_and_container_bridges() {
        assert_eq!(choose(host(""), None).unwrap().address.to_string(), "198.51.100.5");
        assert_eq!(choose(host("ib0"), None).unwrap().name, "ib0");
    }

    #[test]
    fn an_override_wins_and_a_wrong_one_lists_the_choices() {
        assert_eq!(choose(host("eth0"), Some("eth7, docker0,ib0")).unwrap().name, "docker0");
        assert!(
            choose(host(""), Some("eth7")).unwrap_err().to_string().contains("lo, docker0, eth0")
        );
    }
}
