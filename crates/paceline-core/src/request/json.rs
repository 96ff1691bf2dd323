//! Extracts keys and costs from a JSON body in one streaming pass, without building a document tree.
//!
//! The whole body is read, and a wanted field is rejected if it is repeated or spelt in another letter case. JSON
//! parsers disagree on which duplicate wins, and some ignore case, so the upstream might otherwise act on a different
//! sender from the sender that was charged.

use std::fmt;

use compact_str::{CompactString, ToCompactString};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use smallvec::SmallVec;

use crate::problem::{Problem, ProblemKind};

/// An RFC 6901 pointer to something inside the body.
#[derive(Clone, Debug)]
pub(crate) struct Pointer(String);

impl Pointer {
    /// Returns `None` unless `text` is a valid, non-empty pointer of at most 32 steps.
    pub fn parse(text: &str) -> Option<Self> {
        let escapes_are_known = text.split('~').skip(1).all(|after| after.starts_with(['0', '1']));
        (text.starts_with('/') && escapes_are_known && text.matches('/').count() <= 32).then(|| Self(text.into()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A prefix tree of the JSON pointers that one route's keys and costs use.
#[derive(Clone, Debug)]
pub(crate) struct PointerTree {
    /// The nodes, with the root at index 0.
    nodes: Vec<Node>,
    /// Pairs of a key's index in the policy and a node that can supply the key, in order of preference.
    key_nodes: Vec<(usize, usize)>,
}

/// One step of a pointer.
#[derive(Clone, Debug, Default)]
struct Node {
    /// The field name or array index, unescaped.
    name: String,
    /// The full pointer from the root.
    pointer: String,
    children: Vec<usize>,
    is_key: bool,
}

impl Default for PointerTree {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], key_nodes: Vec::new() }
    }
}

impl PointerTree {
    /// Registers the alternative pointers of `key`. A value at any of them must be a string or a whole number.
    pub fn add_key(&mut self, key: usize, pointers: &[Pointer]) {
        for pointer in pointers {
            let leaf = self.add(pointer);
            self.nodes[leaf].is_key = true;
            self.key_nodes.push((key, leaf));
        }
    }

    /// Registers a pointer whose value may have any type. Returns the index of the pointer's node.
    pub fn add(&mut self, Pointer(pointer): &Pointer) -> usize {
        pointer.split('/').skip(1).fold(0, |parent, step| self.child(parent, step))
    }

    /// Returns the child of `parent` for `step`, and creates the child if it is missing.
    fn child(&mut self, parent: usize, step: &str) -> usize {
        let pointer = format!("{}/{step}", self.nodes[parent].pointer);
        self.nodes.iter().position(|node| node.pointer == pointer).unwrap_or_else(|| {
            let child = self.nodes.len();
            self.nodes.push(Node { name: step.replace("~1", "/").replace("~0", "~"), pointer, ..Node::default() });
            self.nodes[parent].children.push(child);
            child
        })
    }

    /// Extracts the values at all registered pointers. An empty body has no values.
    pub fn read(&self, body: &[u8]) -> Result<JsonValues<'_>, Problem<'static>> {
        let mut values = JsonValues {
            tree: self,
            by_node: SmallVec::from_elem(JsonValue::Absent, self.nodes.len()),
            error_message: None,
        };
        if body.is_empty() {
            return Ok(values);
        }
        let mut parser = serde_json::Deserializer::from_slice(body);
        let parsed = ValueVisitor { node: 0, values: &mut values }.deserialize(&mut parser).and_then(|()| parser.end());
        match (parsed, values.error_message.take()) {
            (Ok(()), _) => Ok(values),
            (_, Some(error_message)) => Err(Problem::new(ProblemKind::KeyInvalid, error_message)),
            (Err(error), None) => {
                Err(Problem::new(ProblemKind::BadRequest, format!("The body is not valid JSON: {error}.")))
            }
        }
    }
}

/// The value that a body has at one pointer.
#[derive(Clone)]
pub(crate) enum JsonValue {
    Absent,
    Null,
    Text(CompactString),
    Integer(i128),
    Float(f64),
    /// An array of this length.
    Array(usize),
    /// An object or a Boolean.
    Other,
}

/// The values extracted from one body, with one value for each node of the tree.
pub(crate) struct JsonValues<'k> {
    tree: &'k PointerTree,
    by_node: SmallVec<[JsonValue; 4]>,
    /// The reason why a field was rejected. It is kept here to tell a rejection from a syntax error.
    error_message: Option<String>,
}

