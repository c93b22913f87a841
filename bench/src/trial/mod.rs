//! One sample's worth of daemons and workers on a fresh testbed, and the window that measures them.

mod daemons;
mod helpers;

use std::collections::BTreeSet;
use std::iter::Sum;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::contender::zeromq::CurveKeys;
use crate::contender::{Contender, Pattern, Setup};
use crate::options::{Effort, Options};
use crate::testbed::{Host, Process, ProcessId, Testbed};
use crate::worker::protocol::{
    Event, Job, Outcome, Percentiles, Progress, Request, Role, Schedule,
};
use crate::worker::{PYTHON_PROGRAM, now_ns};

const FIRST_PORT: u16 = 4000;
/// A socket takes five of its process's descriptors.
const SOCKETS_PER_IDLER: usize = 1000;

/// For both ends to learn when a schedule starts.
const SCHEDULE_LEAD_NS: u64 = 10_000_000;

/// Gives the command, such as a profiler, to put before the process of that name.
pub type Wrapper = Box<dyn Fn(&str) -> Vec<String>>;

pub struct Trial {
    pub bed: Testbed,
    /// What the workers said about their sockets.
    pub notes: BTreeSet<String>,
    pub wrapper: Option<Wrapper>,
    /// Each worker finishes after this many datagrams.
    pub limit: Option<u64>,
    rdsd: PathBuf,
    rdsd_args: Vec<String>,
    nats_server: String,
    python: String,
    next_port: u16,
    daemons: Vec<(Host, ProcessId)>,
    workers: Vec<ProcessId>,
    /// A broker, or drivers.
    helpers: Vec<ProcessId>,
}

/// A listening worker, and those that send to it.
pub struct Flow {
    pub addr: SocketAddr,
    pub server: ProcessId,
    pub clients: Vec<ProcessId>,
    contender: Contender,
    setup: Setup,
}

/// What happened between two instants.
pub struct Window {
    /// Datagrams a second, for each flow, as counted by its server.
    pub rates: Vec<f64>,
    /// The time that all daemons and workers ran, over the datagrams of all flows.
    pub cpu_ns_per_datagram: f64,
}

impl Trial {
    pub fn new(options: &Options, tcp_congestion: Option<String>) -> Result<Self> {
        Ok(Self {
            bed: Testbed::new(tcp_congestion)?,
            notes: BTreeSet::new(),
            wrapper: None,
            limit: None,
            rdsd: options.rdsd.clone(),
            rdsd_args: options.rdsd_arg.clone(),
            nats_server: options.nats_server.clone(),
            python: options.python.clone(),
            next_port: FIRST_PORT,
            daemons: Vec::new(),
            workers: Vec::new(),
            helpers: Vec::new(),
        })
    }

    /// Starts a stream from each of `from` to one socket on `to`.
    pub fn stream(&mut self, who: Contender, size: usize, from: &[Host], to: Host) -> Result<Flow> {
        let flows = from.len().try_into()?;
        let mut stream = self.listen(who, size, to, Role::Receiver { flows })?;
        for (flow, &host) in (0..).zip(from) {
            self.connect(&mut stream, host, Role::Sender { flow })?;
        }
        Ok(stream)
    }

    /// Measures round trips, one at a time: for the effort's duration, and at least `min_count`.
    pub fn round_trips(
        &mut self,
        who: Contender,
        size: usize,
        [from, to]: [Host; 2],
        effort: Effort,
        min_count: u64,
    ) -> Result<(Percentiles, Window)> {
        let mut flow = self.listen_for(who, size, to, Role::Echoer, Some(from))?;
        let pinger = self.connect(&mut flow, from, Role::Pinger)?;
        let flows = [flow];
        self.warm_up(&flows, effort)?;
        request(&mut self.bed, pinger, Request::Record)?;
        let first = progress(&mut self.bed, pinger)?.datagrams;
        let window = self.window(&flows, effort.duration)?;
        self.wait_for_count(pinger, first + min_count)?;
        request(&mut self.bed, pinger, Request::Stop)?;
        let times = self.outcome(pinger)?.times;
        Ok((times.context("no round trip was timed")?, window))
    }

