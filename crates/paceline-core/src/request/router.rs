//! Finds the most specific route for a path, using a trie of segments. At each level a literal is tried first, then a
//! `{parameter}`, and then the wildcard `/*`.
//!
//! Unlike a web framework's router, this router falls through to the next route when only the method differs.

use ahash::HashMap;
use http::Method;

use super::path::Segments;
use crate::problem::{Problem, ProblemKind};

/// A parsed route pattern, such as `POST /messages/{id}`.
#[derive(Debug)]
pub(crate) struct Pattern {
    method: Option<Method>,
    segments: Vec<Segment>,
    /// Whether the pattern ends in `/*`, and so also matches every path below it.
    is_wildcard: bool,
    /// The path as written, if it has no parameter and no percent-encoding.
    literal_path: Option<String>,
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
        let is_wildcard = path.ends_with("/*");
        let path = path.strip_suffix("/*").unwrap_or(path);
        let segments = path.split('/').filter(|text| !text.is_empty()).map(Segment::parse).collect::<Result<_, _>>()?;
        let literal_path = (!path.contains(['{', '%'])).then(|| path.into());
        Ok(Self { method: method.and_then(|method| method.parse().ok()), segments, is_wildcard, literal_path })
    }

    /// Returns the parameter's name for each segment, or `None` for a literal segment.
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

/// Maps a method and a path to the index of a route.
#[derive(Debug)]
pub(crate) struct Router {
    /// The nodes of the trie, with the root at index 0.
    nodes: Vec<Node>,
    /// The node of each literal path. Most requests spell a path as the route does, and so need only one look-up.
    by_literal_path: HashMap<String, usize>,
}

impl Default for Router {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], by_literal_path: HashMap::default() }
    }
}

/// A node of the trie. `literals` and `parameter` hold the indexes of its children.
#[derive(Debug, Default)]
struct Node {
    literals: HashMap<Box<[u8]>, usize>,
    parameter: Option<usize>,
    exact_routes: ByMethod,
    wildcard_routes: ByMethod,
}

/// The routes at one node, by method. A route without a method matches any method that has no route of its own.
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
    /// Adds a route. Returns the index of an earlier route that matches the same requests, if there is one.
    pub fn insert(&mut self, pattern: &Pattern, route: usize) -> Option<usize> {
        let leaf = pattern.segments.iter().fold(0, |parent, segment| self.child(parent, segment));
        if let Some(path) = &pattern.literal_path {
            self.by_literal_path.insert(path.clone(), leaf);
        }
        let node = &mut self.nodes[leaf];
        let ByMethod(routes) = if pattern.is_wildcard { &mut node.wildcard_routes } else { &mut node.exact_routes };
        let other = routes.iter().find(|(method, _)| *method == pattern.method).map(|&(_, other)| other);
        routes.push((pattern.method.clone(), route));
        other
    }

    /// Returns the child of `parent` for `segment`, and creates the child if it is missing.
    fn child(&mut self, parent: usize, segment: &Segment) -> usize {
        let next = self.nodes.len();
        let child = match segment {
            Segment::Literal(text) => *self.nodes[parent].literals.entry(text.clone()).or_insert(next),
            Segment::Parameter(_) => *self.nodes[parent].parameter.get_or_insert(next),
        };
        if child == next {
            self.nodes.push(Node::default());
        }
        child
    }

    /// Returns the index of the most specific route, or `None` if no route matches.
    #[inline]
    pub fn find(&self, method: &Method, path: &str) -> Result<Option<usize>, Problem<'static>> {
        match self.by_literal_path.get(path).and_then(|&node| self.nodes[node].exact_routes.find(method)) {
            None => self.search(method, path),
            route => Ok(route),
        }
    }

    /// Walks the trie. A path is rejected if its route depends on whether the upstream decodes before or after
    /// splitting.
    fn search(&self, method: &Method, path: &str) -> Result<Option<usize>, Problem<'static>> {
        let route = self.descend(0, method, &Segments::of(path)?, 0);
        match Segments::decoded_first(path)? {
            Some(other_reading) if self.descend(0, method, &other_reading, 0) != route => {
                Err(Problem::new(ProblemKind::BadRequest, "The path has an encoded slash that would change its route."))
            }
            _ => Ok(route),
        }
    }

    /// Matches the segments from `depth` on against the subtree at `node`, with backtracking.
    fn descend(&self, node: usize, method: &Method, path: &Segments, depth: usize) -> Option<usize> {
        let node = &self.nodes[node];
        let descend_into = |child| self.descend(child, method, path, depth + 1);
        let exact = match path.get(depth) {
            None => node.exact_routes.find(method),
            Some(segment) => {
                node.literals.get(segment).copied().and_then(descend_into).or_else(|| descend_into(node.parameter?))
            }
        };
        exact.or_else(|| node.wildcard_routes.find(method))
    }

    /// Returns whether there is a `/*` route for all methods.
    pub fn matches_everything(&self) -> bool {
        self.nodes[0].wildcard_routes.0.iter().any(|(method, _)| method.is_none())
    }
}
