//! Which of our ports goes with which of a peer's. Hosts need not list their networks in one order.

use std::cmp::Reverse;
use std::net::IpAddr;

/// Whether the two look like neighbours, going by the usual size of a subnet.
fn share_subnet(a: IpAddr, b: IpAddr) -> bool {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => a.octets()[..3] == b.octets()[..3],
        (IpAddr::V6(a), IpAddr::V6(b)) => a.octets()[..8] == b.octets()[..8],
        _ => false,
    }
}

/// Pairs of indexes, local and remote, that use every port. The first reaches the first remote port.
///
/// `source_for` is the address that the host's routes would choose to reach another.
pub fn pair_ports(
    locals: &[IpAddr],
    remotes: &[IpAddr],
    source_for: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<(usize, usize)> {
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (index, &remote) in remotes.iter().enumerate() {
        // All of loopback has one source, which says nothing.
        let source = (locals.len() > 1 && !remote.is_loopback()).then(|| source_for(remote));
        let best = (0..locals.len()).max_by_key(|&local| {
            (
                share_subnet(locals[local], remote),
                source.flatten() == Some(locals[local]),
                pairs.iter().all(|&(used, _)| used != local),
                Reverse(local),
            )
        });
        pairs.extend(best.map(|local| (local, index)));
    }
    for (index, &local) in locals.iter().enumerate() {
        if pairs.iter().all(|&(used, _)| used != index) {
            let best = (0..remotes.len())
                .max_by_key(|&remote| (share_subnet(local, remotes[remote]), remote == index));
            pairs.extend(best.map(|remote| (index, remote)));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Addresses are 10.N.0.x here and 10.N.`far`.x there, and the routes go by N.
    fn pairs(locals: &[u8], remotes: &[u8], far: u8) -> Vec<(usize, usize)> {
        let addresses = |networks: &[u8], third, host: u8| -> Vec<IpAddr> {
            let hosts = networks.iter().zip(host..);
            hosts.map(|(&n, x)| [10, n, third, x].into()).collect()
        };
        let (ours, theirs) = (addresses(locals, 0, 1), addresses(remotes, far, 100));
        pair_ports(&ours, &theirs, |remote| {
            let network = remotes[theirs.iter().position(|&known| known == remote)?];
            Some(ours[locals.iter().position(|&local| local == network)?])
        })
    }

    #[test]
    fn ports_pair_by_network_whether_it_is_a_subnet_or_routed() {
        for far in [0, 9] {
            assert_eq!(pairs(&[1, 2], &[1, 2], far), [(0, 0), (1, 1)]);
            assert_eq!(pairs(&[1, 2], &[2, 1], far), [(1, 0), (0, 1)]);
            assert_eq!(pairs(&[1, 2, 3], &[3, 1], far), [(2, 0), (0, 1), (1, 1)]);
        }
    }

    #[test]
    fn single_port_pairs_with_each_of_the_others() {
        assert_eq!(pairs(&[1], &[1, 2], 0), [(0, 0), (0, 1)]);
        assert_eq!(pairs(&[2, 1], &[1], 0), [(1, 0), (0, 0)]);
    }

    #[test]
    fn ports_pair_in_order_when_nothing_tells_them_apart() {
        assert_eq!(pairs(&[1, 2], &[3, 4], 0), [(0, 0), (1, 1)]);
    }
}
