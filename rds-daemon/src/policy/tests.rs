use std::ops::RangeInclusive;

use rds_proto::cluster::{Group, NameError};
use rds_proto::local::question::Holding;

use super::access::Prohibition;
use super::*;

const DAEMON: u32 = 900;
const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const STAFF: u32 = 50;

fn user(uid: u32) -> Credentials {
    Credentials::new(uid, 1, [uid])
}

fn public(policy: Policy) -> Access {
    Access::new(policy, DAEMON, true)
}

fn reserving(reservations: impl Into<Vec<Reservation>>) -> Access {
    public(Policy {
        reservations: reservations.into(),
        ..Policy::default()
    })
}

fn ports(ports: RangeInclusive<u16>, uid: u32) -> Reservation {
    Reservation {
        ports: vec![ports],
        users: vec![Principal::User(uid)],
        ..Reservation::default()
    }
}

/// As services and as groups.
fn names(pattern: &str, uid: u32) -> Reservation {
    Reservation {
        services: vec![pattern.parse().unwrap()],
        groups: vec![pattern.parse().unwrap()],
        users: vec![Principal::User(uid)],
        ..Reservation::default()
    }
}

fn service(name: &str) -> Act {
    let name = name.parse().unwrap();
    Act::Hold(Holding::Service { name })
}

fn group(text: &str) -> Act {
    let group = text.parse().unwrap();
    Act::Hold(Holding::Membership { group })
}

fn mgid_of(name: &str) -> Act {
    group(&name.parse::<Group>().unwrap().mgid().to_string())
}

/// Which of root, the daemon's user, Alice and Bob may.
fn allowed(access: &Access, act: Act) -> Vec<u32> {
    let may = |&uid: &u32| access.check(&user(uid), act).is_ok();
    [0, DAEMON, ALICE, BOB].into_iter().filter(may).collect()
}

const EVERYONE: [u32; 4] = [0, DAEMON, ALICE, BOB];
const ADMINS: [u32; 2] = [0, DAEMON];

#[test]
fn with_no_policy_a_public_daemon_keeps_only_the_low_ports_for_admins() {
    let access = public(Policy::default());
    for act in [Act::Attach, Act::Bind(0), Act::Bind(1024), service("a")] {
        assert_eq!(allowed(&access, act), EVERYONE, "{act:?}");
    }
    assert_eq!(allowed(&access, Act::Bind(1023)), ADMINS);
    assert!(access.admits_others());
}

#[test]
fn with_no_policy_any_other_daemon_serves_only_its_admins() {
    let access = Access::new(Policy::default(), DAEMON, false);
    assert_eq!(allowed(&access, Act::Attach), ADMINS);
    assert!(!access.admits_others());
}

#[test]
fn one_who_may_not_attach_may_take_nothing() {
    let access = public(Policy {
        attach: Some(vec![Principal::User(ALICE)]),
        reservations: vec![ports(4000..=4000, BOB)],
        ..Policy::default()
    });
    let notices = Act::Hold(Holding::Notices);
    for act in [Act::Attach, Act::Bind(0), service("a"), group("a"), notices] {
        assert_eq!(allowed(&access, act), [0, DAEMON, ALICE], "{act:?}");
    }
    let refusal = access.check(&user(BOB), Act::Bind(4000));
    assert_eq!(refusal, Err(Prohibition::Stranger));
}

#[test]
fn a_group_matches_any_of_a_process_groups_and_never_a_user_of_its_number() {
    let access = public(Policy {
        attach: Some(Vec::new()),
        admins: vec![Principal::Group(STAFF)],
        ..Policy::default()
    });
    let member = Credentials::new(BOB, 1, [BOB, 2000, STAFF, 7]);
    assert!(access.is_admin(&member) && access.may_see(&member, ALICE));
    assert_eq!(access.check(&member, Act::Bind(80)), Ok(()));
    assert!(!access.is_admin(&Credentials::new(STAFF, 1, [7])));
    assert!(access.may_see(&user(BOB), BOB) && !access.may_see(&user(BOB), ALICE));
}

