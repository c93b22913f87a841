use std::process::Command;

use system_tests::{Process, random_loopback, run};

use crate::Host;

const SERVER: &str = env!("CARGO_BIN_EXE_echo-server");
const CLIENT: &str = env!("CARGO_BIN_EXE_echo-client");
const EMBEDDED: &str = env!("CARGO_BIN_EXE_embedded-node");

impl Host {
    fn server_addr(&self) -> String {
        format!("{}:4000", self.config.addr)
    }

    fn start_server(&self) -> Process {
        let mut server = Process::spawn(&mut self.command(SERVER, &["4000"]));
        server.wait_for_stderr("listening on");
        server
    }
}

#[test]
fn echo_server_answers_clients_on_its_own_host_and_on_another() {
    let (near, far) = (Host::start(), Host::start());
    let _server = near.start_server();
    for host in [&near, &far] {
        let asked = run(&mut host.command(CLIENT, &[&near.server_addr(), "hello"])).succeeds();
        assert_eq!(
            asked.text(),
            format!("{} says: hello\n", near.server_addr())
        );
    }
}

#[test]
fn echo_client_learns_that_there_is_no_server() {
    let host = Host::start();
    run(&mut host.command(CLIENT, &[&host.server_addr(), "hello"]))
        .exits(1)
        .says(&["refused"]);
}

#[test]
fn embedded_node_reaches_another_host() {
    let host = Host::start();
    let _server = host.start_server();
    let own_addr = random_loopback().to_string();
    let greeted = run(Command::new(EMBEDDED).args([&own_addr, &host.server_addr()])).succeeds();
    let expected = format!("{} says: hello from an embedded node\n", host.server_addr());
    assert_eq!(greeted.text(), expected);
}

#[test]
fn python_client_of_plain_frames_gets_its_answer_or_the_reason() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/plain_client.py");
    assert!(std::fs::read_to_string(script).unwrap().lines().count() < 50);
    let (near, far) = (Host::start(), Host::start());
    let _server = far.start_server();
    let far_addr = far.config.addr.to_string();
    let ask = |host, port| run(&mut near.command("python3", &[script, host, port, "hello"]));
    assert_eq!(ask(&far_addr, "4000").succeeds().text(), "hello\n");
    let refused = format!("datagram 0 to {far_addr}:4001: refused");
    assert!(ask(&far_addr, "4001").exits(1).stderr.starts_with(&refused));
    ask("0.0.0.0", "4000").exits(1).says(&["0.0.0.0"]);
}