    /// Offers `per_s` datagrams a second for the effort's duration, and times each one way.
    pub fn offer_load(
        &mut self,
        who: Contender,
        size: usize,
        [from, to]: [Host; 2],
        effort: Effort,
        per_s: u64,
    ) -> Result<Percentiles> {
        let during = |time: Duration| (time.as_secs_f64() * per_s as f64).ceil() as u64;
        let untimed = during(effort.warm_up());
        let schedule = Schedule { per_s, untimed };
        self.limit = Some(1 + untimed + during(effort.duration));
        let mut flow = self.listen(who, size, to, Role::PacedReceiver(schedule))?;
        let sender = self.connect(&mut flow, from, Role::PacedSender(schedule))?;
        self.wait_for_count(flow.server, 1)?;
        let at_ns = now_ns() + SCHEDULE_LEAD_NS;
        request(&mut self.bed, flow.server, Request::Start { at_ns })?;
        // Its answer shows that it knows the start.
        progress(&mut self.bed, flow.server)?;
        request(&mut self.bed, sender, Request::Start { at_ns })?;
        let times = self.outcome(flow.server)?.times;
        times.context("no datagram was timed")
    }

    /// Has a socket on `from` ping the daemons of all `hosts`, so many times.
    pub fn probe(&mut self, from: Host, hosts: &[Host], times: u64) -> Result<()> {
        self.limit = Some(times);
        let hosts = hosts.iter().map(|host| IpAddr::V4(host.addr)).collect();
        let setup = Setup::new(Pattern::RoundTrip, (from.addr, 0).into(), 0);
        let prober = self.start_worker(Contender::Rds, setup, from, Role::Prober { hosts })?;
        self.outcome(prober).map(drop)
    }

    /// Warms streams up, measures them, and sees that all that they sent arrives.
    pub fn measure(&mut self, flows: &[Flow], effort: Effort) -> Result<Window> {
        self.warm_up(flows, effort)?;
        let window = self.window(flows, effort.duration)?;
        self.drain(flows)?;
        Ok(window)
    }

    pub fn listen(&mut self, who: Contender, size: usize, host: Host, role: Role) -> Result<Flow> {
        self.listen_for(who, size, host, role, None)
    }

    /// With a `client` to answer, the flow is one of round trips.
    fn listen_for(
        &mut self,
        who: Contender,
        size: usize,
        host: Host,
        role: Role,
        client: Option<Host>,
    ) -> Result<Flow> {
        let pattern = client.map_or(Pattern::Stream, |_| Pattern::RoundTrip);
        let addr = SocketAddr::from((host.addr, self.next_port));
        self.next_port += 1;
        let setup = Setup {
            curve: (who == Contender::Curve)
                .then(CurveKeys::generate)
                .transpose()?,
            ipc: matches!(who, Contender::Ipc | Contender::AeronIpc)
                .then(|| self.bed.path(&format!("{addr}.ipc"))),
            client: client.map(|client| client.addr.into()),
            mtu: self.bed.mtu,
            ..Setup::new(pattern, addr, size)
        };
        Ok(Flow {
            addr,
            server: self.start_worker(who, setup.clone(), host, role)?,
            clients: Vec::new(),
            contender: who,
            setup,
        })
    }

    pub fn connect(&mut self, flow: &mut Flow, host: Host, role: Role) -> Result<ProcessId> {
        let client = self.start_worker(flow.contender, flow.setup.clone(), host, role)?;
        flow.clients.push(client);
        Ok(client)
    }

    pub fn start_now(&mut self, worker: ProcessId) -> Result<()> {
        request(&mut self.bed, worker, Request::Start { at_ns: now_ns() })
    }

