//! `lab/socket_calls.py` gives the same results on the kernel and through the preload library, but
//! for the differences that `docs/preload.md` lists.

use std::collections::{BTreeMap, BTreeSet};

use system_tests::{Binaries, Family, Lab, Process, Side};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/socket_calls.py");
const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/preload.md");

/// What the manual's sections on differences have in backticks.
fn listed(manual: &str) -> BTreeSet<&str> {
    (manual.split("\n## "))
        .filter(|section| section.lines().next().unwrap().contains("ifferences"))
        .flat_map(|section| section.split('`').skip(1).step_by(2))
        .filter(|word| word.contains('_'))
        .collect()
}

/// Each case's result, by name.
fn results(mut script: Process) -> BTreeMap<String, String> {
    (script.finish().succeeds().text().lines())
        .map(|line| line.split_once(": ").unwrap())
        .map(|(name, result)| (name.into(), result.into()))
        .collect()
}

#[test]
#[ignore = "needs root"]
fn the_preload_library_differs_from_the_kernel_only_as_listed() {
    let lab = Lab::lock();
    let [in_guest, outside, absent] = [(); 3].map(|()| lab.unused_address(Family::V4, Side::Lower));

    // On `lo` the address is no RDMA device's, so that a socket bound to it uses TCP.
    lab.kernel
        .shell(&format!("ip addr add {in_guest}/32 dev lo"));
    let on_kernel = Process::spawn(
        (lab.kernel.command("python3"))
            .arg(SCRIPT)
            .args([in_guest, absent].map(|addr| addr.to_string())),
    );
    let kernel = results(on_kernel);
    lab.kernel
        .shell(&format!("ip addr del {in_guest}/32 dev lo"));

    let node = lab.start_node(outside, absent, "udp");
    let library = Binaries::release().rdsd.with_file_name("librds_preload.so");
    assert!(library.exists(), "run `cargo build --release --workspace`");
    let preloaded = results(Process::spawn(
        (node.host().command("env"))
            .arg(format!("LD_PRELOAD={}", library.display()))
            .args(["python3", SCRIPT])
            .args([outside, absent].map(|addr| addr.to_string()))
            .env("RDS_SOCKET", node.socket()),
    ));

    assert!(kernel.len() >= 60 && kernel.keys().eq(preloaded.keys()));
    let manual = std::fs::read_to_string(MANUAL).unwrap();
    let listed = listed(&manual);
    let mut faults = Vec::new();
    for ((name, theirs), ours) in kernel.iter().zip(preloaded.values()) {
        let fault = match (theirs == ours, listed.contains(name.as_str())) {
            _ if theirs.starts_with("FAILED") => "fails on the kernel",
            (true, true) => "is listed, but does not differ",
            (false, false) => "differs, but is not listed",
            _ => continue,
        };
        faults.push(format!("{name} {fault}: kernel {theirs}, library {ours}"));
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
    let same = kernel
        .iter()
        .filter(|&(name, result)| preloaded[name] == *result);
    println!("{} of {} cases give the same", same.count(), kernel.len());
}
