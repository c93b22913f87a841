//! The manager. What it may conclude from each kind of news:
//!
//! - **A host is silent** (`PeerDown`): nothing. The holder may be at work behind a partition, so
//!   its locks stay held, for as long as that lasts.
//! - **A holder's socket is gone** (`SocketClosed`): its process has died, or else its daemon has
//!   lost its state and the process lives on under a new id. A living holder soon says `Keep`, so the
//!   lock is freed after a time of grace. One that is stalled for all that time loses its lock
//!   unawares, and only its token then stops it from doing harm.
//! - **A host has restarted** (`PeerRestarted`): nothing more, as `SocketClosed` follows.
//! - **Events were left out** (`Missed`): any client may be gone, so it watches them all afresh.
//! - **The manager has restarted**: every grant was on disk before it was sent, so it watches the
//!   same holders again, and goes on from the same token. Those who wait ask again.

use std::fs::{self, File};
use std::path::Path;

use rds_examples::Outcome;
use rds_sock::tokio::RdsSocket;
use rds_sock::{Error, Event, MAX_DATAGRAM_BYTES, Received, SendOptions, SocketId, message};
use tokio::time::{MissedTickBehavior, interval};

use crate::ledger::{Client, Holder, Ledger};
use crate::{Answer, MAX_NAME_BYTES, REPEAT, Request, TIME_TO_LIVE};

/// Two seconds. It is counted in ticks, so that a manager that was itself stalled grants it whole.
const GRACE_TICKS: u32 = 20;

/// Of locks held and awaited together. Past it, a new client's turn comes at a later repeat.
const MAX_CLAIMS: usize = 2048;

struct Manager<'a> {
    socket: RdsSocket,
    directory: &'a Path,
    ledger: Ledger,
    /// In the order of asking.
    waiting: Vec<(String, Client)>,
}

pub async fn serve(port: u16, directory: &Path) -> Outcome {
    let in_directory = |error: &dyn std::error::Error| format!("{}: {error}", directory.display());
    let guard = fs::create_dir_all(directory).and_then(|()| File::open(directory));
    let guard = guard.map_err(|error| in_directory(&error))?;
    if guard.try_lock().is_err() {
        return Err(format!("another manager uses {}", directory.display()).into());
    }
    let ledger = Ledger::load(directory).map_err(|error| in_directory(&error))?;

    let socket = RdsSocket::bind(port).await?;
    socket.set_time_to_live(Some(TIME_TO_LIVE))?;
    let mut manager = Manager {
        socket,
        directory,
        ledger,
        waiting: Vec::new(),
    };
    manager.watch_afresh().await?;
    eprintln!("listening on {}", manager.socket.local_addr());
    manager.run().await
}

