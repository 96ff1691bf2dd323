//! Parses only the top level of a JSON object, so that a few fields can be read or replaced while the other values pass
//! through byte for byte.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde_json::value::RawValue;

/// The top-level fields of a JSON object, unparsed.
pub struct Fields<'b>(BTreeMap<CompactString, &'b RawValue>);

impl<'b> Fields<'b> {
    /// Parses `body`. Returns `None` if the body is not a JSON object.
    pub fn of(body: &'b [u8]) -> Option<Self> {
        serde_json::from_slice(body).ok().map(Self)
    }

    /// Returns a field as text, if the field is a string or a whole number.
    pub fn text(&self, name: &str) -> Option<String> {
        let raw = self.0.get(name)?.get();
        serde_json::from_str(raw).ok().or_else(|| raw.parse::<u64>().ok().map(|number| number.to_string()))
    }

    /// Returns a field's raw JSON.
    pub fn raw(&self, name: &str) -> Option<&'b str> {
        self.0.get(name).map(|raw| raw.get())
    }

    /// Iterates over each field's name and raw JSON, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, raw)| (name.as_str(), raw.get()))
    }

    /// Serialises the object with the string fields `added`, which replace any fields of the same names.
    pub fn with(&self, added: &[(&str, &str)]) -> Vec<u8> {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Own(&'a RawValue),
            Added(&'a str),
        }
        let own = self.0.iter().filter(|(name, _)| added.iter().all(|(added, _)| name != added));
        let all = added
            .iter()
            .map(|&(name, text)| (name, Field::Added(text)))
            .chain(own.map(|(name, raw)| (name.as_str(), Field::Own(raw))));
        let mut out = Vec::with_capacity(1_024);
        serde::Serializer::collect_map(&mut serde_json::Serializer::new(&mut out), all).expect("it was JSON before");
        out
    }
}