#[test]
fn a_reserved_port_is_for_the_users_of_any_reservation_that_names_it() {
    let access = reserving([ports(1000..=1100, ALICE), ports(1100..=1200, BOB)]);
    let at = |port| allowed(&access, Act::Bind(port));
    assert_eq!(at(999), ADMINS);
    assert_eq!(at(1000), [ALICE]);
    assert_eq!(at(1100), [ALICE, BOB]);
    assert_eq!(at(1200), [BOB]);
    assert_eq!(at(1201), EVERYONE);
}

#[test]
fn spare_ports_are_those_from_1024_that_nothing_reserves() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let mut ranges = vec![0..=0, 65_535..=65_535];
        ranges.extend((0..8).map(|_| {
            let first = random.u16(..);
            first..=first.saturating_add(random.u16(..200))
        }));
        let rules = ranges.iter().map(|range| ports(range.clone(), ALICE));
        let access = reserving(rules.collect::<Vec<_>>());
        for port in 0..=u16::MAX {
            let is_reserved = ranges.iter().any(|range| range.contains(&port));
            assert_eq!(access.is_spare(port), port >= 1024 && !is_reserved);
        }
    }
}

#[test]
fn a_pattern_reserves_one_name_or_all_that_start_alike() {
    let access = reserving([names("ledger", ALICE), names("audit.*", BOB)]);
    for hold in [service, group] {
        assert_eq!(allowed(&access, hold("ledger")), [ALICE]);
        assert_eq!(allowed(&access, hold("audit.")), [BOB]);
        assert_eq!(allowed(&access, hold("audit.eu")), [BOB]);
        for free in ["ledger2", "Ledger", "audit", "x.audit.eu"] {
            assert_eq!(allowed(&access, hold(free)), EVERYONE, "{free}");
        }
    }
    let access = reserving([names("*", ALICE)]);
    for act in [service("a"), group("a"), group("ff12::7")] {
        assert_eq!(allowed(&access, act), [ALICE], "{act:?}");
    }
}

#[test]
fn an_mgid_is_no_way_into_a_reserved_group() {
    let access = reserving([names("ledger", ALICE), names("ff12:0::7", BOB)]);
    assert_eq!(allowed(&access, mgid_of("ledger")), [ALICE]);
    assert_eq!(allowed(&access, group("ff12::7")), [BOB]);
    assert_eq!(allowed(&access, mgid_of("news")), EVERYONE);

    let access = reserving([names("audit.*", BOB)]);
    assert_eq!(allowed(&access, mgid_of("audit.eu")), [BOB]);
    assert_eq!(allowed(&access, group("ff12::7")), EVERYONE);
}

#[test]
fn a_socket_goes_on_for_its_user_whatever_the_policy_and_passes_only_to_or_from_root() {
    let access = Access::new(Policy::default(), DAEMON, false);
    assert_eq!(allowed(&access, Act::Reattach { owner: BOB }), [0, BOB]);
    assert_eq!(allowed(&access, Act::Reattach { owner: 0 }), EVERYONE);
}

#[test]
fn a_pattern_reads_back_as_written_and_has_a_star_only_at_its_end() {
    for text in ["ledger", "ledger.*", "*"] {
        assert_eq!(text.parse::<NamePattern>().unwrap().to_string(), text);
    }
    for text in ["*.eu", "a*b", "a**"] {
        assert_eq!(text.parse::<NamePattern>(), Err(NameError::Character('*')));
    }
    assert_eq!("".parse::<NamePattern>(), Err(NameError::Empty));
}

#[test]
fn a_policy_with_a_backward_range_or_too_many_entries_is_refused() {
    let mut policy = Policy {
        admins: vec![Principal::User(ALICE); MAX_POLICY_ENTRIES - 3],
        reservations: vec![ports(4000..=4000, ALICE)],
        ..Policy::default()
    };
    assert_eq!(policy.check(), Ok(()));
    policy.reservations[0].ports = vec![RangeInclusive::new(5099, 5000)];
    assert!(policy.check().unwrap_err().contains("5099-5000"));
    policy.attach = Some(vec![Principal::User(BOB)]);
    assert!(policy.check().unwrap_err().contains("over the limit"));
}
