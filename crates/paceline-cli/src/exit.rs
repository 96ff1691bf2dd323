//! How a command ends, and what it prints on the way.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

pub enum Failure {
    /// Exit code 2: the command line or the policy is wrong.
    Usage(String),
    /// Exit code 1.
    Failed(anyhow::Error),
    /// The command has said all there is to say.
    Reported(u8),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(format!("error: {message}"))
    }

    pub fn report(self) -> ExitCode {
        let (text, code) = match self {
            Self::Reported(code) => return code.into(),
            Self::Usage(text) => (text, 2),
            Self::Failed(error) => (format!("error: {error:#}"), 1),
        };
        note(text);
        code.into()
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<paceline::LoadError> for Failure {
    fn from(error: paceline::LoadError) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no failure.
pub fn say(text: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(anyhow::Error::from(error).into()),
        _ => Ok(()),
    }
}

/// Prints a line that is not the command's result.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}
