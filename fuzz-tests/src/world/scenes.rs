//! Honest scripts that between them bring about every kind of frame, ring record and stored record.

use super::{Act, Dialect, Step};
use crate::script::{MILLISECONDS_8, MINUTES_9, SECONDS_2, encode};

const RUN: Act = Act::Run {
    span: MILLISECONDS_8,
};
const WAIT: Act = Act::Run { span: SECONDS_2 };
const CUT: Act = Act::Partition { is_cut: true };
const HEAL: Act = Act::Partition { is_cut: false };

/// A size that takes fragments.
const LARGE: u8 = 248;

const fn send(client: u8, route: u8, size: u8) -> Act {
    Act::Send {
        client,
        route,
        size,
        more: 1,
    }
}

const fn ask(client: u8, question: u8, about: u8) -> Act {
    Act::Ask {
        client,
        question,
        about,
    }
}

const fn watch(client: u8, subject: u8) -> Act {
    Act::Watch {
        client,
        subject,
        wanted: true,
    }
}

const fn expiring(route: u8, life: u8, pin: u8) -> Act {
    Act::SendOnTerms {
        client: 0,
        route,
        size: 30,
        life,
        pin,
    }
}

const fn close(client: u8) -> Act {
    let linger_ms = 1000;
    Act::Close { client, linger_ms }
}

const fn restart(host: u8, owners_are_away: bool) -> Act {
    Act::Stop {
        host,
        is_clean: false,
        owners_are_away,
    }
}

/// What leads to an exchange that is half done, and what finishes it.
type Scene = (&'static [Act], &'static [Act]);

const SMALL: Scene = (
    &[
        send(0, 2, 20),
        send(2, 0, 0),
        RUN,
        send(0, 7, 1),
        send(0, 10, 5),
    ],
    &[RUN, Act::Read { client: 0 }, Act::Read { client: 2 }],
);

const FRAGMENTS: Scene = (
    &[
        send(0, 2, 9),
        RUN,
        send(0, 2, LARGE),
        send(0, 10, 9),
        Act::Turns { count: 2 },
    ],
    &[
        Act::Break { channel: 0 },
        Act::Cancel {
            client: 0,
            route: 2,
            spared: 1,
        },
        WAIT,
        Act::Read { client: 2 },
    ],
);

const CONGESTION: Scene = (
    &[
        Act::SetBuffer {
            client: 2,
            log_bytes: 12,
        },
        Act::Send {
            client: 0,
            route: 2,
            size: 220,
            more: 9,
        },
        send(3, 2, 220),
        RUN,
    ],
    &[
        Act::Read { client: 2 },
        RUN,
        Act::Read { client: 2 },
        close(2),
        WAIT,
    ],
);

const DEADLINES: Scene = (
    &[
        send(0, 2, 9),
        RUN,
        CUT,
        expiring(2, MINUTES_9, 2),
        expiring(2, MILLISECONDS_8, 7),
        send(0, 2, 9),
        expiring(2, SECONDS_2, 3),
        expiring(11, SECONDS_2, 7),
        RUN,
    ],
    &[WAIT, HEAL, WAIT, Act::Read { client: 0 }],
);

const WATCHES: Scene = (
    &[
        watch(0, 6),
        watch(0, 7),
        watch(0, 3),
        watch(2, 0),
        watch(1, 2),
        RUN,
        send(1, 11, 9),
        close(1),
        RUN,
    ],
    &[
        close(2),
        RUN,
        Act::Bind { client: 2 },
        Act::LoseState { host: 1 },
        WAIT,
        Act::Read { client: 0 },
    ],
);

const BACKLOG: Scene = (
    &[
        send(2, 0, 9),
        RUN,
        send(0, 10, 9),
        Act::Turns { count: 0 },
        restart(0, true),
        send(2, 0, 40),
        send(2, 6, 1),
        WAIT,
    ],
    &[Act::Reattach { host: 0 }, RUN, Act::Read { client: 0 }],
);

const NAMES: Scene = (
    &[
        RUN,
        ask(0, 0, 4),
        ask(2, 0, 0),
        ask(1, 0, 1),
        RUN,
        ask(0, 3, 0),
        ask(0, 4, 2),
        ask(2, 3, 1),
        ask(3, 0, 4),
    ],
    &[
        Act::Query { host: 1, query: 0 },
        Act::Query { host: 1, query: 3 },
        Act::Query { host: 0, query: 4 },
        RUN,
        ask(2, 1, 0),
        WAIT,
        restart(0, false),
        WAIT,
    ],
);

const GROUPS: Scene = (
    &[
        RUN,
        ask(2, 0, 2),
        ask(1, 0, 2),
        ask(3, 0, 2),
        RUN,
        ask(0, 5, 0),
        ask(3, 5, 0),
        RUN,
        send(0, 4, 20),
        RUN,
        CUT,
        expiring(4, MILLISECONDS_8, 7),
        send(0, 4, 20),
        RUN,
    ],
    &[
        WAIT,
        send(0, 4, 20),
        send(0, 5, 20),
        HEAL,
        WAIT,
        Act::Query { host: 1, query: 5 },
        ask(2, 1, 2),
        close(1),
        WAIT,
    ],
);

/// Each scene in each dialect that it suits, with each of `abuses` in its middle.
pub fn seeds<T: Clone + rds_proto::codec::Field>(abuses: &[Vec<T>]) -> Vec<Vec<u8>> {
    let anywhere = [SMALL, FRAGMENTS, CONGESTION, DEADLINES, WATCHES, BACKLOG];
    let scenes = (Dialect::ALL.into_iter())
        .flat_map(|dialect| anywhere.map(|scene| (dialect, scene)))
        .chain([NAMES, GROUPS].map(|scene| (Dialect::Joined, scene)));
    let mut seeds = Vec::new();
    for (dialect, (before, after)) in scenes {
        for abuse in abuses {
            let acts = |acts: &'static [Act]| acts.iter().copied().map(Step::Act);
            let steps = acts(before).chain(abuse.iter().cloned().map(Step::Own));
            let steps = Vec::from_iter(steps.chain(acts(after)));
            seeds.push([vec![dialect as u8], encode(&steps)].concat());
        }
    }
    seeds
}
