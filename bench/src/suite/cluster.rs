//! A large cluster of real daemons: its start, its rest, and the death of its master.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rds_sock::Cluster;

use super::{Run, SMALL, interleaved};
use crate::contender::Contender::Rds;
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::stats::Summary;
use crate::testbed::topology::Offloads;
use crate::testbed::{Host, Process, ProcessId};
use crate::trial::{Flow, Trial};
use crate::worker::protocol::Role;

/// The duration is that of the rest whose CPU time is measured.
const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(5),
};
const HOSTS: u8 = 200;
/// From each host to each other, in one exchange.
const DATAGRAMS: u64 = 10;
/// A daemon has given its idle memory back by then.
const SETTLING: Duration = Duration::from_secs(5);

struct Member {
    host: Host,
    daemon: ProcessId,
    receiver: Flow,
}

pub fn run(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let heading = Heading {
        title: "Cluster",
        caption: format!(
            "{HOSTS} daemons around a router. In an exchange all hosts at once send {DATAGRAMS} datagrams \
             of {SMALL} B to each other; {effort}."
        ),
        baseline: None,
    };
    for turn in interleaved(&run.options.contenders_among(&[Rds]), effort.rounds) {
        for (figure, sample) in run.trial(turn, "cluster", |trial| measure(trial, effort))? {
            run.report.record(&heading, figure, Rds, sample);
        }
    }
    Ok(())
}

fn measure(trial: &mut Trial, effort: Effort) -> Result<Vec<(Figure, f64)>> {
    let mut figures = Vec::new();
    let mut record = |label: &str, unit, most: Option<f64>, sample| {
        figures.push((
            Figure::new(label, unit).with_target(most.map(Target::AtMost)),
            sample,
        ));
    };
    let hosts = trial.bed.star(HOSTS, Offloads::Default)?.hosts;

    let start = Instant::now();
    let daemons = trial.start_cluster(&hosts)?;
    await_nodes_up(trial, hosts[0], hosts.len())?;
    record(
        "Until all are up",
        Unit::Seconds,
        None,
        start.elapsed().as_secs_f64(),
    );
    let mut members = Vec::new();
    for (host, daemon) in hosts.into_iter().zip(daemons) {
        let flows = 2 * u16::from(HOSTS);
        let receiver = trial.listen(Rds, SMALL, host, Role::Receiver { flows })?;
        members.push(Member {
            host,
            daemon,
            receiver,
        });
    }
    let before_sessions = of_daemons(trial, &members, Process::whole_resident_kib)?;
    let mut received = exchange(trial, &mut members, 0, 0)?;
    let exchanged = start.elapsed().as_secs_f64();
    record(
        "Until the exchange has ended",
        Unit::Seconds,
        Some(30.0),
        exchanged,
    );

    trial.bed.sleep(SETTLING)?;
    let idle = of_daemons(trial, &members, Process::whole_resident_kib)?;
    let growth = idle
        .iter()
        .zip(before_sessions)
        .map(|(&idle, before)| idle as f64 - before as f64);
    let session = summary(growth)?.median / f64::from(HOSTS - 1);
    record("An idle session", Unit::Kibibytes, Some(32.0), session);
    let largest = summary(idle.iter().map(|&kib| kib as f64))?.max;
    record(
        "The largest idle daemon",
        Unit::Kibibytes,
        Some(32.0 * 1024.0),
        largest,
    );

    let (rest, before) = (
        Instant::now(),
        of_daemons(trial, &members, Process::cpu_time)?,
    );
    trial.bed.sleep(effort.duration)?;
    let after = of_daemons(trial, &members, Process::cpu_time)?;
    let rest = rest.elapsed();
    let shares = after
        .into_iter()
        .zip(before)
        .map(|(after, before)| 100.0 * (after - before).div_duration_f64(rest));
    let shares = summary(shares)?;
    record(
        "The median idle daemon, of a core",
        Unit::Percent,
        Some(0.5),
        shares.median,
    );
    record(
        "The busiest idle daemon, of a core",
        Unit::Percent,
        Some(0.5),
        shares.max,
    );

    let master = remove_master(trial, &mut members)?;
    let before = connections(trial, &members, master.host)?;
    let start = Instant::now();
    trial.bed.process(master.daemon).kill()?;
    received = exchange(trial, &mut members, HOSTS.into(), received)?;
    record(
        "An exchange as the master dies",
        Unit::Seconds,
        None,
        start.elapsed().as_secs_f64(),
    );
    await_nodes_up(trial, members[0].host, members.len())?;
    let reconnected = connections(trial, &members, master.host)? - before;
    record(
        "Other sessions that connected anew",
        Unit::Count,
        Some(0.0),
        reconnected as f64,
    );
    members
        .iter()
        .try_for_each(|member| trial.expect_all(&member.receiver, received))?;
    Ok(figures)
}

/// Returns how many datagrams each receiver has had in all, with the `earlier` ones.
fn exchange(
    trial: &mut Trial,
    members: &mut [Member],
    first_flow: u16,
    earlier: u64,
) -> Result<u64> {
    let addrs: Vec<_> = members.iter().map(|member| member.receiver.addr).collect();
    trial.limit = Some(DATAGRAMS);
    let mut senders = Vec::new();
    for (flow, member) in (first_flow..).zip(&mut *members) {
        let others = addrs.iter().filter(|&&addr| addr != member.receiver.addr);
        let servers = others.copied().collect();
        let role = Role::Scatterer { flow, servers };
        senders.push(trial.connect(&mut member.receiver, member.host, role)?);
    }
    (senders.into_iter()).try_for_each(|sender| trial.start_now(sender))?;
    let due = earlier + DATAGRAMS * (members.len() as u64 - 1);
    members
        .iter()
        .try_for_each(|member| trial.expect_all(&member.receiver, due))?;
    Ok(due)
}

fn await_nodes_up(trial: &mut Trial, host: Host, count: usize) -> Result<()> {
    let socket = trial.socket_path(host);
    trial.bed.wait_for(&format!("{count} nodes to be up"), |_| {
        // There is no list while there is no master.
        let nodes = Cluster::connect_at(&socket)?.nodes().unwrap_or_default();
        Ok((nodes.iter().filter(|node| node.up).count() == count).then_some(()))
    })
}

fn remove_master(trial: &mut Trial, members: &mut Vec<Member>) -> Result<Member> {
    let info = trial.ask_cli(members[0].host, &["info"])?;
    let is_master = |member: &Member| info["master"] == member.host.addr.to_string();
    let place = members
        .iter()
        .position(is_master)
        .context("the cluster has no master")?;
    Ok(members.remove(place))
}

/// How often the sessions of `members` have connected, but for those with `except`.
fn connections(trial: &mut Trial, members: &[Member], except: Host) -> Result<u64> {
    let (except, mut total) = (except.addr.to_string(), 0);
    for member in members {
        let sessions = trial.ask_cli(member.host, &["info", "sessions"])?;
        let sessions = sessions.as_array().context("the sessions are no array")?;
        for session in sessions.iter().filter(|session| session["peer"] != except) {
            total += session["connections"]
                .as_u64()
                .context("a session has no count")?;
        }
    }
    Ok(total)
}

fn of_daemons<T>(
    trial: &mut Trial,
    members: &[Member],
    measure: fn(&Process) -> Result<T>,
) -> Result<Vec<T>> {
    members
        .iter()
        .map(|member| measure(trial.bed.process(member.daemon)))
        .collect()
}

fn summary(samples: impl Iterator<Item = f64>) -> Result<Summary> {
    Summary::of(&samples.collect::<Vec<_>>()).context("no daemon was measured")
}