    /// Measures one rds socket on `from` that sends to a socket on each of `to` in turn.
    pub fn scatter(
        &mut self,
        size: usize,
        from: Host,
        to: &[Host],
        effort: Effort,
    ) -> Result<Window> {
        let listen = |&host| self.listen(Contender::Rds, size, host, Role::Receiver { flows: 1 });
        let mut flows = to.iter().map(listen).collect::<Result<Vec<_>>>()?;
        let servers = flows.iter().map(|flow| flow.addr).collect();
        let sender = self.connect(&mut flows[0], from, Role::Scatterer { flow: 0, servers })?;
        self.start_now(sender)?;
        self.warm_up(&flows, effort)?;
        let window = self.window(&flows, effort.duration)?;
        request(&mut self.bed, sender, Request::Stop)?;
        let sent = self.outcome(sender)?.datagrams;
        flows
            .iter()
            .try_for_each(|flow| self.expect_all(flow, sent))?;
        Ok(window)
    }

    /// Binds `count` rds sockets on `host`, which stay idle until the trial ends.
    pub fn hold_sockets(&mut self, host: Host, count: usize) -> Result<()> {
        for bound in (0..count).step_by(SOCKETS_PER_IDLER) {
            let sockets = SOCKETS_PER_IDLER.min(count - bound);
            let setup = Setup::new(Pattern::Stream, (host.addr, 0).into(), 0);
            self.start_worker(Contender::Rds, setup, host, Role::Idler { sockets })?;
        }
        Ok(())
    }

    /// The resident memory of all daemons and workers. A page that two of them map counts once.
    pub fn resident_kib(&mut self) -> Result<u64> {
        self.sum(Process::resident_kib)
    }

    /// The time that all daemons and workers have run.
    pub fn cpu_time(&mut self) -> Result<Duration> {
        self.sum(Process::cpu_time)
    }

    fn sum<T: Sum>(&mut self, measure: fn(&Process) -> Result<T>) -> Result<T> {
        let daemons = self.daemons.iter().map(|(_, daemon)| daemon);
        let processes = daemons.chain(&self.workers).chain(&self.helpers);
        processes.map(|&id| measure(self.bed.process(id))).sum()
    }

    /// Waits until traffic moves, and then for it to settle.
    pub fn warm_up(&mut self, flows: &[Flow], effort: Effort) -> Result<()> {
        for flow in flows {
            self.wait_for_count(flow.server, 1)?;
        }
        self.bed.sleep(effort.warm_up())
    }

    pub fn window(&mut self, flows: &[Flow], duration: Duration) -> Result<Window> {
        let (starts, cpu_before) = self.snapshot(flows)?;
        self.bed.sleep(duration)?;
        let (ends, cpu_after) = self.snapshot(flows)?;

        let (mut rates, mut total) = (Vec::new(), 0.0);
        for (start, end) in starts.iter().zip(&ends) {
            let datagrams = (end.datagrams - start.datagrams) as f64;
            rates.push(datagrams * 1e9 / (end.at_ns - start.at_ns) as f64);
            total += datagrams;
        }
        Ok(Window {
            rates,
            cpu_ns_per_datagram: (cpu_after - cpu_before).as_nanos() as f64 / total,
        })
    }

    /// Stops the senders, and waits for their last datagrams, whose loss no later one would reveal.
    pub fn drain(&mut self, flows: &[Flow]) -> Result<()> {
        for &client in flows.iter().flat_map(|flow| &flow.clients) {
            request(&mut self.bed, client, Request::Stop)?;
        }
        for flow in flows {
            let mut sent = 0;
            for &client in &flow.clients {
                sent += self.outcome(client)?.datagrams;
            }
            self.expect_all(flow, sent)?;
        }
        Ok(())
    }

    /// Waits until the server has all that was sent to it, and no more.
    pub fn expect_all(&mut self, flow: &Flow, sent: u64) -> Result<()> {
        let received = self.wait_for_count(flow.server, sent)?;
        ensure!(received == sent, "{received} arrived of {sent} datagrams");
        Ok(())
    }

    /// Waits for a worker to reach its limit, or to obey [`Request::Stop`].
    pub fn outcome(&mut self, worker: ProcessId) -> Result<Outcome> {
        match next_event(&mut self.bed, worker)? {
            Event::Finished(outcome) => Ok(outcome),
            event => bail!("a worker said {event:?}, not that it had finished"),
        }
    }

