//! What crosses the Unix socket.

use std::fmt::Debug;

use rds_proto::cluster::{Listing, Query};
use rds_proto::codec::Field;
use rds_proto::local::record::SendTag;
use rds_proto::local::{
    Denial, FrameHeader, MAX_REQUEST_BYTES, Reply, Request, decode_body, encode_frame,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn body(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    encode_frame(message, &mut frame);
    frame.split_off(FrameHeader::BYTES)
}

pub fn header(bytes: &[u8]) -> Option<()> {
    let header = FrameHeader::parse(*bytes.first_chunk()?, MAX_REQUEST_BYTES).ok()?;
    assert!(header.body_bytes <= MAX_REQUEST_BYTES);
    Some(())
}

pub fn message<T: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> Option<()> {
    let message: T = decode_body(bytes).ok()?;
    assert_eq!(decode_body(&body(&message)), Ok(message));
    Some(())
}

pub fn send_tag(bytes: &[u8]) -> Option<()> {
    let tag = SendTag::from_bits(u32::from_bytes(bytes).ok()?).ok()?;
    assert_eq!(SendTag::from_bits(tag.to_bits()), Ok(tag));
    Some(())
}

pub fn samples() -> Vec<Vec<u8>> {
    let mut frame = Vec::new();
    encode_frame(&Request::Info, &mut frame);
    let (port, layout) = (4000, 1);
    vec![
        frame,
        body(&Request::Bind { port, layout }),
        body(&Request::Query(Query::Paths([192, 0, 2, 1].into()))),
        body(&Reply::Denied(Denial::Exhausted("no room".into()))),
        body(&Reply::Listing(Listing::Nodes(Vec::new()))),
        SendTag::Question.to_bits().to_be_bytes().into(),
    ]
}
