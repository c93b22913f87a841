use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use system_tests::{KeyFile, Node, Process, random_loopback, run};

use crate::{assert_reaches, binaries, joining, name_of, node, private_file};

fn keyed(keys: &KeyFile) -> Node {
    Node::on_loopback(&binaries(), random_loopback(), &keys.args())
}

#[test]
fn info_shows_the_daemons_keys_and_the_one_that_each_session_has() {
    let keys = KeyFile::generate(&binaries());
    let behind = keyed(&keys);
    let [old, new] = keys.keygen(&["--add"]).try_into().unwrap();
    keys.keygen(&["--prefer", &new]);
    let ahead = keyed(&keys);
    assert_reaches(&ahead, &behind);

    let info = ahead.info();
    assert_eq!(info["keys"], json!([new, old]));
    let session = &info["sessions"][0];
    assert_eq!(
        (&session["transport"], &session["key"]),
        (&json!("udp"), &json!(old))
    );
    let text = run(&mut ahead.cli(&["info"])).succeeds().text();
    for part in [
        format!("keys {new} (preferred) and {old};"),
        format!("udp        {old}  "),
    ] {
        assert!(text.contains(&part), "no {part:?} in {text}");
    }
}

#[test]
fn send_and_ping_say_which_key_is_amiss() {
    let keys = [(); 2].map(|()| KeyFile::generate(&binaries()));
    let ([a, b], plain) = (keys.each_ref().map(keyed), node());
    let cases = [
        (&a, &b, "wrong key"),
        (&a, &plain, "the peer has no cluster key"),
        (&plain, &b, "the peer requires a cluster key"),
    ];
    let commands = cases.map(|(from, to, why)| {
        let (host, dest) = (to.addr().to_string(), to.dest(4000));
        let commands = [
            &["send", &dest][..],
            &["send", &dest, "hello", "--timeout", "1s"],
            &["ping", &host, "-c", "1", "-W", "1s"],
        ];
        let why = format!("no connection with {host}: {why}");
        (
            commands.map(|args| Process::spawn(&mut from.cli(args))),
            why,
        )
    });
    for ([mut lines, send, ping], why) in commands {
        let mut input = lines.take_stdin();
        std::io::Write::write_all(&mut input, b"hello\n").unwrap();
        lines.wait_for_stderr(&why);
        for mut command in [send, ping] {
            command
                .finish()
                .exits(1)
                .says(&[&format!("caused by: {why}")]);
        }
    }
    assert_eq!(a.info()["sessions"][0]["key"], json!(null));
    // The explanation itself is a plain packet.
    assert!(a.counter("dropped_not_encrypted") > 0);
}

#[test]
fn join_with_the_wrong_key_is_explained_however_short_the_down_time() {
    let [right, wrong] = [(); 2].map(|()| KeyFile::generate(&binaries()));
    let mut seed = keyed(&right);
    let args = ["--key-file", wrong.path(), "--down-after", "100ms"];
    let mut stranger = joining(seed.addr(), &args);
    (stranger.daemon).wait_for_stderr(&format!(
        "{}, which cannot be talked to (wrong key",
        seed.addr()
    ));
    for part in [
        wrong.fingerprint(),
        right.fingerprint(),
        stranger.addr().to_string(),
    ] {
        seed.daemon.wait_for_stderr(&part);
    }
}

#[test]
fn reload_that_finds_no_usable_key_keeps_the_one_that_it_has() {
    let keys = KeyFile::generate(&binaries());
    let (fingerprint, line) = (keys.fingerprint(), format!("key-file = {:?}", keys.path()));
    let config = private_file(&line);
    let mut a = Node::on_loopback(
        &binaries(),
        random_loopback(),
        &["--config", name_of(&config)],
    );
    let b = keyed(&keys);
    let mut is_refused = |why| {
        let outcome = a.try_reload();
        assert!(
            outcome.contains("nothing has changed") && outcome.contains(why),
            "{outcome}"
        );
        assert_eq!(a.info()["keys"], json!([fingerprint]));
    };
    fs::write(&config, "insecure = true").unwrap();
    is_refused("only a restart can change whether there is a key-file");
    fs::write(&config, line).unwrap();
    fs::write(keys.path(), "").unwrap();
    is_refused("holds no key");
    fs::set_permissions(keys.path(), Permissions::from_mode(0o644)).unwrap();
    is_refused("chmod 600");
    fs::remove_file(keys.path()).unwrap();
    is_refused("does not exist");
    assert_reaches(&a, &b);
}
