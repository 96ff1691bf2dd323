//! Normalises request paths, so that a different spelling of a path cannot select a different quota.

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use crate::problem::{Problem, ProblemKind};

/// A path's non-empty segments, percent-decoded, in lower case and without `;parameters`.
#[derive(Default)]
pub(crate) struct Segments {
    /// The bytes of all segments, concatenated.
    text: SmallVec<[u8; 128]>,
    /// The offset in `text` at which each segment ends.
    ends: SmallVec<[u32; 12]>,
}

impl Segments {
    /// Parses a path as most servers do, by splitting first and then decoding.
    pub fn of(path: &str) -> Result<Self, Problem<'static>> {
        let mut segments = Self::default();
        for segment in path.as_bytes().split(|&byte| byte == b'/').map(without_parameters) {
            if segment.contains(&b'%') {
                segments.text.extend(percent_decode(segment));
            } else {
                segments.text.extend_from_slice(segment);
            }
            segments.end_segment()?;
        }
        Ok(segments)
    }

    /// Parses a path as some other servers do, by decoding first and then splitting, at backslashes too. Returns `None`
    /// if the path has no `%` or backslash, in which case both orders agree.
    pub fn decoded_first(path: &str) -> Result<Option<Self>, Problem<'static>> {
        if !path.bytes().any(|byte| byte == b'%' || byte == b'\\') {
            return Ok(None);
        }
        let mut segments = Self::default();
        let decoded: Vec<u8> = percent_decode(path.as_bytes()).collect();
        for segment in decoded.split(|byte| b"/\\".contains(byte)) {
            segments.text.extend_from_slice(without_parameters(segment));
            segments.end_segment()?;
        }
        Ok(Some(segments))
    }

    /// Finishes the segment that was just appended. An empty segment is dropped, and a dot segment is an error.
    fn end_segment(&mut self) -> Result<(), Problem<'static>> {
        let segment = &mut self.text[self.ends.last().map_or(0, |&end| end as usize)..];
        segment.make_ascii_lowercase();
        match &*segment {
            b"" => {}
            b"." | b".." => return Err(Problem::new(ProblemKind::BadRequest, "The path has a `.` or `..` segment.")),
            _ => self.ends.push(self.text.len() as u32),
        }
        Ok(())
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let end = *self.ends.get(index)? as usize;
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous] as usize);
        Some(&self.text[start..end])
    }
}

/// Returns the remaining normalised segments, if the path's first segment is `root`.
#[inline]
pub fn segments_under(root: &str, path: &str) -> Option<Vec<String>> {
    // The first byte rules out most paths without parsing them.
    let first = path.bytes().find(|&byte| byte != b'/')?.to_ascii_lowercase();
    if first != b'%' && Some(first) != root.bytes().next() {
        return None;
    }
    let segments = Segments::of(path).ok().filter(|segments| segments.get(0) == Some(root.as_bytes()))?;
    Some((1..).map_while(|index| segments.get(index)).map(|text| String::from_utf8_lossy(text).into()).collect())
}

fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.iter().position(|&byte| byte == b';').map_or(segment, |end| &segment[..end])
}
