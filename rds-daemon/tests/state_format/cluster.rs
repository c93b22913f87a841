//! The samples with a cluster's records: a sender that owes a member a gap and a datagram, and the
//! member, which also has a name.

use rds_daemon::internal::Owner;
use rds_ib::Time;
use rds_proto::cluster::{Group, Listing, Query};
use rds_proto::local::question::{Answer, Holding, Question};
use rds_proto::local::record::Terms;
use rds_sock::Event;
use rds_sock::shared::{HeapMemory, Sender, SharedMemory};

use crate::image::Image;
use crate::machine::{Machine, run_until};
use crate::{RECEIVER, SENDER, read_all, write_sample};

fn news() -> Group {
    "news".parse().unwrap()
}

/// Neither is told whom to join, so they find each other by what they remember.
fn assert_resumes(sender: &str, member: &str) {
    let mut a = Machine::start(SENDER, Some(Image::parse(sender)), 5);
    let mut b = Machine::start(RECEIVER, Some(Image::parse(member)), 6);
    let (senders_rings, members_rings) = (a.attach(), b.attach());
    run_until(&mut a, &mut b, |a, _| {
        a.info().sockets[0].send_queue_bytes == 0
    });
    let gap = Event::Gap {
        group: news().mgid(),
        from: SENDER.ip(),
    };
    assert_eq!(
        read_all(&members_rings),
        (vec![b"queued".to_vec()], vec![gap])
    );

    a.node.query(Query::Services).unwrap();
    let listing = loop {
        run_until(&mut a, &mut b, |_, _| true);
        if let Some((_, listing)) = a.node.next_listing() {
            break listing;
        }
    };
    let Ok(Listing::Services(services)) = listing else {
        panic!("{listing:?}");
    };
    assert_eq!(
        (services[0].name.as_str(), services[0].addr),
        ("ledger", RECEIVER)
    );
    assert_eq!(read_all(&senders_rings).1, [Event::Missed]);
}

#[test]
fn stores_of_format_version_1_keep_their_names_groups_and_gaps() {
    assert_resumes(
        include_str!("samples/v1-group-sender.hex"),
        include_str!("samples/v1-group-member.hex"),
    );
}

struct Client {
    rings: HeapMemory,
    sender: Sender,
}

impl Client {
    fn bind(machine: &mut Machine, port: u16) -> Self {
        let rings = HeapMemory::default();
        (machine.node.bind(port, Owner::default(), rings.clone())).unwrap();
        Self {
            rings,
            sender: Sender::default(),
        }
    }

    fn ask(&mut self, question: Question, own: &mut Machine, other: &mut Machine) -> Answer {
        loop {
            if let Ok(answer) = self.sender.ask(&self.rings, &question) {
                return answer;
            }
            own.wake_sockets();
            run_until(own, other, |_, _| true);
        }
    }

    fn send(&mut self, payload: &[u8], terms: Terms) {
        let permit = self
            .sender
            .reserve(&self.rings, news().mgid().addr(), payload.len(), terms)
            .unwrap();
        self.rings.write(permit.offset, payload);
        self.sender.commit(&self.rings, permit);
        self.sender.publish(&self.rings);
    }
}

#[test]
#[ignore = "writes the samples of a new format version"]
fn write_samples() {
    let (mut a, mut b) = (
        Machine::start(SENDER, None, 1),
        Machine::start(RECEIVER, None, 2),
    );
    b.node.set_seeds(Time::ZERO, &[SENDER.ip()]);
    run_until(&mut a, &mut b, |_, b| b.counter("subnet_attachments") == 1);
    let (mut sender, mut member) = (
        Client::bind(&mut a, SENDER.port()),
        Client::bind(&mut b, RECEIVER.port()),
    );
    let name = "ledger".parse().unwrap();
    for holding in [
        Holding::Service { name },
        Holding::Membership { group: news() },
    ] {
        assert_eq!(
            member.ask(Question::Hold { holding }, &mut b, &mut a),
            Answer::Done
        );
    }
    let holding = Holding::Notices;
    assert_eq!(
        sender.ask(Question::Hold { holding }, &mut a, &mut b),
        Answer::Done
    );
    let group = news().mgid();
    assert!(matches!(
        sender.ask(Question::FindGroup { group }, &mut a, &mut b),
        Answer::Found { .. }
    ));

    sender.send(
        b"expired",
        Terms {
            deadline: 1,
            ..Terms::NONE
        },
    );
    sender.send(b"queued", Terms::NONE);
    a.wake_sockets();
    while a.turn() {}
    let (sender, member) = (a.stop().to_string(), b.stop().to_string());
    assert_resumes(&sender, &member);
    write_sample("group-sender", &sender);
    write_sample("group-member", &member);
}
