//! Reading a policy, with the process's environment.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use paceline_core::policy::{Policy, PolicyError};

/// Room for several hundred thousand accounts.
const MAX_BYTES: u64 = 64 << 20;

/// Why a policy file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// It cannot be read as UTF-8 text of at most 64 MiB.
    #[error("error: cannot read the policy {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// It has faults.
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
