//! A daemon's hold on its files, and the memory that it gives back.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rds_daemon::Daemon;

use crate::support::*;

#[test]
fn a_second_daemon_is_refused_the_firsts_address_socket_and_state_directory() {
    let (first, second) = (Host::up(), Host::down());
    let socket = first.bind(7);
    let mut configs = [(); 3].map(|()| second.config.clone());
    configs[0].socket = first.config.socket.clone();
    configs[1].addr = first.ip();
    configs[2].state_dir = first.config.state_dir.clone();
    let reasons = [
        "another daemon is listening",
        "port is in use",
        "another daemon has it",
    ];
    for (config, reason) in configs.iter().zip(reasons) {
        wait_until(|| {
            Daemon::start(config)
                .unwrap_err()
                .problem()
                .contains(reason)
        });
    }
    assert_reaches(&first.bind(0), &socket);
}

#[test]
fn the_state_is_private_to_its_user() {
    let host = Host::up();
    let socket = host.bind(7);
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    let owners = host.state_dir().join("owners");
    assert_eq!([mode(host.state_dir()), mode(&owners)], [0o700; 2]);
    assert_eq!(mode(&host.store_path()), 0o600);
    assert_eq!(mode(&owners.join(socket.id().to_string())), 0o600);
    let serves_all_users = rustix::process::geteuid().is_root();
    assert_eq!(
        mode(host.socket_path()),
        if serves_all_users { 0o666 } else { 0o600 }
    );
}

#[test]
fn a_state_directory_that_others_can_write_to_is_refused() {
    let host = Host::down();
    fs::create_dir(host.state_dir()).unwrap();
    fs::set_permissions(host.state_dir(), Permissions::from_mode(0o777)).unwrap();
    let error = Daemon::start(&host.config).unwrap_err().to_string();
    assert!(error.contains("cannot use the state directory"), "{error}");
    assert!(!host.store_path().exists());
}

#[test]
fn idle_rings_and_an_idle_store_give_their_memory_back() {
    const MIB: u64 = 1 << 20;
    let bytes_in = |path: &Path| fs::metadata(path).unwrap().blocks() * 512;
    in_own_process(|| {
        let host = Host::killable();
        let socket = host.bind(7);
        let rings = (fs::read_dir("/proc/self/fd").unwrap())
            .map(|entry| entry.unwrap().path())
            .find(|path| {
                fs::read_link(path).is_ok_and(|to| to == Path::new("/memfd:rds (deleted)"))
            })
            .unwrap();
        let at_start = bytes_in(&host.store_path());
        socket.set_send_buffer_size(64 << 20).unwrap();
        let numbers = 0..400;
        for number in numbers.clone() {
            send(&socket, &payload(number, 100_000), host.at(7));
        }
        assert!(bytes_in(&rings) > MIB && bytes_in(&host.store_path()) > 20 * MIB);
        assert!(
            numbers
                .into_iter()
                .all(|number| recv(&socket) == payload(number, 100_000))
        );

        wait_until(|| {
            bytes_in(&rings) < MIB / 4 && bytes_in(&host.store_path()) < at_start + 2 * MIB
        });
        assert_reaches(&socket, &socket);
    });
}
