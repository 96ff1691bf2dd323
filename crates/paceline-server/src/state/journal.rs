//! An append-only file of checksummed frames, which can tell a write that a crash cut short from real damage.
//!
//! ```text
//! header: "paceline" | format version: u32 | committed length: u64 | time of the commit: u64 | CRC-32 of those
//! frame:  length: u32 | CRC-32 | bytes                                                  (all little-endian)
//! ```
//!
//! A commit rewrites the header only after the frames are on disk. A crash therefore leaves at most a torn tail past
//! the committed length, and that tail is ignored. Any fault within the committed length is damage.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use paceline_core::time::Wall;

const MAGIC: &[u8; 8] = b"paceline";
const HEADER_LENGTH: usize = 32;

/// Appends frames to a new journal.
pub(super) struct JournalWriter {
    file: File,
    version: u32,
    /// The length of the file, including the frames that are not yet committed.
    length: u64,
}

impl JournalWriter {
    /// Creates or truncates the file. The file is not a valid journal until the first commit.
    pub fn create(path: &Path, version: u32) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        Ok(Self { file, version, length: HEADER_LENGTH as u64 })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Writes one frame, which readers ignore until the next commit.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let frame = [&length.to_le_bytes()[..], &crc32fast::hash(bytes).to_le_bytes(), bytes].concat();
        self.file.write_all_at(&frame, self.length)?;
        self.length += frame.len() as u64;
        Ok(())
    }

    /// Syncs the frames, and then writes and syncs a header that includes them.
    pub fn commit(&mut self, now: Wall) -> io::Result<()> {
        self.file.sync_data()?;
        let fields =
            [&MAGIC[..], &self.version.to_le_bytes(), &self.length.to_le_bytes(), &now.0.to_le_bytes()].concat();
        let header = [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat();
        self.file.write_all_at(&header, 0)?;
        self.file.sync_data()
    }
}

/// Reads the committed frames of a journal. Each error's text is worded to follow "the file …".
pub(super) struct JournalReader {
    frames: io::Take<BufReader<File>>,
    pub committed_at: Wall,
}

impl JournalReader {
    /// Checks the header, and refuses a format version above `newest_version`.
    pub fn open(file: File, newest_version: u32) -> Result<Self> {
        let size = file.metadata()?.len();
        let mut file = BufReader::new(file);
        let mut header = [0; HEADER_LENGTH];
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

    /// Returns the next frame's bytes, or `None` at the committed length.
    pub fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if self.frames.limit() == 0 {
            return Ok(None);
        }
        match self.read_frame() {
            Some(bytes) => Ok(Some(bytes)),
            None => bail!("is damaged: a checksum is wrong"),
        }
    }

    /// Reads one frame. Returns `None` if the frame is unreadable, empty, cut short or fails its checksum.
    fn read_frame(&mut self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        self.frames.read_exact(&mut length).ok()?;
        let length = u32::from_le_bytes(length);
        let mut checksum = [0; 4];
        self.frames.read_exact(&mut checksum).ok()?;

        // The buffer grows as it is filled, so that a damaged length cannot cause a huge allocation.
        let mut bytes = Vec::new();
        (&mut self.frames).take(length.into()).read_to_end(&mut bytes).ok()?;
        let is_complete = !bytes.is_empty() && bytes.len() == length as usize;
        let is_intact = is_complete && crc32fast::hash(&bytes).to_le_bytes() == checksum;
        is_intact.then_some(bytes)
    }
}
