use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_sock::message::{decode, encode};
use rds_sock::{Error, MAX_DATAGRAM_BYTES};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use test_daemon::TestDaemon;

use crate::{bind, soon};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Message {
    Stop,
    Put { key: String, values: Vec<u64> },
    Forward(Box<Message>),
}

fn anyone() -> SocketAddr {
    "192.0.2.1:7".parse().unwrap()
}

fn complaint(payload: &[u8]) -> String {
    decode::<Message>(payload, anyone()).unwrap_err().problem()
}

#[tokio::test]
async fn a_bad_datagram_names_its_sender_and_the_next_is_received_on_either_socket() {
    let daemon = TestDaemon::start();
    let asynchronous = bind(&daemon).await;
    let blocking = rds_sock::RdsSocket::bind_at(daemon.path(), 0).unwrap();
    let (a, b) = (asynchronous.local_addr(), blocking.local_addr());
    blocking.send_to(b"\xff", a).unwrap();
    blocking.send_message(&Message::Stop, a).unwrap();
    asynchronous.send_message(&7, b).await.unwrap();
    asynchronous.send_message(&Message::Stop, b).await.unwrap();

    let error = soon(asynchronous.recv_message::<Message>())
        .await
        .unwrap_err();
    assert!(error.to_string().contains(&format!("from {b}")), "{error}");
    assert_eq!(
        asynchronous.recv_message().await.unwrap(),
        (Message::Stop, b)
    );
    let error = blocking.recv_message::<Message>().unwrap_err();
    assert!(matches!(error, Error::Undecodable { from, .. } if from == a));
    assert_eq!(blocking.recv_message().unwrap(), (Message::Stop, a));
}

#[test]
fn the_encoding_is_plain_cbor() {
    let put = Message::Put {
        key: "k".into(),
        values: vec![1, 500],
    };
    let bytes = b"\xa1\x63Put\xa2\x63key\x61k\x66values\x82\x01\x19\x01\xf4";
    assert_eq!(encode(&put).unwrap(), bytes);
    assert_eq!(decode::<Message>(bytes, anyone()).unwrap(), put);
}

#[test]
fn sizes_and_nesting_are_bounded() {
    let large = encode(&"x".repeat(MAX_DATAGRAM_BYTES));
    assert!(matches!(large, Err(Error::TooLarge(_))));
    assert!(complaint(&b"\xa1\x67Forward".repeat(100_000)).contains("nested too deeply"));
    for huge in [
        &b"\xa1\x63Put\xa2\x63key\x7b\x0f\xff\xff\xff\xff\xff\xff\xff"[..],
        b"\xa1\x63Put\xa2\x66values\x9b\x0f\xff\xff\xff\xff\xff\xff\xff",
    ] {
        assert!(
            complaint(huge).contains("ends too soon"),
            "{}",
            complaint(huge)
        );
    }
    let unknown_field = [&b"\xa1\x63Put\xa3\x61?"[..], &[0x81; 1_000_000]].concat();
    assert!(complaint(&unknown_field).contains("nested too deeply"));
    assert!(complaint(b"\x64Stop!").contains("more bytes follow"));
}

#[test]
fn no_byte_repeated_overflows_the_stack() {
    for byte in 0..=u8::MAX {
        let payload = vec![byte; MAX_DATAGRAM_BYTES];
        assert!(decode::<IgnoredAny>(&payload, anyone()).is_err(), "{byte}");
        assert!(decode::<String>(&payload, anyone()).is_err(), "{byte}");
        assert!(decode::<i128>(&payload, anyone()).is_err(), "{byte}");
    }
}

#[test]
fn the_edges_of_each_type_come_back() {
    let edges = (
        (i64::MIN, u64::MAX, i128::MIN, u128::MAX, -1i128, i8::MIN),
        (
            '\u{10ffff}',
            f32::MAX,
            f64::MIN_POSITIVE,
            Some(()),
            anyone(),
        ),
    );
    fn again<T: Serialize + DeserializeOwned>(value: &T) -> T {
        decode(&encode(value).unwrap(), anyone()).unwrap()
    }
    assert_eq!(again(&edges), edges);
}

#[test]
fn a_senders_text_is_cut_and_escaped() {
    let complaint = complaint(&encode(&"\x1b[2J\n".repeat(1000)).unwrap());
    assert!(complaint.len() < 1000 && !complaint.contains(char::is_control));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_message_comes_back_and_a_damaged_one_causes_no_panic(key: String, values: Vec<u64>, at: usize, byte: u8) {
        let message = Message::Forward(Box::new(Message::Put { key, values }));
        let mut payload = encode(&message).unwrap();
        prop_assert_eq!(decode::<Message>(&payload, anyone()).unwrap(), message);
        let at = at % payload.len();
        prop_assert!(decode::<Message>(&payload[..at], anyone()).is_err());
        payload[at] = byte;
        let _ = decode::<Message>(&payload, anyone());
    }
}
