//! Finds keys and costs in a JSON body in one pass, building nothing.
//!
//! It reads to the end and refuses a key that is given twice. Parsers disagree on which of two wins, and some ignore
//! letter case, so the upstream might act on a sender other than the one that was charged.

use std::fmt;

use compact_str::{CompactString, ToCompactString};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use smallvec::SmallVec;

use crate::problem::{Problem, ProblemKind};

/// An RFC 6901 pointer to something inside the body.
#[derive(Clone, Debug)]
pub(crate) struct Pointer(String);

impl Pointer {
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

/// The pointers of one route's keys and costs, as a tree.
#[derive(Clone, Debug)]
pub(crate) struct JsonKeys {
    /// The first is the root.
    nodes: Vec<Node>,
    /// Each key's index in the policy, with a node that gives it, in order of preference.
    wanted: Vec<(usize, usize)>,
}

#[derive(Clone, Debug, Default)]
struct Node {
    name: String,
    pointer: String,
    children: Vec<usize>,
    is_key: bool,
}

impl Default for JsonKeys {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], wanted: Vec::new() }
    }
}

impl JsonKeys {
    pub fn add_key(&mut self, key: usize, pointers: &[Pointer]) {
        for pointer in pointers {
            let leaf = self.add(pointer);
            self.nodes[leaf].is_key = true;
            self.wanted.push((key, leaf));
        }
    }

    /// Has the value at `pointer` noted, whatever its type. Returns its node.
    pub fn add(&mut self, Pointer(pointer): &Pointer) -> usize {
        pointer.split('/').skip(1).fold(0, |parent, step| self.child(parent, step))
    }

    fn child(&mut self, parent: usize, step: &str) -> usize {
        let pointer = format!("{}/{step}", self.nodes[parent].pointer);
        self.nodes.iter().position(|node| node.pointer == pointer).unwrap_or_else(|| {
            let child = self.nodes.len();
            self.nodes.push(Node { name: step.replace("~1", "/").replace("~0", "~"), pointer, ..Node::default() });
            self.nodes[parent].children.push(child);
            child
        })
    }

    pub fn read(&self, body: &[u8]) -> Result<Found<'_>, Problem<'static>> {
        let mut found = Found { keys: self, slots: SmallVec::from_elem(Slot::Unseen, self.nodes.len()), fault: None };
        if body.is_empty() {
            return Ok(found);
        }
        let mut parser = serde_json::Deserializer::from_slice(body);
        let parsed = At { node: 0, found: &mut found }.deserialize(&mut parser).and_then(|()| parser.end());
        match (parsed, found.fault.take()) {
            (Ok(()), _) => Ok(found),
            (_, Some(fault)) => Err(Problem::new(ProblemKind::KeyInvalid, fault)),
            (Err(error), None) => {
                Err(Problem::new(ProblemKind::BadRequest, format!("The body is not valid JSON: {error}.")))
            }
        }
    }
}

/// What a body has at one pointer.
#[derive(Clone)]
pub(crate) enum Slot {
    Unseen,
    Null,
    Text(CompactString),
    Integer(i128),
    Float(f64),
    /// An array of this length.
    Array(usize),
    /// An object or a Boolean.
    Other,
}

/// What one body has at each node.
pub(crate) struct Found<'k> {
    keys: &'k JsonKeys,
    slots: SmallVec<[Slot; 4]>,
    fault: Option<String>,
}

impl Found<'_> {
    /// The value at the first of the key's pointers that has one.
    pub fn value(&self, key: usize) -> Option<CompactString> {
        self.keys.wanted.iter().filter(|(wanted, _)| *wanted == key).find_map(|&(_, node)| match &self.slots[node] {
            Slot::Text(text) => Some(text.clone()),
            Slot::Integer(number) => Some(number.to_compact_string()),
            _ => None,
        })
    }

    /// What the body has at a pointer that was [added](JsonKeys::add).
    pub fn at(&self, Pointer(pointer): &Pointer) -> &Slot {
        let node = self.keys.nodes.iter().position(|node| node.pointer == *pointer);
        node.map_or(&Slot::Unseen, |node| &self.slots[node])
    }

    #[cold]
    fn fail<T, E: de::Error>(&mut self, node: usize, fault: &str) -> Result<T, E> {
        self.fault = Some(format!("The field {} of the JSON body {fault}.", self.keys.nodes[node].pointer));
        Err(E::custom(fault))
    }
}

