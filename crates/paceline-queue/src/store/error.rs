//! The error that every store returns.
//!
//! Callers see neither database's driver. They decide what to do from the error's [`StoreErrorKind`].

use std::error::Error;
use std::sync::Arc;

/// What a caller may conclude from a [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// The outcome of the commit is unknown, so a new message may have been stored in spite of the error.
    InDoubt,
    /// A write failed, probably for lack of disk space. The operation may succeed once some space has been freed.
    OutOfSpace,
    /// Any other failure. A new message has certainly not been stored.
    Other,
}

/// A store's operation has failed.
///
/// The text is complete: it already includes what the driver said. [`Error::source`] is therefore `None`, or a report
/// that prints the whole chain would repeat the cause. [`StoreError::driver_error`] gives access to the cause itself.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    kind: StoreErrorKind,
    message: String,
    /// Shared, because a failed commit sends a copy of the error to every caller in the batch.
    driver_error: Option<Arc<dyn Error + Send + Sync>>,
}

impl StoreError {
    /// What the caller may conclude from the failure.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }

    /// The error of the database's driver or of the operating system, if the failure began there.
    pub fn driver_error(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.driver_error.as_deref()
    }

    pub(super) fn new(message: impl Into<String>) -> Self {
        Self { kind: StoreErrorKind::Other, message: message.into(), driver_error: None }
    }

    /// Wraps an error, and takes over its text.
    pub(super) fn wrap(error: impl Error + Send + Sync + 'static) -> Self {
        Self::new(error.to_string()).caused_by(error)
    }

    pub(super) fn caused_by(self, error: impl Error + Send + Sync + 'static) -> Self {
        Self { driver_error: Some(Arc::new(error)), ..self }
    }

    pub(super) fn with_kind(self, kind: StoreErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(super) fn is_out_of_space(&self) -> bool {
        self.kind == StoreErrorKind::OutOfSpace
    }

    pub(super) fn other_secret() -> Self {
        Self::new("it was sealed with another secret; set PACELINE_SECRET to the one that it was made with")
    }

    pub(super) fn newer_format(found: i32, own: i32) -> Self {
        Self::new(format!("it has format version {found}, from a newer paceline; this one reads version {own}"))
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::wrap(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_kept_and_is_printed_once() {
        let error = StoreError::from(std::io::Error::other("no disk"));
        assert_eq!(error.to_string(), "no disk");
        assert!(error.source().is_none());
        assert!(error.driver_error().unwrap().is::<std::io::Error>());
    }
}