    /// Lets every process exit in good order, which a profiler needs. Dropping a trial kills them.
    pub fn shut_down(&mut self) -> Result<()> {
        for &worker in &self.workers {
            self.bed.process(worker).close_input();
            self.bed.wait_for_exit(worker)?;
        }
        for &(_, daemon) in &self.daemons {
            self.bed.process(daemon).terminate()?;
            self.bed.wait_for_exit(daemon)?;
        }
        Ok(())
    }

    fn start_worker(
        &mut self,
        contender: Contender,
        mut setup: Setup,
        host: Host,
        role: Role,
    ) -> Result<ProcessId> {
        let name = role.name();
        setup.host = host.addr.into();
        setup.daemon = self.helper_on(host, contender, &setup, &role)?;
        let environment = self.environment(contender, &setup);
        let job = serde_json::to_string(&Job {
            contender,
            setup,
            role,
            limit: self.limit,
        })?;
        let program = std::env::current_exe()?.display().to_string();
        let mut command: Vec<_> = environment.iter().map(String::as_str).collect();
        let python = self.python.clone();
        match contender {
            Contender::Python | Contender::Pyzmq => command.extend([&python, "-c", PYTHON_PROGRAM]),
            _ => command.extend([&program, "--worker"]),
        }
        command.push(&job);
        let worker = self.spawn(host, name, &command)?;
        self.workers.push(worker);
        match next_event(&mut self.bed, worker)? {
            Event::Ready { note } => self.notes.extend(note),
            event => bail!("a worker said {event:?}, not that it was ready"),
        }
        Ok(worker)
    }

    /// The `env` command with Aeron's settings, or by which a binding finds its daemon and its library.
    fn environment(&self, contender: Contender, setup: &Setup) -> Vec<String> {
        if matches!(contender, Contender::Aeron | Contender::AeronIpc) {
            return ["env", helpers::AERON_CLIENT].map(String::from).into();
        }
        let is_binding =
            contender.needs_daemon() && !matches!(contender, Contender::Rds | Contender::Keyed);
        let Some(daemon) = setup.daemon.as_ref().filter(|_| is_binding) else {
            return Vec::new();
        };
        let mut words = vec![
            "env".to_owned(),
            format!("RDS_SOCKET={}", daemon.display()),
            format!("LD_LIBRARY_PATH={}", self.rdsd.with_file_name("").display()),
        ];
        if contender == Contender::Preload {
            let library = self.rdsd.with_file_name("librds_preload.so");
            words.push(format!("LD_PRELOAD={}", library.display()));
        }
        words
    }

    fn spawn(&mut self, host: Host, name: &str, command: &[&str]) -> Result<ProcessId> {
        let wrapper = self.wrapper.as_ref();
        let mut words = wrapper.map(|wrap| wrap(name)).unwrap_or_default();
        words.extend(command.iter().map(|&word| word.to_owned()));
        self.bed.spawn(host, name, &words)
    }

    fn snapshot(&mut self, flows: &[Flow]) -> Result<(Vec<Progress>, Duration)> {
        let servers = flows.iter().map(|flow| flow.server);
        let counts = servers.map(|server| progress(&mut self.bed, server));
        let counts = counts.collect::<Result<_>>()?;
        Ok((counts, self.cpu_time()?))
    }

    fn wait_for_count(&mut self, worker: ProcessId, count: u64) -> Result<u64> {
        let name = &self.bed.process(worker).name;
        let awaited = format!("{name} to count {count} datagrams");
        self.bed.wait_for(&awaited, |bed| {
            let datagrams = progress(bed, worker)?.datagrams;
            Ok((datagrams >= count).then_some(datagrams))
        })
    }
}

fn request(bed: &mut Testbed, worker: ProcessId, request: Request) -> Result<()> {
    bed.ask(worker, &serde_json::to_string(&request)?)
}

fn next_event(bed: &mut Testbed, worker: ProcessId) -> Result<Event> {
    Ok(serde_json::from_str(&bed.read_line(worker)?)?)
}

fn progress(bed: &mut Testbed, worker: ProcessId) -> Result<Progress> {
    request(bed, worker, Request::Progress)?;
    match next_event(bed, worker)? {
        Event::Progress(progress) => Ok(progress),
        event => bail!("a worker said {event:?}, not how far it was"),
    }
}
