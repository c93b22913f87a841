//! Reading `PREFIX=TRANSPORT`, and choosing among rules.

use rds_ib::Transport::{LinuxTcp, Tcp, Udp};
use rds_ib::{PeerRule, PeerRules};

use crate::host::rules;

#[test]
fn the_longest_prefix_decides() {
    let v4 = [
        "10.1.0.0/16=linux-tcp",
        "10.1.2.3=udp",
        "10.0.0.0/8=tcp",
        "::ffff:11.0.0.0/104=tcp",
    ];
    let v4 = rules([10, 0, 0, 1].into(), &v4);
    let v6 = rules(
        "fd00::1".parse().unwrap(),
        &["::/0=tcp", "fd00::2/127=linux-tcp"],
    );
    for (rules, peer, transport) in [
        (&v4, "10.1.2.3", Udp),
        (&v4, "10.1.255.255", LinuxTcp),
        (&v4, "10.2.0.0", Tcp),
        (&v4, "11.9.9.9", Tcp),
        (&v4, "12.0.0.0", Udp),
        (&v6, "fd00::3", LinuxTcp),
        (&v6, "fd00::4", Tcp),
    ] {
        assert_eq!(rules.transport(peer.parse().unwrap()), transport, "{peer}");
    }
}

#[test]
fn a_bad_rule_is_refused_with_its_cause() {
    for (rule, cause) in [
        ("10.0.0.1", "PREFIX=TRANSPORT"),
        ("db1=tcp", "\"db1\" is not an IP address"),
        ("10.0.0.0/33=tcp", "from 0 to 32"),
        ("fd00::/=tcp", "from 0 to 128"),
        ("10.1.2.3/16=tcp", "host bits set: write 10.1.0.0/16"),
        ("10.0.0.1=sctp", "\"sctp\" is not a transport"),
        ("10.0.0.1=linux-udp", "linux-tcp, linux-roce or linux-verbs"),
    ] {
        let error = rule.parse::<PeerRule>().unwrap_err().to_string();
        assert!(error.contains(cause), "{rule}: {error}");
    }
}

#[test]
fn a_bad_set_of_rules_is_refused_with_its_cause() {
    for (set, cause) in [
        (
            &["fd00::/8=tcp"][..],
            "fd00::/8=tcp and this node's address 10.0.0.1 are of different",
        ),
        (
            &["10.0.0.2=tcp", "10.0.0.3=tcp", "10.0.0.2/32=udp"],
            "10.0.0.2=tcp and 10.0.0.2=udp",
        ),
        (&["10.0.0.2=tcp"; 1025], "over the limit of 1024"),
    ] {
        let set = Vec::from_iter(set.iter().map(|rule| rule.parse().unwrap()));
        let error = PeerRules::new([10, 0, 0, 1].into(), &set).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
