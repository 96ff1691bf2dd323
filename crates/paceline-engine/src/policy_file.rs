//! This module loads a policy. The core's parser does no I/O, so the file and the environment variables are read here.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use paceline_core::policy::{Policy, PolicyError};

/// The largest policy file, which is enough for several hundred thousand accounts.
const MAX_BYTES: u64 = 64 << 20;

/// Why a policy file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The file cannot be read as UTF-8 text of at most 64 MiB.
    #[error("error: cannot read the policy {}: {cause}", path.display())]
    Unreadable {
        /// The file's path.
        path: PathBuf,
        /// The underlying I/O error.
        cause: io::Error,
    },
    /// The file's text is not a valid policy.
    #[error(transparent)]
    Invalid(#[from] PolicyError),
}

/// Reads a policy file.
pub fn load_policy(path: impl AsRef<Path>) -> Result<Policy, LoadError> {
    let path = path.as_ref();
    let text = read_bounded(path).map_err(|cause| LoadError::Unreadable { path: path.into(), cause })?;
    Ok(Policy::parse(&path.display().to_string(), &text, &env_var)?)
}

/// Reads a policy's text, which may be just `preset = "ycloud"`.
pub fn parse_policy(text: &str) -> Result<Policy, PolicyError> {
    Policy::parse("policy", text, &env_var)
}

fn read_bounded(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(std::fs::File::open(path)?.take(MAX_BYTES + 1))?;
    if text.len() as u64 > MAX_BYTES { Err(io::Error::other("it is larger than 64 MiB")) } else { Ok(text) }
}

fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
