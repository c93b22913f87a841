//! The capture file: one interface of raw IP packets, then its statistics. Whatever goes wrong, it
//! ends with a whole block.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriteError, PcapNgWriter};
use rds_proto::local::capture::PacketHeader;

use super::destination::{Output, ShortWrite};
use super::headers;
use crate::failure::{Failure, Result};

/// What a full disk must give back, so that the statistics fit.
const STATISTICS_BYTES: usize = 128;

// A packet's flags
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub struct CaptureFile {
    output: Output,
    /// Holds the blocks that are not yet written.
    blocks: PcapNgWriter<Vec<u8>>,
    /// Where each packet among them ends.
    packet_ends: Vec<usize>,
    packet: Vec<u8>,
    snap_bytes: usize,
    started: Duration,
    written: u64,
    /// Packets that the output refused, and those that the daemon had no room for.
    refused: u64,
    missed: u64,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn unencodable(error: PcapNgWriteError) -> Failure {
    Failure::new("cannot encode a pcapng block").caused_by(error)
}

impl CaptureFile {
    pub fn start(output: Output, node: IpAddr, snap_bytes: Option<u32>) -> Result<Self> {
        let mut file = Self {
            output,
            blocks: PcapNgWriter::new(Vec::new()).map_err(unencodable)?,
            packet_ends: Vec::new(),
            packet: Vec::new(),
            snap_bytes: snap_bytes.map_or(usize::MAX, |bytes| bytes as usize),
            started: now(),
            written: 0,
            refused: 0,
            missed: 0,
        };
        let description = format!("rdsd at {node}, in the clear, with rebuilt IP headers");
        file.put(InterfaceDescriptionBlock {
            linktype: DataLink::RAW,
            snaplen: snap_bytes.filter(|&it| it <= u16::MAX.into()).unwrap_or(0),
            options: vec![
                InterfaceDescriptionOption::IfName("rdsd".into()),
                InterfaceDescriptionOption::IfDescription(description.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ],
        })?;
        file.flush()?;
        Ok(file)
    }

    pub fn output(&self) -> &Output {
        &self.output
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn dropped(&self) -> u64 {
        self.missed + self.refused
    }

    /// Takes the daemon's count, and returns how much it has grown.
    pub fn note_dropped(&mut self, so_far: u64) -> u64 {
        so_far.saturating_sub(std::mem::replace(&mut self.missed, so_far))
    }

    fn put<'a>(&mut self, block: impl PcapNgBlock<'a>) -> Result<()> {
        self.blocks.write_pcapng_block(block).map_err(unencodable)?;
        Ok(())
    }

    /// Keeps a packet for the next `flush`.
    pub fn add(&mut self, header: &PacketHeader, bytes: &[u8]) -> Result<()> {
        let is_outbound = header.passage.is_outbound;
        let flags = if is_outbound { OUTBOUND } else { INBOUND };
        let mut options = vec![EnhancedPacketOption::Flags(flags)];
        if let gap @ 1.. = self.note_dropped(header.dropped) {
            options.push(EnhancedPacketOption::DropCount(gap));
        }
        let whole_bytes = headers::rebuild(header, bytes, &mut self.packet);
        self.packet.truncate(self.snap_bytes.min(whole_bytes));
        let block = EnhancedPacketBlock {
            interface_id: 0,
            timestamp: Duration::from_nanos(header.unix_nanos),
            original_len: whole_bytes as u32,
            data: self.packet.as_slice().into(),
            options,
        };
        self.blocks.write_pcapng_block(block).map_err(unencodable)?;
        self.packet_ends.push(self.blocks.get_ref().len());
        Ok(())
    }

    /// If the output takes only some of the blocks, it is cut back to the end of one.
    pub fn flush(&mut self) -> Result<()> {
        let ends = &self.packet_ends;
        let mut kept = ends.len();
        let outcome = self.output.write(self.blocks.get_ref());
        if let Err(ShortWrite(taken, _)) = outcome {
            kept = ends.partition_point(|end| end + STATISTICS_BYTES <= taken);
            if !(self.output).take_back(taken - ends[..kept].last().unwrap_or(&0)) {
                kept = ends.partition_point(|&end| end <= taken);
            }
        }
        self.written += kept as u64;
        self.refused += (ends.len() - kept) as u64;
        self.packet_ends.clear();
        self.blocks.get_mut().clear();
        outcome.map_err(|ShortWrite(_, failure)| failure)
    }

    pub fn finish(&mut self) -> Result<()> {
        let (flushed, ended) = (self.flush(), now());
        self.put(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp: ended,
            options: vec![
                InterfaceStatisticsOption::IsbStartTime(self.started),
                InterfaceStatisticsOption::IsbEndTime(ended),
                InterfaceStatisticsOption::IsbIfRecv(self.written + self.dropped()),
                InterfaceStatisticsOption::IsbIfDrop(self.dropped()),
                InterfaceStatisticsOption::IsbUsrDeliv(self.written),
            ],
        })?;
        flushed.and(self.flush())
    }
}
