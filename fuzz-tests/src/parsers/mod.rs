//! Every parser of bytes or text from outside. The first byte picks one.
//!
//! What a parser accepts must come back the same after being written and parsed again.

mod local;
mod packets;
mod tcp;
mod text;

use std::collections::BTreeSet;
use std::fmt::Debug;

use rds_proto::codec::{Field, Writer};
use rds_proto::local::question::{AnswerRecord, QuestionRecord};
use rds_proto::local::record::{EventRecord, Origin, ReportRecord, Subject, Terms};
use rds_proto::local::{Reply, Request, plain};
use rds_proto::session::{
    ControlFrame, DataFrame, Rejection, ServiceInquiry, ServiceReply, SessionRequest, TrialAnswer,
    TrialQuestion, TrialRequest,
};

use crate::{Counters, cm, session};

/// Returns `Some` if it accepted the bytes.
type Check = fn(&[u8]) -> Option<()>;

const PARSERS: &[(&str, Check)] = &[
    ("udp packet", packets::udp),
    ("sealed packet", packets::sealed),
    ("roce packet", packets::roce),
    ("ip packet", packets::ip),
    ("cm message", packets::cm_message),
    ("subnet messages", packets::subnet_messages),
    ("tcp stream", tcp::stream),
    ("tcp frame", tcp::frame),
    ("keyed tcp", tcp::keyed),
    ("linux header", packets::linux_header),
    ("linux hello", packets::linux_hello),
    ("datagrams", packets::datagrams),
    ("data frame", field::<DataFrame>),
    ("control frame", field::<ControlFrame>),
    ("session request", field::<SessionRequest>),
    ("rejection", field::<Rejection>),
    ("service inquiry", field::<ServiceInquiry>),
    ("service reply", field::<ServiceReply>),
    ("local header", local::header),
    ("local request", local::message::<Request>),
    ("local reply", local::message::<Reply>),
    ("plain header", field::<plain::Header>),
    ("plain request", field::<plain::Request>),
    ("plain reply", field::<plain::Reply>),
    ("record tag", local::send_tag),
    ("terms", field::<Terms>),
    ("watch subject", field::<Subject>),
    ("question", field::<QuestionRecord>),
    ("answer", field::<AnswerRecord>),
    ("origin", field::<Origin>),
    ("event", field::<EventRecord>),
    ("report", field::<ReportRecord>),
    ("name", text::round_trip::<rds_proto::cluster::Name>),
    ("group", text::round_trip::<rds_proto::cluster::Group>),
    ("name pattern", text::round_trip::<rds_daemon::NamePattern>),
    ("prefix", text::round_trip::<rds_ib::Prefix>),
    ("peer rules", text::peer_rules),
    ("destination", text::destination),
    ("key file", text::key_file),
    ("config file", text::config_file),
    ("trial request", field::<TrialRequest>),
    ("trial question", field::<TrialQuestion>),
    ("trial answer", field::<TrialAnswer>),
    ("capture record", field::<rds_proto::local::capture::Record>),
];

fn field<F: Field + PartialEq + Debug>(bytes: &[u8]) -> Option<()> {
    let value = F::from_bytes(bytes).ok()?;
    let mut written = vec![0; F::BYTES];
    Writer::new(&mut written).put(&value);
    assert_eq!(F::from_bytes(&written), Ok(value));
    Some(())
}

/// Its one counter says whether the parser accepted the rest.
pub fn run(input: &[u8]) -> Counters {
    let Some((&index, bytes)) = input.split_first() else {
        return Counters::new();
    };
    let (name, check) = crate::script::pick(PARSERS, index);
    vec![(name.into(), check(bytes).is_some().into())]
}

/// Changes one byte after the first. libFuzzer's own mutations suit this target.
pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    let (mut random, mut mutant) = (fastrand::Rng::with_seed(seed), input.to_vec());
    if let Some(byte) = random.choice(mutant.iter_mut().skip(1)) {
        *byte = random.u8(..);
    }
    mutant
}

/// For each parser, the samples that it accepts: one of each shape.
pub fn seeds() -> Vec<Vec<u8>> {
    let (packets, messages) = (cm::seeds(), session::honest_seeds());
    let mut samples = Vec::from_iter(packets.iter().flat_map(|seed| cm::record(seed).1));
    samples.extend(messages.iter().flat_map(|seed| session::record(seed).1));
    // The kind of a packet, a MAD or a frame shows in these bytes.
    let shape = |bytes: &[u8]| [0, 3, 17, 37].map(|at| bytes.get(at).copied());
    let mut shapes = BTreeSet::new();
    samples.retain(|bytes| bytes.len() <= 1024 && shapes.insert(shape(bytes)));

    let mut samples = [
        local::samples(),
        packets::samples(&samples),
        text::samples(),
        tcp::samples(),
        samples,
    ]
    .concat();
    let tagged = (0..16)
        .chain(65..75)
        .map(|tag| [&[tag], &[1; 127][..]].concat());
    samples.extend(tagged.chain([vec![0; 128]]));

    let mut seeds = Vec::new();
    for (index, (_, check)) in (0..).zip(PARSERS) {
        let accepted = samples.iter().filter(|bytes| check(bytes).is_some());
        seeds.extend(
            accepted
                .take(40)
                .map(|bytes| [&[index], &bytes[..]].concat()),
        );
        seeds.push(vec![index]);
    }
    seeds
}