/// Reads the value at one node.
struct At<'f, 'k> {
    node: usize,
    found: &'f mut Found<'k>,
}

impl At<'_, '_> {
    /// Notes the value. A key's must be a string or a whole number.
    fn note<E: de::Error>(&mut self, slot: Slot) -> Result<(), E> {
        if self.found.keys.nodes[self.node].is_key && !matches!(slot, Slot::Text(_) | Slot::Integer(_)) {
            return self.found.fail(self.node, "must be a string or a whole number");
        }
        self.found.slots[self.node] = slot;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for At<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for At<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.note(Slot::Text(text.into()))
    }

    fn visit_u64<E: de::Error>(mut self, number: u64) -> Result<(), E> {
        self.note(Slot::Integer(number.into()))
    }

    fn visit_i64<E: de::Error>(mut self, number: i64) -> Result<(), E> {
        self.note(Slot::Integer(number.into()))
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E: de::Error>(mut self, number: f64) -> Result<(), E> {
        self.note(Slot::Float(number))
    }

    fn visit_bool<E: de::Error>(mut self, _: bool) -> Result<(), E> {
        self.note(Slot::Other)
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<(), M::Error> {
        self.note(Slot::Other)?;
        while let Some(child) = map.next_key_seed(ChildOf(self.found.keys, self.node))? {
            match child {
                None => map.next_value::<IgnoredAny>().map(drop)?,
                Some((node, _)) if !matches!(self.found.slots[node], Slot::Unseen) => {
                    return self.found.fail(node, "is given twice");
                }
                Some((node, false)) => return self.found.fail(node, "is given in another letter case"),
                Some((node, true)) => {
                    self.found.slots[node] = Slot::Null;
                    map.next_value_seed(At { node, found: self.found })?;
                }
            }
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'de>>(mut self, mut items: S) -> Result<(), S::Error> {
        self.note(Slot::Other)?;
        let nodes = &self.found.keys.nodes;
        for position in 0_usize.. {
            let item = match nodes[self.node].children.iter().find(|&&child| nodes[child].name.parse() == Ok(position))
            {
                Some(&node) => items.next_element_seed(At { node, found: self.found })?,
                None => items.next_element::<IgnoredAny>()?.map(drop),
            };
            if item.is_none() {
                self.found.slots[self.node] = Slot::Array(position);
                break;
            }
        }
        Ok(())
    }
}

/// Reads a field's name, and finds the child that it means and whether it is spelt exactly.
struct ChildOf<'k>(&'k JsonKeys, usize);

impl<'de> DeserializeSeed<'de> for ChildOf<'_> {
    type Value = Option<(usize, bool)>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for ChildOf<'_> {
    type Value = Option<(usize, bool)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        let Self(JsonKeys { nodes, .. }, parent) = self;
        let children = || nodes[parent].children.iter().copied();
        let exact = children().find(|&child| nodes[child].name == name).map(|child| (child, true));
        Ok(exact
            .or_else(|| children().find(|&child| same_letters(&nodes[child].name, name)).map(|child| (child, false))))
    }
}

/// Folds as Go's JSON decoder does, which takes `ſ` for `s`.
fn same_letters(a: &str, b: &str) -> bool {
    let folded = |text| str::chars(text).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    match (a.as_bytes().first(), b.as_bytes().first()) {
        (Some(a @ ..128), Some(b @ ..128)) if !a.eq_ignore_ascii_case(b) => false,
        _ if a.is_ascii() && b.is_ascii() => a.eq_ignore_ascii_case(b),
        _ => folded(a).eq(folded(b)),
    }
}
