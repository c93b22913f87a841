//! Reading a sparse file without reading its holes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

/// The offset and the bytes of each part that is not a hole.
pub fn extents(file: &File) -> Vec<(u64, Vec<u8>)> {
    let (mut found, mut end) = (Vec::new(), 0);
    while let Ok(start) = seek(file, SeekFrom::Data(end)) {
        end = seek(file, SeekFrom::Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start) as usize];
        file.read_exact_at(&mut bytes, start).unwrap();
        found.push((start, bytes));
    }
    found
}