impl JsonValues<'_> {
    /// Returns the value at the first of the key's pointers that has a value.
    pub fn value(&self, key: usize) -> Option<CompactString> {
        let mut candidates = self.tree.key_nodes.iter().filter(|(wanted, _)| *wanted == key);
        candidates.find_map(|&(_, node)| match &self.by_node[node] {
            JsonValue::Text(text) => Some(text.clone()),
            JsonValue::Integer(number) => Some(number.to_compact_string()),
            _ => None,
        })
    }

    /// Returns the value at a pointer that was [registered](PointerTree::add).
    pub fn at(&self, Pointer(pointer): &Pointer) -> &JsonValue {
        let node = self.tree.nodes.iter().position(|node| node.pointer == *pointer);
        node.map_or(&JsonValue::Absent, |node| &self.by_node[node])
    }

    #[cold]
    fn fail<T, E: de::Error>(&mut self, node: usize, reason: &str) -> Result<T, E> {
        self.error_message = Some(format!("The field {} of the JSON body {reason}.", self.tree.nodes[node].pointer));
        Err(E::custom(reason))
    }
}

/// A serde visitor that reads the value at one node.
struct ValueVisitor<'f, 'k> {
    node: usize,
    values: &'f mut JsonValues<'k>,
}

impl ValueVisitor<'_, '_> {
    /// Records the node's value. The value of a key must be a string or a whole number.
    fn record<E: de::Error>(&mut self, value: JsonValue) -> Result<(), E> {
        if self.values.tree.nodes[self.node].is_key && !matches!(value, JsonValue::Text(_) | JsonValue::Integer(_)) {
            return self.values.fail(self.node, "must be a string or a whole number");
        }
        self.values.by_node[self.node] = value;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for ValueVisitor<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.record(JsonValue::Text(text.into()))
    }

    fn visit_u64<E: de::Error>(mut self, number: u64) -> Result<(), E> {
        self.record(JsonValue::Integer(number.into()))
    }

    fn visit_i64<E: de::Error>(mut self, number: i64) -> Result<(), E> {
        self.record(JsonValue::Integer(number.into()))
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E: de::Error>(mut self, number: f64) -> Result<(), E> {
        self.record(JsonValue::Float(number))
    }

    fn visit_bool<E: de::Error>(mut self, _: bool) -> Result<(), E> {
        self.record(JsonValue::Other)
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<(), M::Error> {
        self.record(JsonValue::Other)?;
        while let Some(field) = map.next_key_seed(FieldNameVisitor { tree: self.values.tree, parent: self.node })? {
            match field {
                None => {
                    map.next_value::<IgnoredAny>()?;
                }
                Some(FieldMatch { node, .. }) if !matches!(self.values.by_node[node], JsonValue::Absent) => {
                    return self.values.fail(node, "is given twice");
                }
                Some(FieldMatch { node, is_exact: false }) => {
                    return self.values.fail(node, "is given in another letter case");
                }
                Some(FieldMatch { node, is_exact: true }) => {
                    // Mark the field as seen, because `visit_unit` records nothing for a `null`.
                    self.values.by_node[node] = JsonValue::Null;
                    map.next_value_seed(ValueVisitor { node, values: self.values })?;
                }
            }
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'de>>(mut self, mut items: S) -> Result<(), S::Error> {
        self.record(JsonValue::Other)?;
        let nodes = &self.values.tree.nodes;
        for position in 0_usize.. {
            let child = nodes[self.node].children.iter().find(|&&child| nodes[child].name.parse() == Ok(position));
            let item = match child {
                Some(&node) => items.next_element_seed(ValueVisitor { node, values: self.values })?,
                None => items.next_element::<IgnoredAny>()?.map(drop),
            };
            if item.is_none() {
                self.values.by_node[self.node] = JsonValue::Array(position);
                break;
            }
        }
        Ok(())
    }
}

/// A serde visitor that reads a field's name and looks it up among the children of `parent`.
struct FieldNameVisitor<'k> {
    tree: &'k PointerTree,
    parent: usize,
}

/// The node that a field's name refers to.
struct FieldMatch {
    node: usize,
    /// Whether the name has the same letter case as the pointer.
    is_exact: bool,
}

impl<'de> DeserializeSeed<'de> for FieldNameVisitor<'_> {
    type Value = Option<FieldMatch>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for FieldNameVisitor<'_> {
    type Value = Option<FieldMatch>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        let nodes = &self.tree.nodes;
        let children = || nodes[self.parent].children.iter().copied();
        if let Some(node) = children().find(|&child| nodes[child].name == name) {
            return Ok(Some(FieldMatch { node, is_exact: true }));
        }
        let in_other_case = children().find(|&child| eq_ignore_case(&nodes[child].name, name));
        Ok(in_other_case.map(|node| FieldMatch { node, is_exact: false }))
    }
}

/// Compares with Unicode case folding, as Go's JSON decoder does. For example, `ſ` equals `s`.
fn eq_ignore_case(a: &str, b: &str) -> bool {
    let folded = |text| str::chars(text).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    match (a.as_bytes().first(), b.as_bytes().first()) {
        (Some(a @ ..128), Some(b @ ..128)) if !a.eq_ignore_ascii_case(b) => false,
        _ if a.is_ascii() && b.is_ascii() => a.eq_ignore_ascii_case(b),
        _ => folded(a).eq(folded(b)),
    }
}
