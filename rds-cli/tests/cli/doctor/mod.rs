//! Each cause that `doctor` knows, made for real. Those that need root are among the system tests.

mod here;
mod impostor;
mod peers;

use system_tests::{Diagnosis, KeyFile, Node, Sizes, Stream, random_loopback, run};

use crate::{binaries, cluster};

fn node_with(args: &[&str]) -> Node {
    Node::on_loopback(&binaries(), random_loopback(), args)
}

#[test]
fn healthy_pair_is_clean_over_every_transport_and_is_left_without_a_session() {
    let keys = KeyFile::generate(&binaries());
    for (args, words) in [
        (&[][..], "over udp"),
        (&keys.args(), &*keys.fingerprint()),
        (&["--peer", "0.0.0.0/0=tcp"], "over tcp"),
        (&["--peer", "0.0.0.0/0=roce"], "over roce"),
    ] {
        let [a, b] = [(); 2].map(|()| node_with(args));
        let diagnosis = Diagnosis::of_way(&a, b.addr());
        let message = diagnosis.is_clean().check("peer")["message"].to_string();
        assert!(message.contains(words), "{message}");
        assert!(diagnosis.check("mtu")["mtu"].as_u64() >= Some(1024));
        Diagnosis::of_way(&a, a.addr()).is_clean();
        for node in [&a, &b] {
            assert_eq!(node.status().sessions, []);
            assert_eq!(node.counter("connections_failed"), 0);
        }
    }
}

#[test]
fn text_is_a_short_list_with_the_fault_and_its_cure_last() {
    let ([a, b], nobody) = (cluster(), random_loopback().to_string());
    let text = run(&mut a.cli(&["doctor", &b.addr().to_string()])).succeeds();
    let text = text.text();
    let ok = text.lines().filter(|line| line.starts_with("ok      "));
    assert!((6..=7).contains(&ok.count()), "{text}");

    let failed = run(&mut a.cli(&["doctor", &nobody])).exits(1);
    let text = failed.says(&["found 1 fault"]).text();
    let fault = format!("\nFAULT   nothing listening: {nobody} is up");
    let cure = format!("run on {nobody}:\n          sudo systemctl start rds\n");
    assert!(text.contains(&fault) && text.ends_with(&cure), "{text}");
}

#[test]
fn streams_at_full_speed_raise_no_alarm() {
    let [a, b] = cluster();
    let streams = [(&a, &b), (&b, &a)]
        .map(|(from, to)| Stream::with_buffers(from, to, Sizes::UpTo(20_000), 64 << 10));
    streams.iter().for_each(|it| _ = it.advance(100));
    Diagnosis::of_way(&a, b.addr()).is_clean().check("mtu");
    Diagnosis::of(&b).is_clean();
    streams.into_iter().for_each(|it| _ = it.finish());
}
