use std::fs;

use rds_proto::local::SessionState;
use system_tests::{KeyFile, Node, Process, random_loopback, run, wait_for_cluster, wait_until};

use crate::{assert_reaches, binaries, bind, check, joining, name_of, private_file, receive};

const REFUSAL: [&str; 2] = ["outside this host's --allow", "hint:"];

#[test]
fn stranger_is_counted_and_gets_no_answer_and_a_send_to_it_is_refused() {
    let keys = KeyFile::generate(&binaries());
    for (args, refusals, answers) in [
        (&[][..], "dropped_not_allowed", "packets_sent"),
        (&keys.args(), "dropped_not_allowed", "packets_sent"),
        (
            &["--peer", "0.0.0.0/0=tcp"],
            "tcp_refused_not_allowed",
            "tcp_bytes_sent",
        ),
        (
            &["--peer", "0.0.0.0/0=roce"],
            "roce_dropped_not_allowed",
            "roce_packets_sent",
        ),
    ] {
        let [friend, stranger] =
            [(); 2].map(|()| Node::on_loopback(&binaries(), random_loopback(), args));
        let allowed = friend.addr().to_string();
        let args = [args, &["--allow", "192.0.2.0/24", "--allow", &allowed]].concat();
        let guarded = Node::on_loopback(&binaries(), random_loopback(), &args);

        let _sender = Process::spawn(&mut stranger.cli(&["send", &guarded.dest(4000), "hello"]));
        wait_until(refusals, || guarded.counter(refusals) > 2);
        assert!(guarded.status().sessions.is_empty());
        run(&mut guarded.cli(&["send", &stranger.dest(4000), "hello"]))
            .exits(1)
            .says(&REFUSAL);
        assert_eq!(guarded.counter(answers), 0);
        assert_reaches(&friend, &guarded);
        assert_reaches(&guarded, &guarded);
    }
}

#[test]
fn send_to_a_kernel_outside_the_list_is_refused() {
    let kernel = random_loopback();
    let args = [
        "--peer",
        &format!("{kernel}=linux-tcp"),
        "--allow",
        "192.0.2.0/24",
    ];
    let a = Node::on_loopback(&binaries(), random_loopback(), &args);
    run(&mut a.cli(&["send", &format!("{kernel}:4000"), "hello"]))
        .exits(1)
        .says(&REFUSAL);
    assert_eq!(a.info()["sessions"][0]["transport"], "linux-tcp");
}

#[test]
fn reload_shuts_out_a_host_that_was_connected_and_lets_it_in_again_with_nothing_lost() {
    for rule in ["0.0.0.0/0=udp", "0.0.0.0/0=tcp"] {
        let config = private_file("");
        let args = [
            "--config",
            name_of(&config),
            "--peer",
            rule,
            "--priority",
            "15",
        ];
        let mut a = Node::on_loopback(
            &binaries(),
            random_loopback(),
            &[&args[..], &["--down-after", "300ms"]].concat(),
        );
        let b = joining(a.addr(), &["--peer", rule, "--down-after", "300ms"]);
        wait_for_cluster(&[&a, &b], &a);
        let (sender, receiver) = (bind(&b, 0), bind(&a, 0));
        assert_reaches(&b, &a);

        fs::write(&config, "allow = '192.0.2.0/24'").unwrap();
        a.reload();
        sender.send_to(b"patience", receiver.local_addr()).unwrap();
        run(&mut a.cli(&["send", &b.dest(4000), "hello"]))
            .exits(1)
            .says(&REFUSAL);
        wait_for_cluster(&[&a], &a);
        wait_until("its peer finds out", || {
            b.session_with(&a).state == SessionState::Down
        });
        assert!(receiver.try_recv_from(&mut [0; 8]).is_err());

        fs::write(&config, "allow = '127.0.0.0/8'").unwrap();
        a.reload();
        assert_eq!(receive(&receiver).0, b"patience");
        assert_reaches(&a, &b);
    }
}

#[test]
fn list_that_cannot_be_what_was_meant_is_refused() {
    check(&["--allow", "10.0.0.1/8"])
        .exits(2)
        .says(&["write 10.0.0.0/8"]);
    check(&["--allow", "fd00::/8"])
        .exits(1)
        .says(&["different IP versions"]);
    check(&["--allow", "127.1.0.0/16", "--join", "127.2.0.1"])
        .exits(1)
        .says(&["cannot join 127.2.0.1", "outside --allow"]);
    check(&["--allow", "127.1.0.0/16", "--join", "127.0.0.1"]).succeeds();
}
