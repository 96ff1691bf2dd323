//! Finds the most specific route for a path: a tree of segments, tried literal first, then `{parameter}`, then `/*`.
//!
//! Unlike a web framework's router, it falls through to the next route when only the method differs.

use ahash::HashMap;
use http::Method;

use super::path::Segments;
use crate::problem::{Kind, Problem};

/// A route's name, parsed.
#[derive(Debug)]
pub(crate) struct Pattern {
    method: Option<Method>,
    segments: Vec<Segment>,
    covers_below: bool,
}

#[derive(Debug)]
enum Segment {
    Literal(Box<[u8]>),
    Parameter(String),
}

const METHODS: [&str; 17] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "QUERY",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
];

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (method, path) = match *text.split_whitespace().collect::<Vec<_>>() {
            [path] if path.starts_with('/') => (None, path),
            [method, path] if path.starts_with('/') => (Some(method.to_ascii_uppercase()), path),
            _ => return Err("a route is \"METHOD /path\" or \"/path\"".into()),
        };
        if let Some(method) = method.as_deref().filter(|method| !METHODS.contains(method)) {
            return Err(format!("unknown method `{method}`; use one such as GET or POST, or leave it out for all"));
        }
        let (path, covers_below) = path.strip_suffix("/*").map_or((path, false), |path| (path, true));
        let segments = path.split('/').filter(|text| !text.is_empty()).map(Segment::parse).collect::<Result<_, _>>()?;
        Ok(Self { method: method.and_then(|method| method.parse().ok()), segments, covers_below })
    }

    /// For each segment, the parameter's name.
    pub fn parameters(&self) -> Vec<Option<String>> {
        let name = |segment: &Segment| if let Segment::Parameter(name) = segment { Some(name.clone()) } else { None };
        self.segments.iter().map(name).collect()
    }
}

impl Segment {
    fn parse(text: &str) -> Result<Self, String> {
        let is_special = |c| "{}*?#;\\".contains(c);
        match text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            Some(name) if !name.is_empty() && !name.contains(is_special) => Ok(Self::Parameter(name.into())),
            _ if text.starts_with(':') => Err(format!("write a parameter as `{{{}}}`", &text[1..])),
            _ if text.contains(is_special) => {
                Err(format!("`{text}` cannot match: a segment is plain text, a whole `{{name}}`, or a closing `/*`"))
            }
            _ => match Segments::of(text).ok().as_ref().and_then(|segments| segments.get(0)) {
                Some(literal) => Ok(Self::Literal(literal.into())),
                None => Err("a path has no `.` or `..` segment".into()),
            },
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Router {
    literals: HashMap<Box<[u8]>, Router>,
    parameter: Option<Box<Router>>,
    here: ByMethod,
    below: ByMethod,
}

#[derive(Debug, Default)]
struct ByMethod(Vec<(Option<Method>, usize)>);

impl ByMethod {
    fn find(&self, method: &Method) -> Option<usize> {
        let is_named = |own: &Method| own == method || own.as_str().eq_ignore_ascii_case(method.as_str());
        let named = self.0.iter().find(|(own, _)| own.as_ref().is_some_and(is_named));
        named.or_else(|| self.0.iter().find(|(own, _)| own.is_none())).map(|&(_, route)| route)
    }
}

impl Router {
    /// Adds a route, or returns the one that already matches the same requests.
    pub fn insert(&mut self, pattern: &Pattern, route: usize) -> Option<usize> {
        let node = pattern.segments.iter().fold(self, |node, segment| match segment {
            Segment::Literal(text) => node.literals.entry(text.clone()).or_default(),
            Segment::Parameter(_) => node.parameter.get_or_insert_default(),
        });
        let ByMethod(routes) = if pattern.covers_below { &mut node.below } else { &mut node.here };
        let other = routes.iter().find(|(method, _)| *method == pattern.method).map(|&(_, other)| other);
        routes.push((pattern.method.clone(), route));
        other
    }

    pub fn find(&self, method: &Method, path: &str) -> Result<Option<usize>, Problem<'static>> {
        let route = self.descend(method, &Segments::of(path)?, 0);
        match Segments::decoded_first(path)? {
            Some(other_reading) if self.descend(method, &other_reading, 0) != route => {
                Err(Problem::new(Kind::BadRequest, "The path has an encoded slash that would change its route."))
            }
            _ => Ok(route),
        }
    }

    fn descend(&self, method: &Method, path: &Segments, depth: usize) -> Option<usize> {
        let exact = match path.get(depth) {
            None => self.here.find(method),
            Some(segment) => (self.literals.get(segment).and_then(|child| child.descend(method, path, depth + 1)))
                .or_else(|| self.parameter.as_ref()?.descend(method, path, depth + 1)),
        };
        exact.or_else(|| self.below.find(method))
    }

    pub fn matches_everything(&self) -> bool {
        self.below.0.iter().any(|(method, _)| method.is_none())
    }
}
