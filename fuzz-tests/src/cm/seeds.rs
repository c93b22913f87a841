//! Scripts that between them bring about every kind of packet.

use rds_proto::mad::{CmBody, CmMessage, Subject, TimeCode};
use rds_proto::roce::{CRC_BYTES, mad_packet};

use super::Step::{self, *};
use crate::script::{Blob, Edit, MILLISECONDS_8, MINUTES_9, SECONDS_2, encode};

const CALL: Step = Connect { host: 0, port: 0 };
const RUN: Step = Run {
    span: MILLISECONDS_8,
};
const WAIT: Step = Run { span: SECONDS_2 };

const fn send(host: u8, count: u8, size: u8) -> Step {
    Send {
        host,
        channel: 0,
        count,
        size,
    }
}

fn forge(at: u16) -> Step {
    Forge {
        index: 0,
        edit: Edit::nudge(at, 1),
    }
}

fn scripts() -> Vec<Vec<Step>> {
    let wait = CmMessage {
        class_version: CmMessage::CLASS_VERSION,
        transaction: 1,
        local_id: 2,
        remote_id: 3,
        body: CmBody::Wait {
            subject: Subject::Request,
            timeout: TimeCode::default(),
        },
    };
    let packet = mad_packet(&wait.to_bytes());
    let bytes = Blob(packet[..packet.len() - CRC_BYTES].into());
    let link = |fault| SetLink {
        host: 0,
        port: 0,
        fault,
    };
    let keys = |host, keys| SetKeys { host, keys };
    let temper = |temper| SetTemper { host: 1, temper };
    let hang_up = Disconnect {
        host: 0,
        channel: 0,
    };
    vec![
        vec![
            CALL,
            RUN,
            send(0, 9, 200),
            Drop { index: 1 },
            Mark { index: 0 },
            Delay { index: 2 },
            Round,
            send(1, 2, 9),
            WAIT,
            hang_up.clone(),
            RUN,
        ],
        vec![
            CALL,
            RUN,
            send(0, 6, 255),
            Drop { index: 0 },
            Round,
            forge(21),
            Round,
            send(0, 1, 9),
            forge(11),
            WAIT,
        ],
        vec![
            CALL,
            forge(100),
            Round,
            Round,
            forge(120),
            Round,
            forge(70),
            Round,
            forge(60),
            RUN,
        ],
        vec![
            CALL,
            Connect { host: 1, port: 1 },
            RUN,
            Replay { age: 3 },
            Replay { age: 7 },
            Readdress {
                index: 0,
                from: 2,
                to: 1,
            },
            RUN,
            hang_up,
            forge(52),
            RUN,
        ],
        vec![
            temper(1),
            CALL,
            RUN,
            Accept {
                host: 1,
                channel: 0,
            },
            RUN,
            temper(3),
            CALL,
            RUN,
            Invent {
                from: 1,
                to: 0,
                bytes,
            },
            RUN,
        ],
        vec![
            LookUp { host: 0, port: 0 },
            RUN,
            LookUp { host: 1, port: 0 },
            Round,
            forge(60),
            WAIT,
        ],
        vec![
            CALL,
            RUN,
            Restart { host: 1 },
            send(0, 1, 9),
            Round,
            forge(20),
            WAIT,
        ],
        vec![
            CALL,
            WAIT,
            Darken { ports: 3 },
            send(0, 3, 99),
            WAIT,
            Darken { ports: 0 },
            send(1, 3, 99),
            WAIT,
            link(3),
            send(0, 1, 9),
            RUN,
            link(0),
            WAIT,
        ],
        vec![
            CALL,
            RUN,
            link(5),
            send(0, 4, 255),
            WAIT,
            link(1),
            CALL,
            RUN,
            link(6),
            WAIT,
        ],
        vec![
            CALL,
            RUN,
            send(0, 1, 9),
            RUN,
            Pause {
                span: MINUTES_9 + 23,
            },
            send(0, 1, 9),
            RUN,
            keys(0, 1),
            keys(1, 3),
            CALL,
            RUN,
            keys(0, 3),
            WAIT,
        ],
    ]
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Each mode, then some with IPv6 or with two ports.
    let setups = [0, 1, 2, 3, 4, 8 + 3, 16, 16 + 8 + 1];
    let seeds = |script: Vec<Step>| setups.map(|setup| [vec![setup], encode(&script)].concat());
    scripts().into_iter().flat_map(seeds).collect()
}
