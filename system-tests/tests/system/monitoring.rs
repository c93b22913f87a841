//! The metrics and the alert rules under the real Prometheus, and the log at the journal's socket.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use serde_json::Value;
use system_tests::{
    Binaries, KeyFile, Node, PATIENCE, Process, Sizes, Stream, http_get, random_loopback, run,
    wait_until,
};

const ALERTS: &str = "../packaging/prometheus/alerts.yml";

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_the_metrics_and_each_alert_fires_for_its_trouble_alone() {
    let (binaries, addr) = (Binaries::release(), random_loopback());
    let (metrics, web) = (SocketAddr::new(addr, 9385), SocketAddr::new(addr, 9090));
    let keys = KeyFile::generate(&binaries);
    let served_at = metrics.to_string();
    let args = [&keys.args()[..], &["--metrics", &served_at]].concat();
    let a = Node::on_loopback(&binaries, addr, &args);
    let b = Node::on_loopback(&binaries, random_loopback(), &keys.args());
    let congested = Stream::unread(&b, &a, Sizes::Exactly(1000), 16 << 10);

    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("prometheus.yml");
    let rules = fs::canonicalize(ALERTS).unwrap();
    let job = format!("{{job_name: rds, static_configs: [{{targets: ['{metrics}']}}]}}");
    let text = format!(
        "global: {{scrape_interval: 1s}}\nrule_files: [{rules:?}]\nscrape_configs: [{job}]"
    );
    fs::write(&config, text).unwrap();
    let _prometheus = Process::spawn(
        Command::new("prometheus")
            .arg(format!("--web.listen-address={web}"))
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .current_dir(directory.path()),
    );

    let port = congested.sink.addr.port();
    let query =
        format!("/api/v1/query?query=rds_congested_port_unread_bytes%7Bport=%22{port}%22%7D");
    wait_until("Prometheus knows of the congested port", || {
        let answer = http_get(web, &query).and_then(|(_, body)| serde_json::from_str(&body).ok());
        answer.is_some_and(|answer: Value| answer["data"]["result"][0]["metric"]["job"] == "rds")
    });

    let (_, scraped) = http_get(metrics, "/metrics").unwrap();
    let promtool = |args: [&str; 2]| {
        let mut command = Command::new("promtool");
        command.args(args);
        command
    };
    (Process::spawn(&mut promtool(["check", "metrics"])).feed(scraped.clone()))
        .finish()
        .succeeds();
    run(promtool(["check", "rules"]).arg(ALERTS)).succeeds();
    run(promtool(["test", "rules"]).arg("tests/system/alerts_test.yml")).succeeds();
    let rules = fs::read_to_string(ALERTS).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("rds_")) {
        assert!(scraped.contains(&format!("# TYPE {name} ")), "{name}");
    }
    congested.finish();
}

#[test]
#[ignore = "needs root"]
fn the_journal_gets_each_event_with_its_priority_and_its_fields() {
    let (run_dir, addr) = (tempfile::tempdir_in("/dev/shm").unwrap(), random_loopback());
    let rdsd = || {
        let mut command = Command::new("unshare");
        let enter = r#"mount --bind "$0" /run && exec "$@""#;
        command.args(["--mount", "sh", "-c", enter]);
        command.arg(run_dir.path()).arg(Binaries::release().rdsd);
        command.args(["--log-format", "journal", "--addr", &addr.to_string()]);
        command.env_remove("RDS_SOCKET").env_remove("RDS_LOG");
        command
    };
    (run(&mut rdsd()).exits(1)).says(&["cannot log to the journal", "--log-format text"]);

    let directory = run_dir.path().join("systemd/journal");
    fs::create_dir_all(&directory).unwrap();
    let journal = UnixDatagram::bind(directory.join("socket")).unwrap();
    journal.set_read_timeout(Some(PATIENCE)).unwrap();
    let daemon = Process::spawn(&mut rdsd());
    let mut entry = [0; 4096];
    let len = journal.recv(&mut entry).unwrap();
    let entry = str::from_utf8(&entry[..len]).unwrap();
    let start = format!("PRIORITY=6\nSYSLOG_IDENTIFIER=rdsd\nMESSAGE=ready addr={addr}:16385");
    assert!(entry.starts_with(&start), "{entry}");
    assert!(entry.contains(&format!("\nRDS_ADDR={addr}:16385\n")));
    assert_eq!(daemon.stderr(), "");
}
