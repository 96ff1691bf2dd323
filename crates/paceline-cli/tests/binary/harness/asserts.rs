//! Assertions that print what they saw, which a bare `assert!(text.contains(..))` does not.

use tokio::process::Command;

use super::run;

/// Asserts that a text contains another. Further arguments name the case, as they do in `assert!`.
macro_rules! assert_contains {
    ($text:expr, $part:expr $(, $($case:tt)+)?) => {
        $crate::harness::check_contains(&$text, &$part, true, &[$(format!($($case)+))?])
    };
}

/// Asserts that a text does not contain another. Further arguments name the case, as they do in `assert!`.
macro_rules! assert_lacks {
    ($text:expr, $part:expr $(, $($case:tt)+)?) => {
        $crate::harness::check_contains(&$text, &$part, false, &[$(format!($($case)+))?])
    };
}

pub(crate) use {assert_contains, assert_lacks};

/// The body of `assert_contains!` and `assert_lacks!`.
#[track_caller]
pub fn check_contains(text: &str, part: &str, is_expected: bool, case: &[String]) {
    let fault = if is_expected { "is missing from" } else { "must not be in" };
    assert!(text.contains(part) == is_expected, "{part:?} {fault}:\n{text}\n{}", case.concat());
}

/// Runs a command, asserts that it exits with `code` and prints `expected`, and returns all that it printed.
pub async fn assert_exits(command: &mut Command, code: i32, expected: &str) -> String {
    let (exit, output) = run(command).await;
    assert_eq!(exit, code, "the exit code of a run that should print {expected:?}:\n{output}");
    assert_contains!(output, expected);
    output
}
