//! A file of checksummed frames that is only ever appended to.
//!
//! ```text
//! header: "paceline" | format version: u32 | committed length: u64 | time of the commit: u64 | CRC-32 of those
//! frame:  length: u32 | CRC-32 | bytes                                                  (all little-endian)
//! ```
//!
//! The header moves only after the frames are on disk. So a crash leaves at most a tail past the committed length,
//! which is ignored, and any fault before it is damage.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use paceline_core::time::Wall;

const MAGIC: &[u8; 8] = b"paceline";
const HEADER_LENGTH: usize = 32;

pub(super) struct JournalWriter {
    file: File,
    version: u32,
    length: u64,
}

impl JournalWriter {
    pub fn create(path: &Path, version: u32) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        Ok(Self { file, version, length: HEADER_LENGTH as u64 })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let frame = [&length.to_le_bytes()[..], &crc32fast::hash(bytes).to_le_bytes(), bytes].concat();
        self.file.write_all_at(&frame, self.length)?;
        self.length += frame.len() as u64;
        Ok(())
    }

    pub fn commit(&mut self, now: Wall) -> io::Result<()> {
        self.file.sync_data()?;
        let fields =
            [&MAGIC[..], &self.version.to_le_bytes(), &self.length.to_le_bytes(), &now.0.to_le_bytes()].concat();
        self.file.write_all_at(&[&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat(), 0)?;
        self.file.sync_data()
    }
}

pub(super) struct JournalReader {
    frames: io::Take<BufReader<File>>,
    pub committed_at: Wall,
}

impl JournalReader {
    /// The error completes "the file …".
    pub fn open(file: File, newest_version: u32) -> Result<Self> {
        let (size, mut file, mut header) = (file.metadata()?.len(), BufReader::new(file), [0; HEADER_LENGTH]);
        ensure!(file.read_exact(&mut header).is_ok() && header.starts_with(MAGIC), "is damaged: its header is missing");
        let version = u32::from_le_bytes(header[8..12].try_into()?);
        if version > newest_version {
            bail!("has format version {version}, from a newer paceline; this one reads version {newest_version}");
        }
        ensure!(crc32fast::hash(&header[..28]).to_le_bytes() == header[28..], "is damaged: its header is garbled");
        let length = u64::from_le_bytes(header[12..20].try_into()?);
        ensure!((HEADER_LENGTH as u64..=size).contains(&length), "is damaged: it is cut short");
        let committed_at = Wall(u64::from_le_bytes(header[20..28].try_into()?));
        Ok(Self { frames: file.take(length - HEADER_LENGTH as u64), committed_at })
    }

    pub fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if self.frames.limit() == 0 {
            return Ok(None);
        }
        let (mut length, mut checksum, mut bytes) = ([0; 4], [0; 4], Vec::new());
        let read = self.frames.read_exact(&mut length).and_then(|()| self.frames.read_exact(&mut checksum));
        let read =
            read.and_then(|()| (&mut self.frames).take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes));
        let is_complete = read.is_ok_and(|read| read > 0 && read == u32::from_le_bytes(length) as usize);
        ensure!(is_complete && crc32fast::hash(&bytes).to_le_bytes() == checksum, "is damaged: a checksum is wrong");
        Ok(Some(bytes))
    }
}
