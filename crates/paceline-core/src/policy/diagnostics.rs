//! Collects all the errors in a policy, and renders each with its source line, as a compiler does.

use std::cell::RefCell;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Origin, Renderer, Snippet};

/// Everything that is wrong with a policy, ready to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct PolicyError(String);

/// A byte range in the policy's text or, if `in_preset` is set, in the preset's text.
#[derive(Clone, Debug, Default)]
pub(super) struct Location {
    pub in_preset: bool,
    pub bytes: Range<usize>,
    /// Whether the line may hold a credential, and so must not be quoted.
    pub is_sensitive: bool,
}

/// A source text, and its name in error messages.
#[derive(Clone, Copy)]
pub(super) struct SourceFile<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

/// The errors found so far. The `RefCell` lets every `Field` record errors through a shared reference.
#[derive(Default)]
pub(super) struct Diagnostics(RefCell<Vec<Diagnostic>>);

struct Diagnostic {
    location: Location,
    message: String,
}

/// The most errors that are shown. A file that is not a policy at all has an error on every line.
const MAX_SHOWN: usize = 100;

impl Diagnostics {
    pub fn add(&self, location: &Location, message: impl Into<String>) {
        self.0.borrow_mut().push(Diagnostic { location: location.clone(), message: message.into() });
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Renders the errors in source order, without duplicates.
    pub fn into_error(self, policy: SourceFile, preset: SourceFile) -> PolicyError {
        let mut errors = self.0.into_inner();
        errors.sort_by_key(|error| (error.location.in_preset, error.location.bytes.start));
        errors.dedup_by(|a, b| a.location.bytes == b.location.bytes && a.message == b.message);
        let mut shown = Vec::new();
        for Diagnostic { location, message } in errors.iter().take(MAX_SHOWN) {
            shown.push(render(location, message, if location.in_preset { preset } else { policy }));
        }
        if errors.len() > MAX_SHOWN {
            shown.push(format!("and {} more errors", errors.len() - MAX_SHOWN));
        }
        PolicyError(shown.join("\n\n"))
    }
}

fn render(location: &Location, message: &str, SourceFile { name, text }: SourceFile) -> String {
    let bytes = text.floor_char_boundary(location.bytes.start)..text.floor_char_boundary(location.bytes.end);
    let title = Level::ERROR.primary_title(message);
    let report = if location.is_sensitive {
        title.element(Origin::path(name).line(text[..bytes.start].matches('\n').count() + 1))
    } else {
        title.element(Snippet::source(text).path(name).annotation(AnnotationKind::Primary.span(bytes)))
    };
    Renderer::plain().render(&[report])
}

/// Suggests a fix for a `name` that is not in `known`: the most similar known name, or else the list of choices.
pub(super) fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let mut known: Vec<&str> = known.into_iter().take(1_000).collect();
    known.sort_unstable();
    let similarity = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    match known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if similarity(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) if known.len() <= 16 => format!("the choices are `{}`", known.join("`, `")),
        _ => "define it first".into(),
    }
}
