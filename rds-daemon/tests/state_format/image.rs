//! A sparse store in memory, and its text form: the size, then the offset and the bytes of each run
//! that is not zero, all in hexadecimal.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::ops::Range;
use std::sync::mpsc::Sender;

use rds_daemon::internal::{BLOCK_BYTES, StoreMemory};

const LINE_BYTES: usize = 32;

#[derive(Debug, Default)]
pub struct Image {
    size: usize,
    blocks: BTreeMap<usize, Vec<u8>>,
}

impl Image {
    pub fn zeroed(size: usize) -> Self {
        Self {
            size,
            blocks: BTreeMap::new(),
        }
    }

    pub fn parse(text: &str) -> Self {
        let number = |digits: &str| usize::from_str_radix(digits, 16).unwrap();
        let mut lines = text.lines();
        let mut image = Self::zeroed(number(lines.next().unwrap()));
        for (offset, digits) in lines.map(|line| line.split_once(' ').unwrap()) {
            let range = number(offset)..number(offset) + digits.len() / 2;
            for (index, byte) in image.bytes_mut(range).iter_mut().enumerate() {
                *byte = number(&digits[2 * index..][..2]) as u8;
            }
        }
        image
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let block = self.blocks.entry(range.start / BLOCK_BYTES);
        &mut block.or_insert_with(|| vec![0; BLOCK_BYTES])[range.start % BLOCK_BYTES..]
            [..range.len()]
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:x}", self.size)?;
        for (index, block) in &self.blocks {
            let mut start = 0;
            while let Some(zeros) = block[start..].iter().position(|&byte| byte != 0) {
                start += zeros;
                let line = &block[start..BLOCK_BYTES.min(start + LINE_BYTES)];
                let len = line.iter().rposition(|&byte| byte != 0).unwrap() + 1;
                write!(f, "{:08x} ", index * BLOCK_BYTES + start)?;
                line[..len]
                    .iter()
                    .try_for_each(|byte| write!(f, "{byte:02x}"))?;
                f.write_char('\n')?;
                start += len;
            }
        }
        Ok(())
    }
}

/// An image that goes back to its lender when the node that has it is dropped.
#[derive(Debug)]
pub struct LentImage(pub Image, pub Sender<Image>);

impl Drop for LentImage {
    fn drop(&mut self) {
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

impl StoreMemory for LentImage {
    fn size(&self) -> usize {
        self.0.size
    }

    fn bytes(&self, range: Range<usize>) -> &[u8] {
        let block = self.0.blocks.get(&(range.start / BLOCK_BYTES));
        &block.map_or(&[0; BLOCK_BYTES][..], Vec::as_slice)[range.start % BLOCK_BYTES..]
            [..range.len()]
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.0.bytes_mut(range)
    }

    fn store_word(&mut self, offset: usize, value: u64) {
        (self.0.bytes_mut(offset..offset + 8)).copy_from_slice(&value.to_le_bytes());
    }

    fn back(&mut self, _: Range<usize>) -> bool {
        true
    }

    fn discard(&mut self, range: Range<usize>) {
        (self.0.blocks).retain(|index, _| !range.contains(&(index * BLOCK_BYTES)));
    }
}
