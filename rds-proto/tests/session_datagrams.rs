//! Runs of prefixed datagrams, and the ids and fates that go with them.

mod session_support;

use proptest::collection::vec;
use proptest::prelude::*;
use rds_proto::codec::{DecodeError, Field};
use rds_proto::datagram::{Fate, PREFIX_BYTES, Refusal, SocketId, count_datagrams};
use session_support::{
    assert_golden, assert_read_or_explained, assert_round_trip, fates, hex, noise, refusals,
    seeded, socket_ids,
};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn run_is_counted_only_if_it_ends_between_datagrams(payloads in vec(noise(), 0..6)) {
        let (mut run, mut ends) = (Vec::new(), vec![0]);
        for payload in payloads {
            run.extend((payload.len() as u32).to_be_bytes());
            run.extend(payload);
            ends.push(run.len());
        }
        for len in 0..=run.len() {
            let whole = ends.iter().position(|&end| end == len).map(|count| count as u32);
            prop_assert_eq!(count_datagrams(&run[..len]).ok(), whole);
        }
    }

    #[test]
    fn any_bytes_are_read_or_refused_with_a_true_reason(bytes in noise()) {
        match count_datagrams(&bytes) {
            Ok(count) => prop_assert!(count as usize * PREFIX_BYTES <= bytes.len()),
            Err(DecodeError::Truncated { needed, left }) => prop_assert!(left < needed),
            Err(other) => prop_assert!(false, "{other}"),
        }
        assert_read_or_explained::<Fate>(&bytes);
    }

    #[test]
    fn ids_refusals_and_fates_round_trip(id in socket_ids(), why in refusals(), fate in fates()) {
        assert_round_trip(id);
        assert_round_trip(why);
        assert_round_trip(fate);
    }
}

#[test]
fn length_past_the_runs_end_is_refused_with_both_sizes() {
    let (needed, left) = (u32::MAX as usize, 2);
    let counted = count_datagrams(&hex("00000000 ffffffff 6869"));
    assert_eq!(counted, Err(DecodeError::Truncated { needed, left }));
}

#[test]
fn refusal_from_a_later_version_is_still_a_refusal() {
    assert_eq!(
        Fate::from_bytes(&[1, 200]),
        Ok(Fate::Refused(Refusal::Other))
    );
}

#[test]
fn ids_and_fates_keep_their_bytes() {
    assert_golden(SocketId::from_bits(0x0102), "0000000000000102");
    assert_golden(Fate::Refused(Refusal::Other), "01 00");
    assert_golden(Fate::Refused(Refusal::NoSocket), "01 01");
    assert_golden(Fate::Refused(Refusal::OtherSocket), "01 02");
    assert_golden(Fate::Refused(Refusal::TooManyPings), "01 03");
    assert_golden(Fate::Refused(Refusal::TooManyPeers), "01 04");
    assert_golden(Fate::Cancelled, "02 00");
    assert_golden(Fate::Expired, "03 00");
    assert_golden(Fate::Unknown, "04 00");
}
