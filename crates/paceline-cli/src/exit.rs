//! Exit codes and terminal output. Commands return a [`Failure`] instead of exiting, so that one place maps errors to
//! exit codes.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// The reason that a command did not succeed.
pub enum Failure {
    /// Exit code 2: the command line or the policy is wrong.
    Usage(String),
    /// Exit code 1: the command failed while it ran.
    Failed(anyhow::Error),
    /// The command has printed its own explanation, and only this exit code remains to be returned.
    Reported(u8),
}

/// The result of a command, or of one of its steps.
pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(format!("error: {message}"))
    }

    /// Prints the failure to standard error, and returns its exit code.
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

impl From<paceline_engine::LoadError> for Failure {
    fn from(error: paceline_engine::LoadError) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Prints a line of the command's result to standard output. A closed pipe, as under `head`, is not an error.
pub fn say(text: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(anyhow::Error::from(error).into()),
        _ => Ok(()),
    }
}

/// Prints a diagnostic line to standard error. A failed write is ignored, since there is nowhere left to report it.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}