impl Manager<'_> {
    async fn run(&mut self) -> Outcome {
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        let mut ticks = interval(REPEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                received = self.socket.receive(&mut buffer) => match received? {
                    Received::Datagram { len, from, sender, .. } => {
                        let client = Client { addr: from, id: sender };
                        match message::decode(&buffer[..len], from) {
                            Ok(request) => self.handle(request, client).await?,
                            Err(error) => eprintln!("{error}"),
                        }
                    }
                    Received::Event(Event::SocketClosed { id, .. }) => self.note_closed(id),
                    Received::Event(Event::PeerDown(host)) => eprintln!("{host} is silent"),
                    Received::Event(Event::Missed) => self.watch_afresh().await?,
                    Received::Event(_) => {}
                },
                _ = ticks.tick() => self.tick()?,
            }
        }
    }

    /// A new watch tells at once of a socket that is gone already.
    async fn watch_afresh(&self) -> Outcome {
        let holders = (self.ledger.holders.values())
            .filter(|holder| holder.closed_for.is_none())
            .map(|holder| holder.client);
        for client in holders.chain(self.waiting.iter().map(|claim| claim.1)) {
            self.socket.unwatch_socket(client.addr, client.id).await?;
            self.socket.watch_socket(client.addr, client.id).await?;
        }
        Ok(())
    }

    async fn handle(&mut self, request: Request, client: Client) -> Outcome {
        // Nobody gets or keeps a lock unwatched. Watching twice does nothing.
        if let Err(error) = self.socket.watch_socket(client.addr, client.id).await {
            eprintln!("cannot serve {}: {error}", client.addr);
            return Ok(());
        }
        let holders = &mut self.ledger.holders;
        match request {
            Request::Acquire { lock } => match holders.get(&lock) {
                Some(&Holder {
                    client: holder,
                    token,
                    ..
                }) if holder == client => self.answer(client, &Answer::Granted { token }),
                _ if lock.len() > MAX_NAME_BYTES
                    || holders.len() + self.waiting.len() >= MAX_CLAIMS =>
                {
                    Ok(())
                }
                _ => {
                    let claim = (lock.clone(), client);
                    if !self.waiting.contains(&claim) {
                        self.waiting.push(claim);
                    }
                    if holders.contains_key(&lock) {
                        Ok(())
                    } else {
                        self.pass_on(lock)
                    }
                }
            },
            Request::Keep { lock, token } => match holders.get_mut(&lock) {
                Some(holder) if holder.token == token && holder.client == client => Ok(()),
                Some(holder) if holder.token == token => {
                    (holder.client, holder.closed_for) = (client, None);
                    Ok(self.ledger.save(self.directory)?)
                }
                _ => self.answer(client, &Answer::Lost),
            },
            Request::Release { lock, token } => match holders.get(&lock) {
                Some(holder) if holder.token == token => {
                    // It may have asked under a new id too, before it read its grant.
                    self.waiting
                        .retain(|claim| (&claim.0, claim.1) != (&lock, client));
                    self.pass_on(lock)
                }
                _ => Ok(()),
            },
        }
    }

    fn note_closed(&mut self, id: SocketId) {
        self.waiting.retain(|(_, client)| client.id != id);
        for holder in self.ledger.holders.values_mut() {
            if holder.client.id == id {
                holder.closed_for = Some(0);
            }
        }
    }

    fn tick(&mut self) -> Outcome {
        // Answers to clients that have gone.
        while self.socket.take_report()?.is_some() {}
        let mut abandoned = Vec::new();
        for (lock, holder) in &mut self.ledger.holders {
            if let Some(ticks) = &mut holder.closed_for {
                // With no daemon we could not hear a `Keep`.
                *ticks = if self.socket.is_attached() {
                    *ticks + 1
                } else {
                    0
                };
                if *ticks > GRACE_TICKS {
                    abandoned.push(lock.clone());
                }
            }
        }
        abandoned
            .into_iter()
            .try_for_each(|lock| self.pass_on(lock))
    }

    /// Takes `lock` from any holder, and gives it to whoever has waited longest.
    fn pass_on(&mut self, lock: String) -> Outcome {
        let Some(next) = self.waiting.iter().position(|claim| claim.0 == lock) else {
            self.ledger.holders.remove(&lock);
            return Ok(self.ledger.save(self.directory)?);
        };
        let (_, client) = self.waiting.remove(next);
        self.ledger.last_token += 1;
        let token = self.ledger.last_token;
        self.ledger.holders.insert(
            lock,
            Holder {
                client,
                token,
                closed_for: None,
            },
        );
        self.ledger.save(self.directory)?;
        self.answer(client, &Answer::Granted { token })
    }

    /// Never waits, or one client that does not read would stop all. That one will ask again.
    fn answer(&self, client: Client, answer: &Answer) -> Outcome {
        let pinned = SendOptions::new().pinned_to(client.id);
        match self
            .socket
            .try_send_with(&message::encode(answer)?, client.addr, pinned)
        {
            Ok(_) | Err(Error::Congested(_) | Error::WouldBlock | Error::TooManyReports) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
